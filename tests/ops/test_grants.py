"""Added folders, passed variables, `hide`, `protect` and the agent's own /tmp, through a daemon."""

import os
import re

import pytest

from fleetd.model.entries import Call
from fleetd.ops import shell
from fleetd.runtime.describe import title
from fleetd_scripted import calls
from tests.support.folders import commit, git, lay_out, picture
from tests.support.playing import bash, cast, hire, play, results


def read(path):
    return calls("read", file_path=str(path))


def write(path, content="new"):
    return calls("write", file_path=str(path), content=content)


def grep(pattern, **more):
    return calls("grep", pattern=pattern, **more)


async def test_the_file_tools_read_an_added_folder_and_nothing_beside_it(fleet):
    lay_out(fleet.root, {"specs/a/api.md": "THE-SPEC", "other/b.md": "PRIVATE"})
    specs = fleet.root / "specs"
    (specs / "link").symlink_to("../other/b.md")
    replies = (read(specs / "a/api.md"), grep("SPEC|PRIV", path=str(specs)), calls("glob", pattern=f"{specs}/**/*.md"))
    said = await play(fleet, *replies, write(specs / "new"), read(specs / "link"), add_dirs=["../specs"])
    assert said[:3] == ["1\tTHE-SPEC", f"{specs}/a/api.md:1:THE-SPEC", f"{specs}/a/api.md"]
    assert "only read" in said[3]
    assert not (specs / "new").exists()
    assert "outside the workspace" in said[4]
    assert "--add-dir" in said[4]


@pytest.mark.parametrize("worktree", [False, True])
async def test_no_file_tool_reads_what_is_hidden_under_any_name(fleet, worktree):
    files = {"a/key.pem": "HUSH", "data/people/list": "HUSH", "AGENTS.md": "HUSH", "target": "HUSH", "open": "seen"}
    (fleet.work / "link").symlink_to("a/key.pem")
    (fleet.work / "other.pem").symlink_to("target")
    commit(fleet.work, files)
    names = ["a/key.pem", "data/people/list", "link", "target"]
    if not worktree:
        os.link(fleet.work / "data/people/list", fleet.work / "alias")
        names.append("alias")
    hide = ["*.pem", "data/people/", "AGENTS.md"]
    said = await play(fleet, *map(read, names), write("new.pem"), grep("."), read("a"), hide=hide, worktree=worktree)
    assert all("hidden from agents by `hide`" in text for text in said[:-2]), said
    assert said[-2:] == ["open:1:seen", "[a is an empty folder.]"]
    assert not any("HUSH" in str(request.body) for request in fleet.model.requests)


@pytest.mark.parametrize("worktree", [False, True])
async def test_no_file_tool_changes_what_is_protected(fleet, worktree):
    (fleet.work / "link").symlink_to("tests")
    (fleet.work / "Makefile").symlink_to("rules.mk")
    commit(fleet.work, {"tests/a": "old", "rules.mk": "old"})
    refused = map(write, ["tests/a", "tests/new", "link/a", "rules.mk", "ci/new/job"])
    said = await play(fleet, *refused, write("free"), protect=["tests", "Makefile", "ci/new"], worktree=worktree)
    assert ["protected by the owner" in text for text in said] == [True] * 5 + [False]


@pytest.mark.parametrize(
    ("params", "why"),
    [
        ({"protect": ["test"]}, "Did you mean tests?"),
        ({"protect": ["../other"]}, "outside the workspace"),
        ({"protect": ["*.nothing"]}, "matches 0 paths"),
        ({"hide": ["."]}, "the whole workspace"),
        ({"hide": ["!a"]}, "exception"),
        ({"add_dirs": ["missing"]}, "does not exist"),
        ({"env": {"A": "x" * 200_000}}, "Put the value in a file"),
        ({"pass_env": {"HOME": "/"}}, "the sandbox has its own"),
    ],
)
async def test_a_grant_that_cannot_be_kept_is_refused_at_spawn(fleet, params, why):
    lay_out(fleet.work, {"tests/a": ""})
    assert why in (await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), **params)).message


async def test_grep_takes_ripgreps_options(fleet):
    lay_out(fleet.work, {"a.go": "one\nNeedle\nthree\n", "b.py": "needle\nneedle(\n  x)\n"})
    asked = {
        "a.go:2:Needle\na.go-3-three": grep("needle", type="go", **{"-i": True, "-A": 1}),
        "a.go-one\na.go:Needle": grep("Needle", **{"-n": False, "-C": 1, "-A": 0}),
        "a.go:1\nb.py:2": grep("eedle", output_mode="count"),
        "b.py": grep("eedle", output_mode="files_with_matches", type="python"),
        "b.py:2:needle(\nb.py:3:  x)": grep(r"needle\(.*?\)", multiline=True),
        "a.go\nb.py": grep("NEEDLE", ignore_case=True, files_only=True, context=1),
    }
    *said, page = await play(fleet, *asked.values(), grep("eedle", head_limit=1, offset=1))
    assert said == list(asked)
    assert page.startswith("b.py:1:needle\n[There are more")
    assert "offset 2" in page


async def test_a_command_reads_an_added_folder_and_is_told_about_the_rest(fleet):
    lay_out(fleet.root, {"specs/api.md": "THE-SPEC\n", "other/b.md": "PRIVATE"})
    commands = (
        "cat ../specs/api.md",
        "echo x >> ../specs/api.md",
        "cat ../other/b.md",
        "cat missing /usr/missing http://a.test/b /api/users",
    )
    said = await play(fleet, *map(bash, commands), add_dirs=["../specs"])
    assert said[0].startswith("THE-SPEC")
    assert "[../specs/api.md: in an added folder, which is read-only" in said[1]
    assert "[../other/b.md: outside what this sandbox shows" in said[2]
    assert said[3].endswith("[exit status 1]")


@pytest.mark.parametrize("worktree", [False, True])
async def test_hidden_files_are_unreadable_and_unchanged_for_git(fleet, worktree):
    (fleet.work / "data").mkdir()
    (fleet.work / "data/link").symlink_to("run")
    lay_out(fleet.work, {"data/run": "HUSH"})
    (fleet.work / "data/run").chmod(0o755)
    commit(fleet.work, {"a [1]/key.pem": "HUSH\n" * 9, "data/a/list": "HUSH", "open": "old\n"})
    lay_out(fleet.work, {"a [1]/key.pem": "HUSH, not committed", "new.pem": "HUSH", "data/new": "HUSH"})
    os.link(fleet.work / "new.pem", fleet.work / "alias")
    identity = "-c user.name=a -c user.email=a@example.invalid"
    steps = (
        "grep -r HUSH . --exclude-dir=.git; cat data/a/list",
        f"echo new > open; git status --porcelain; git add -A && git {identity} commit -qam agent",
        "git show --stat --format= HEAD; git status --porcelain",
    )
    said = await play(fleet, *map(bash, steps), hide=["*.pem", "data"], worktree=worktree)
    assert "HUSH" not in said[0]
    assert "hidden from agents by `hide`" in said[0]
    assert said[1] == " M open\n[exit status 0]"
    assert said[2].startswith(" open | 2 +-\n 1 file changed")
    assert git(fleet.work, "status", "--porcelain") == 'M "a [1]/key.pem"\n?? alias\n?? data/new\n?? new.pem'


async def test_a_read_only_tree_with_a_hidden_tracked_file_leaves_the_repository_as_it_is(fleet):
    commit(fleet.work, {"key.pem": "HUSH"})
    before = picture(fleet.work)
    assert await play(fleet, bash("git status --porcelain"), hide=["*.pem"], access="read") == ["[exit status 0]"]
    assert picture(fleet.work) == before


async def test_a_file_that_appears_or_is_replaced_is_hidden_while_processes_live(fleet):
    commit(fleet.work, {"old.pem": "HUSH"})

    def person_writes(_):
        lay_out(fleet.work, {"deep/new.pem": "HUSH", "draft": "HUSH again"})
        os.rename(fleet.work / "draft", fleet.work / "old.pem")
        return bash("cat deep/new.pem old.pem; git status --porcelain -uall; pgrep -c sleep")

    leave = bash("sleep 100 >/dev/null 2>&1 & until pgrep sleep; do :; done")
    said = await play(fleet, leave, person_writes, hide=["*.pem"])
    assert "HUSH" not in said[1]
    assert "Permission denied\n[hid1\n" in said[1]


@pytest.mark.parametrize("worktree", [False, True])
async def test_no_command_changes_moves_or_creates_what_is_protected(fleet, worktree):
    (fleet.work / "Makefile").symlink_to("rules.mk")
    commit(fleet.work, {"app/tests/a": "old\n", "rules.mk": "old\n"})
    tries = "echo new > app/tests/a; mv app other; echo new > Makefile; ln -sf /dev/null Makefile; mkdir -p ci/new"
    check = "cat app/tests/a Makefile; ls -d ci/new"
    said = await play(fleet, bash(tries), bash(check), protect=["app/tests", "Makefile", "ci/new"], worktree=worktree)
    assert "protected by the owner" in said[0]
    assert said[1].startswith("error: old\nold\nls: cannot access 'ci/new'")


async def test_a_child_in_a_subfolder_has_the_projects_hide_and_protect(fleet):
    lay_out(fleet.work, {"tests/unit/a": "old", "tests/unit/data": "HUSH"})
    cast(fleet.model, trunk=[hire("child", cwd="tests/unit")], child=[bash("echo new > a; cat data"), write("b")])
    await fleet.run(hide=["tests/unit/data"], protect=["tests"])
    said = results(fleet.model, "child")
    assert "HUSH" not in said[0]
    assert "protected" in said[1]
    assert (fleet.work / "tests/unit/a").read_text() == "old"


async def test_the_file_tools_share_the_agents_tmp_and_follow_its_links_as_commands_do(fleet):
    lay_out(fleet.root, {"private": "HUSH"})
    links = f"cat /tmp/d/a; ln -s /tmp/d/a /tmp/in; ln -s {fleet.root} /tmp/out; ln -s ../../../journal.db /tmp/up"
    said = await play(
        fleet,
        write("/tmp/d/a", "one\n"),
        bash(links),
        calls("edit", file_path="/tmp/in", old_string="one", new_string="two"),
        grep("two", path="/tmp"),
        calls("glob", pattern="/tmp/d/*"),
        bash("seq 20000"),
        grep("^10000$", path="/.fleetd/output/1"),
        read("/tmp/out/private"),
        write("/tmp/out/planted"),
        read("/tmp/up"),
    )
    assert said[1].startswith("one\n")
    assert said[3:5] == ["/tmp/d/a:1:two", "/tmp/d/a"]
    assert said[6] == "/.fleetd/output/1:10000:10000"
    assert all("outside the workspace" in text for text in said[7:]), said[7:]


async def test_a_passed_secret_reaches_commands_and_is_masked_while_one_in_env_is_left_out(fleet):
    large = {"BIG_A": "a" * 120_000, "BIG_B": "b" * 120_000}
    script = 'echo "$SHOP_TOKEN ${#SHOP_TOKEN} [$OTHER_TOKEN] ${#BIG_B}"'
    env = {"PATH": os.defpath, "OTHER_TOKEN": "other-0123456789"} | large
    (said,) = await play(fleet, bash(script), env=env, pass_env={"SHOP_TOKEN": "real-0123456789"})
    assert re.fullmatch(r"\[secret:SHOP_TOKEN:\w+\] 15 \[\] 120000\n\[exit status 0\]", said)


def edit(old, new):
    return calls("edit", file_path="a", old_string=old, new_string=new)


async def test_an_agents_own_formatter_leaves_its_edit_fresh_and_a_persons_change_does_not(fleet):
    lay_out(fleet.work, {"a": "one\n"})

    def person_then_formatter(_):
        lay_out(fleet.work, {"a": "THREE, by the person\n"})
        return bash("echo >> a")

    replies = (read("a"), bash("sed -i s/one/ONE/ a"), bash("echo >> a"), write("a"), edit("ONE", "two"))
    said = await play(fleet, *replies, person_then_formatter, edit("THREE", "four"))
    assert ["has changed since" in text for text in said] == [False, False, False, True, False, False, True]


async def test_another_agents_change_during_a_command_makes_an_edit_stale(fleet):
    lay_out(fleet.work, {"a": "one\n"})
    trunk = [read("a"), hire("other"), bash("touch begun; until grep -q two a; do sleep 0.02; done"), edit("one", "1")]
    other = [bash("until [ -e begun ]; do sleep 0.02; done"), edit("one", "one two")]
    cast(fleet.model, trunk=trunk, other=other)
    await fleet.run()
    assert "has changed since" in results(fleet.model)[3]


async def test_bash_takes_a_description_and_milliseconds_and_shows_no_progress_frames(fleet):
    bar = r"for i in $(seq 3000); do printf '\r\033[32m%d/3000\033[0m' $i; done; printf '\nend'"
    assert await play(fleet, bash(bar, description="Draw a bar", timeout=120_000)) == [
        "3000/3000\nend\n[exit status 0]"
    ]
    assert title(Call("1", "bash", {"command": "ls", "description": "List files"})) == "bash List files"
    assert [shell._seconds(each) for each in (3600, 3601, 120_000)] == [3600, 3.601, 120]


async def test_the_tables_of_a_project_add_up_and_a_named_variable_comes_from_the_terminal(fleet):
    lay_out(fleet.root, {"specs/a": "THE-SPEC\n", "work/key.pem": "HUSH", "work/tests/a": ""})
    (fleet.root / "alias").symlink_to("work")
    fleet.config.write_text(
        f'[projects."{fleet.root}/alias"]\nenv = ["SHOP_TOKEN", "MODE=near"]\nhide = ["*.pem"]\nprotect = ["tests"]\n'
        f'[projects."{fleet.root}"]\nenv = {{MODE = "far", LEVEL = "far", FLAG = "far"}}\nadd_dirs = ["specs"]\n'
        f'[projects."{fleet.root}/wor"]\nenv = ["LEVEL=elsewhere"]\n'
    )
    cast(fleet.model, trunk=[bash("echo $MODE $LEVEL $FLAG ${#SHOP_TOKEN}; cat ../specs/a key.pem; touch tests/b")])
    await fleet.fleetctl("spawn", "--name", "trunk", "--env", "FLAG=given", "go", env={"SHOP_TOKEN": "0123456789-abc"})
    (said,) = results(fleet.model)
    assert said.startswith("error: near far given 14\nTHE-SPEC\ncat: key.pem: Permission denied")
    assert "[tests/b: protected by the owner" in said
    assert "hidden these from you: *.pem." in str(fleet.model.requests[0].body)


async def test_descriptions_follow_the_grants_and_trees_with_equal_powers_share_them(fleet):
    async def tools(**params):
        await fleet.run(**params)
        return str(fleet.model.requests[-1].body["tools"])

    usual = await tools()
    assert "The owner must approve" in usual
    assert not re.search(r"\{\w+\}", usual)
    assert await tools(hide=["*.pem"], allow_hosts=["example.com"], pass_env={"A": "b"}) == usual
    assert "The owner must approve" not in await tools(approvals="deny")
    assert "nobody is asked" in await tools(allow_network=True)
    assert "write only to a private /tmp" in await tools(access="read")


async def test_a_hidden_file_among_a_worktrees_dependencies_is_hidden_there_too(fleet):
    commit(fleet.work, {".gitignore": "node_modules/\n"})
    lay_out(fleet.work, {"node_modules/a/key.pem": "HUSH", "node_modules/a/index.js": "CODE"})
    replies = (read("node_modules/a/key.pem"), grep("HUSH", path="node_modules"), bash("cat node_modules/a/*"))
    said = await play(fleet, *replies, hide=["node_modules/a/key.pem"], worktree=True)
    assert "HUSH" not in "".join(said)
    assert "CODE" in said[2]
