"""A worktree has what its checkout has, runs its own code, and changes nothing in the checkout."""

import base64
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fleetd.runtime import agent_worktrees
from fleetd.workspace.sandbox import shell
from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.folders import commit, git, lay_out, picture
from tests.support.playing import bash, cast, hire, next_card, play, results

IGNORED = ".venv/\nnode_modules/\n.env\n__pycache__/\nlocal/\n*.log\n"
EDIT = "echo 'PRICE = 2' > src/shop.py"
OK = "[exit status 0]"


@pytest.fixture(autouse=True)
async def packages(fleet):
    """The site-packages of a virtualenv that is large enough to be shared, with an editable install."""
    await need_sandbox()
    work = fleet.work
    lay_out(fleet.home, {".gitconfig": "[user]\nname = test\nemail = test@example.invalid\n"})
    commit(work, {"src/shop.py": "PRICE = 1\n", "web/a/index.js": "one\n", "web/b/keep": "", ".gitignore": IGNORED})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", work / ".venv"], check=True)
    site = next(work.glob(".venv/lib/*/site-packages"))
    lay_out(site, {"shop.pth": f"{work}/src\n", "helper.py": "TAX = 10\n"} | {f"many/{n}.py": "" for n in range(250)})
    lay_out(work, {".venv/bin/price": f"#!{work}/.venv/bin/python\nimport shop\nprint(shop.PRICE)\n"})
    (work / ".venv/bin/price").chmod(0o755)
    return site.relative_to(work)


@pytest.fixture(params=["overlays", "copies"])
def either_way(request, monkeypatch):
    async def no_overlays(_):
        return False

    if request.param == "copies":
        for module in (agent_worktrees, shell):
            monkeypatch.setattr(module, "overlays_work", no_overlays)


def checkout(fleet):
    return {path: entry for path, entry in picture(fleet.work).items() if not path.startswith(".git/")}


def left(fleet):
    return [*fleet.state.glob("worktrees/*/"), *fleet.state.glob("worktrees-notes/*")]


async def test_scripts_links_and_variables_lead_to_the_worktrees_code(fleet, either_way):
    work = fleet.work
    (work / "web/b/node_modules").mkdir()
    (work / "web/b/node_modules/relative").symlink_to("../../a")
    (work / "web/b/node_modules/absolute").symlink_to(work / "web/a")
    lay_out(work, {".env": f"DATA={work}/data\n"})
    before, env = checkout(fleet), {"PATH": f"{work}/.venv/bin:{os.defpath}", "VIRTUAL_ENV": f"{work}/.venv"}
    text = (
        f"ls -A {work} | grep -vx .git; "
        f"git status -s; {EDIT}; echo two > web/a/index.js; price; cat web/b/node_modules/*/index.js; . ./.env; "
        'echo "${DATA#$PWD} ${VIRTUAL_ENV#$PWD}"; echo x | tee -a .venv/pyvenv.cfg .venv/added'
    )
    assert await play(fleet, bash(text), worktree=True, env=env) == [f"2\ntwo\ntwo\n/data /.venv\nx\n{OK}"]
    assert checkout(fleet) == before


async def test_what_it_was_given_is_not_work_until_it_is_changed(fleet, either_way):
    lay_out(fleet.work, {".env": "A=1\n", "local/a": "1", ".worktreeinclude": "local/\r\n"})
    assert await play(fleet, bash("cat local/a; .venv/bin/price; touch .venv/new"), worktree=True) == [f"11\n{OK}"]
    assert left(fleet) == []
    for text in ("echo B=2 >> .env", "touch local/b"):
        cast(fleet.model, trunk=[bash(text)])
        assert os.path.isdir((await fleet.run(worktree=True))["cwd"])


async def test_nothing_hidden_or_unlisted_is_copied(fleet, packages, either_way):
    files = {".env": "A=1\n", "local/a.pem": "", "local/b": "", "a.log": "", f"{packages}/c.pem": ""}
    lay_out(fleet.work, files | {".worktreeinclude": "local\n"})
    find = bash("find . -name '*.pem' -o -name '*.log' -o -name .env -o -path './local/*'")
    assert await play(fleet, find, worktree=True, hide=["*.pem", ".env"]) == [f"./local/b\n{OK}"]


async def test_the_file_tools_agree_with_commands_about_dependencies(fleet, packages, either_way):
    helper, before = f"{packages}/helper.py", checkout(fleet)
    found = await play(
        fleet,
        calls("read", file_path=helper),
        bash(f"rm {packages}/many/1.py; echo NEW > {packages}/new.py"),
        calls("read", file_path=f"{packages}/many/1.py"),
        calls("read", file_path=f".venv/lib64/{packages.parent.name}/site-packages/new.py"),
        calls("read", file_path=str(packages)),
        calls("edit", file_path=helper, old_string="10", new_string="20"),
        bash(f".venv/bin/python -c 'import helper; print(helper.TAX)'; ls {packages}/many | wc -l"),
        calls("grep", pattern="NEW", path=".venv"),
        worktree=True,
    )
    assert ("TAX = 10" in found[0], "does not exist" in found[2], "NEW" in found[3]) == (True, True, True), found
    assert ("new.py" in found[4], "many/" in found[4], "new.py" in found[7]) == (True, True, True), found
    assert (found[6], checkout(fleet)) == (f"20\n249\n{OK}", before)


async def test_a_shared_folder_becomes_a_copy_under_a_running_process(fleet, packages):
    watch = bash(f"(until grep -q 20 {packages}/helper.py; do sleep 0.05; done; touch /tmp/seen) >/dev/null 2>&1 &")
    read = calls("read", file_path=f"{packages}/helper.py")
    edit = calls("edit", file_path=f"{packages}/helper.py", old_string="10", new_string="20")
    found = await play(fleet, watch, read, edit, bash("until [ -e /tmp/seen ]; do sleep 0.05; done"), worktree=True)
    assert found[-1] == OK


async def test_a_shared_folder_can_be_removed(fleet):
    before = checkout(fleet)
    assert await play(fleet, bash("rm -rf .venv && ls -A"), worktree=True) == [f".git\n.gitignore\nsrc\nweb\n{OK}"]
    by_a_program = bash('f=.venv; find "$f" -delete')
    first, second = await play(fleet, by_a_program, by_a_program, worktree=True)
    assert ("run the command again" in first, second, checkout(fleet)) == (True, OK, before)


async def test_an_approved_command_runs_the_worktrees_code_too(fleet, model):
    before = checkout(fleet)
    cast(model, trunk=[bash(f"{EDIT}; touch .venv/new"), bash(".venv/bin/price; rm .venv/new", unsandboxed=True)])
    trunk = await fleet.spawn("go", worktree=True)
    await fleet.call("approve", id=(await next_card(fleet))["id"], allow=True)
    await fleet.wait(trunk)
    assert (results(model)[-1], checkout(fleet)) == (f"2\n{OK}", before)


@pytest.mark.parametrize("child", [{"worktree": True}, {}, {"access": "read"}])
async def test_a_child_has_its_parents_dependencies(fleet, model, packages, child):
    change = bash(f"{EDIT}; git commit -qam two; echo 'TAX = 30' > {packages}/helper.py; rm {packages}/many/1.py")
    look = f".venv/bin/price; cat {packages}/helper.py; ls {packages}/many | wc -l"
    cast(model, trunk=[change, hire("kid", **child)], kid=[bash(look)])
    await fleet.run(worktree=True)
    assert results(model, "kid") == [f"2\nTAX = 30\n249\n{OK}"]


async def test_an_environment_outside_the_project_imports_the_worktrees_code(fleet):
    outside = fleet.home / "env"
    (fleet.work / ".venv").rename(outside)
    env = {"PATH": f"{outside}/bin:{os.defpath}", "VIRTUAL_ENV": str(outside)}
    run = bash(f"{EDIT}; python -c 'import shop; print(shop.PRICE)'")
    assert await play(fleet, run, worktree=True, env=env) == [f"2\n{OK}"]


@pytest.mark.parametrize("worktree", [False, True])
async def test_a_virtualenv_that_was_made_through_a_link_works(fleet, packages, worktree):
    (link := fleet.home / "shop").symlink_to(fleet.work)
    for name in (".venv/bin/price", ".venv/bin/activate", f"{packages}/shop.pth"):
        (fleet.work / name).write_text((fleet.work / name).read_text().replace(str(fleet.work), str(link)))
    assert await play(fleet, bash(f"{EDIT}; .venv/bin/price"), worktree=worktree) == [f"2\n{OK}"]


async def test_setup_runs_first_and_what_it_makes_is_not_work(fleet):
    fleet.config.write_text(f'[projects."{fleet.work}"]\nsetup = ".venv/bin/price > made.log"\n')
    assert await play(fleet, bash("cat made.log; git status -s"), worktree=True) == [f"1\n{OK}"]
    assert (left(fleet), (fleet.work / "made.log").exists()) == ([], False)


async def test_a_failing_setup_is_told_to_the_agent_and_the_person(fleet, model):
    fleet.config.write_text(f'[projects."{fleet.work}"]\nsetup = "echo no-$((6 * 7)); exit 3"\n')
    cast(model, trunk=[says("done")])
    status, _, err = await fleet.fleetctl("spawn", "--worktree", "--name", "trunk", "go")
    assert (status, "`setup` command failed" in err, "no-42" in err) == (0, True, True), err
    assert "no-42" in str(model.requests[0].body)


@pytest.fixture
def submodule(fleet):
    inner, outer = fleet.home / "inner", fleet.home / "outer"
    commit(inner, {"deep": "deep\n"})
    commit(outer, {"lib": "lib\n"})
    for top, url in ((outer, inner), (fleet.work, outer)):
        git(top, "-c", "protocol.file.allow=always", "submodule", "add", str(url))
        commit(top, {})
    git(fleet.work, "-c", "protocol.file.allow=always", "submodule", "update", "--init", "--recursive")


async def test_submodules_are_checked_out_and_go_with_the_worktree(fleet, model, submodule):
    look = bash("cat outer/lib outer/inner/deep; git status -s; git submodule status --recursive | grep -c '^ '")
    cast(model, trunk=[hire("kid", worktree=True)], kid=[look])
    await fleet.run(worktree=True)
    assert (results(model, "kid"), left(fleet)) == ([f"lib\ndeep\n2\n{OK}"], [])


@pytest.mark.parametrize("work", ["touch inner/new", "git commit -q --allow-empty -m mine; git checkout -q HEAD~"])
async def test_work_in_a_submodule_keeps_the_worktree(fleet, model, submodule, work):
    before = git(fleet.work / "outer", "reflog")
    cast(model, trunk=[bash(f"cd outer; {work}")])
    trunk = await fleet.run(worktree=True)
    assert (results(model), Path(trunk["cwd"], "outer/lib").exists()) == ([OK], True)
    assert (git(fleet.work, "status", "-s"), git(fleet.work / "outer", "reflog")) == ("", before)


async def test_a_submodules_filtered_files_read_as_in_the_checkout(fleet, submodule):
    outer = fleet.work / "outer"
    for way in ("clean", "smudge"):
        git(outer, "config", f"filter.rot.{way}", "tr a-z n-za-m")
    commit(outer, {".gitattributes": "coded filter=rot\n", "coded": "plain\n"})
    commit(fleet.work, {})
    found = await play(fleet, bash("cd outer; cat coded; git show HEAD:coded; git status -s"), worktree=True)
    assert (found, left(fleet)) == ([f"plain\ncynva\n{OK}"], [])


async def test_a_childs_worktree_gets_the_checkouts_dependencies_when_its_parents_have_gone(fleet, model):
    copy = calls("glob", pattern="*.cfg", path=".venv")
    cast(model, trunk=[copy, hire("kid", worktree=True)], kid=[bash(EDIT)])
    trunk = await fleet.run(worktree=True)
    assert not os.path.exists(trunk["cwd"])
    replies = iter([bash(".venv/bin/price"), says("done")])
    model.script = lambda _: next(replies)
    await fleet.wait((await fleet.call("branch", id="kid", prompt="again"))["id"])
    assert model.requests[-1].results[-1] == f"2\n{OK}"


async def test_poetrys_environment_for_the_checkout_serves_the_worktree(fleet):
    digest = base64.urlsafe_b64encode(hashlib.sha256(bytes(fleet.work)).digest()).decode()[:8]
    os.renames(fleet.work / ".venv", fleet.home / f".cache/pypoetry/virtualenvs/shop-{digest}-py3.11")
    run = bash(f"{EDIT}; \"$VIRTUAL_ENV\"/bin/python -c 'import shop; print(shop.PRICE)'")
    assert await play(fleet, run, worktree=True) == [f"2\n{OK}"]
