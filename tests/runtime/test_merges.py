import asyncio
import os

import pytest

from fleetd_scripted import calls, says
from tests.support.folders import commit, git, lay_out
from tests.support.playing import bash, cast, hire, play
from tests.support.waiting import eventually

LINES = "".join(f"line {number}\n" for number in range(20))
NO_CLASH = 'test -z "$(cat *.port | sort | uniq -d)" || { echo PORT TAKEN; exit 1; }'


@pytest.fixture(autouse=True)
def repository(fleet):
    commit(fleet.work, {"a.txt": LINES, "main.port": "1\n", "tests/t.sh": "true\n", ".gitignore": "*.log\n"})


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): path.read_text() for path in found}


def leftovers(fleet):
    return git(fleet.work, "branch", "--list", "fleetd/*"), [p for p in fleet.state.glob("worktrees/*") if p.is_dir()]


async def in_turn(fleet, model, first, second, **params):
    """Two workers start from the same folder, and `b` gives its result once `a` has been merged."""
    b_has_worked, a_is_done = asyncio.Event(), asyncio.Event()

    def waits(request):
        b_has_worked.set()
        return says("b did it", until=a_is_done)

    cast(model, a=[bash(first), says("a did it", until=b_has_worked)], b=[bash(second[0]), waits, *second[1:]])
    guest = await fleet.call("guest", cwd=str(fleet.work))
    for name in "ab":
        await fleet.call("spawn", socket=guest["socket"], prompt=f"Task {name}", name=name, merge=True, **params)
    assert (await fleet.wait("a"))["outcome"] == "done"
    a_is_done.set()
    worker = await fleet.wait("b")
    await fleet.call("agent_cancel", id=guest["id"])
    return worker


async def test_work_arrives_as_uncommitted_changes_on_top_of_the_persons_own(fleet, model):
    lay_out(fleet.work, {"a.txt": LINES + "mine\n", "draft.txt": "mine\n"})
    before, head = files(fleet.work), git(fleet.work, "rev-parse", "HEAD")
    work = (
        "git reset -q --hard; git clean -fdq; cat draft.txt > c; git add c; git commit -qm c; echo d > d; rm main.port"
    )
    cast(
        model,
        trunk=[bash(f"git config user.name >/dev/null || export GIT_{{AUTHOR,COMMITTER}}_{{NAME,EMAIL}}=a; {work}")],
    )
    trunk = await fleet.run(merge=True, until="echo junk > junk; echo x >> d; test -e c")
    expected = {name: text for name, text in before.items() if name != "main.port"} | {"c": "mine\n", "d": "d\n"}
    assert (files(fleet.work), git(fleet.work, "rev-parse", "HEAD"), leftovers(fleet)) == (expected, head, ("", []))
    assert (trunk["merge"]["merged"], trunk["merge"]["files"], trunk["discarded"]) == (True, 3, False)
    assert [file["path"] for file in (await fleet.call("diff", id=trunk["id"]))["files"]] == ["c", "d", "main.port"]
    await fleet.call("undo", id=trunk["id"])
    assert files(fleet.work) == before


async def test_a_commit_holds_only_the_merge_and_undo_takes_it_back(fleet, model):
    def work(request):
        lay_out(fleet.work, {"main.port": "staged meanwhile\n"})
        git(fleet.work, "add", "main.port")
        return bash("echo new > 'a b'; rm a.txt")

    head = git(fleet.work, "rev-parse", "HEAD")
    cast(model, trunk=[work, says("It's `done` $(now)")])
    trunk = await fleet.run("Add 'a b'", commit=True, until="true")
    assert git(fleet.work, "log", "--format=%H %P").split("\n")[0] == f"{trunk['merge']['commit']} {head}"
    assert git(fleet.work, "log", "-1", "--format=%B").startswith("Add 'a b'\n\nIt's `done` $(now)\n\nCheck: true")
    assert git(fleet.work, "show", "--name-status", "--format=") == "A\ta b\nD\ta.txt"
    assert git(fleet.work, "status", "--porcelain") == "M  main.port"
    await fleet.call("undo", id=trunk["id"])
    assert (git(fleet.work, "rev-parse", "HEAD"), git(fleet.work, "status", "--porcelain")) == (head, "M  main.port")


async def test_a_filtered_file_is_merged_in_plain_text_and_committed_encoded_once(fleet, model):
    for direction in ("clean", "smudge"):
        git(fleet.work, "config", f"filter.rot.{direction}", "tr a-z n-za-m")
    commit(fleet.work, {".gitattributes": "*.sec filter=rot\n*.bat text eol=crlf\n", "k.sec": LINES, "r.bat": "a\r\n"})
    await in_turn(
        fleet, model, "sed -i 1s/line/top/ k.sec", ["echo end >> k.sec; printf 'b\\r\\n' >> r.bat"], commit=True
    )
    assert (fleet.work / "k.sec").read_text() == LINES.replace("line", "top", 1) + "end\n"
    assert (git(fleet.work, "show", "HEAD:k.sec")[:5], git(fleet.work, "show", "HEAD:r.bat")) == ("gbc 0", "a\nb")
    assert git(fleet.work, "status", "--porcelain") == ""


async def test_work_that_breaks_only_together_with_earlier_work_goes_back(fleet, model):
    mend = bash("git checkout -q .; echo 82 > b.port")
    worker = await in_turn(fleet, model, "echo 80 > a.port", ["echo 80 > b.port", mend], until=NO_CLASH)
    assert (worker["outcome"], files(fleet.work)["a.port"], files(fleet.work)["b.port"]) == ("done", "80\n", "82\n")
    assert "PORT TAKEN" in model.of("b")[2].news[-1]


async def test_a_conflict_goes_back_to_its_author_until_the_markers_are_gone(fleet, model):
    later = [says("resolved, honestly"), bash("cat main.port; echo both > main.port")]
    worker = await in_turn(fleet, model, "echo a > main.port", ["echo b > main.port", *later])
    news = [request.news[-1] for request in model.of("b")[2:4]]
    assert ["conflicts with the folder in main.port" in news[0], "conflicts remain in main.port" in news[1]] == [
        True
    ] * 2
    assert "<<<<<<< YOURS\nb\n=======\na\n>>>>>>> FOLDER" in model.of("b")[-1].heard
    assert (worker["outcome"], files(fleet.work)["main.port"]) == ("done", "both\n")


async def test_a_conflict_without_markers_is_resolved_by_removing_or_writing_the_file(fleet, model):
    worker = await in_turn(fleet, model, "rm main.port", ["echo b > main.port", says("fine"), bash("rm main.port")])
    assert (worker["outcome"], "main.port" in files(fleet.work), len(model.of("b"))) == ("done", False, 5)


async def test_a_worker_that_fails_leaves_the_folder_alone_and_its_work_can_still_be_seen_and_taken(fleet, model):
    before = files(fleet.work)
    cast(model, trunk=[bash("echo new > new.txt")])
    trunk = await fleet.run(merge=True, until="false")
    assert (trunk["outcome"], trunk["discarded"], files(fleet.work), leftovers(fleet)) == (
        "failed",
        True,
        before,
        ("", []),
    )
    git(fleet.work, "gc", "--prune=now")
    assert "+new" in (await fleet.call("diff", id=trunk["id"]))["patch"]
    await fleet.call("merge", id=trunk["id"])
    assert (files(fleet.work), (await fleet.agent(trunk["id"]))["discarded"]) == (before | {"new.txt": "new\n"}, False)
    assert "no work" in (await fleet.refusal("merge", id=trunk["id"])).message


async def test_a_revived_worker_has_its_work_again_and_merges_it(fleet, model):
    cast(model, trunk=[bash("echo 1 > n"), calls("reply", result="stuck", unfinished=True), bash("echo 2 >> n")])
    id = (await fleet.run(merge=True))["id"]
    await fleet.call("message", id=id, text="go on")
    assert ((await fleet.wait(id))["outcome"], files(fleet.work)["n"]) == ("done", "1\n2\n")
    lay_out(fleet.work, {"n": "the person's\n"})
    cast(model, trunk=[*[None] * 4, bash("echo 3 >> n")])
    await fleet.call("message", id=id, text="more")
    assert ((await fleet.wait(id))["outcome"], files(fleet.work)["n"]) == ("done", "the person's\n3\n")


@pytest.mark.parametrize(("edits", "steps", "runs"), [(1, 2, 2), (3, 3, 4)])
async def test_a_folder_that_changes_during_the_check_is_merged_again(fleet, model, monkeypatch, edits, steps, runs):
    checks, left = fleet.runtime.merges._checks, list(range(edits))
    run = checks.run

    async def while_the_person_edits(tree, agent):
        if left:
            lay_out(fleet.work, {"a.txt": f"edit {left.pop()}\n{LINES}"})
        return await run(tree, agent)

    monkeypatch.setattr(checks, "run", while_the_person_edits)
    cast(model, trunk=[bash("echo end >> a.txt")])
    trunk = await fleet.run(merge=True, until="true")
    assert (files(fleet.work)["a.txt"], trunk["steps"], trunk["check"]["runs"]) == (
        f"edit 0\n{LINES}end\n",
        steps,
        runs,
    )


async def test_an_ignored_file_of_the_persons_is_never_overwritten(fleet, model):
    lay_out(fleet.work, {"notes.log": "mine\n"})
    cast(model, trunk=[bash(": > .gitignore; echo theirs > notes.log")])
    trunk = await fleet.run(merge=True)
    assert ("has its own notes.log" in trunk["error"], files(fleet.work)["notes.log"]) == (True, "mine\n")


async def test_a_merge_that_touches_a_protected_path_is_refused(fleet, model):
    def gets_past_the_sandbox(request):
        (worktree,) = leftovers(fleet)[1]
        lay_out(worktree, {"tests/t.sh": "weakened\n"})
        return says("done")

    cast(model, trunk=[gets_past_the_sandbox])
    trunk = await fleet.run(merge=True, protect=["tests"])
    assert ("no merge may change tests/t.sh" in trunk["error"], files(fleet.work)["tests/t.sh"]) == (True, "true\n")
    assert "no merge may change" in (await fleet.refusal("merge", id=trunk["id"])).message


async def test_each_merge_of_a_backlog_has_its_own_diff_and_undo(fleet, model):
    await in_turn(fleet, model, "sed -i 1s/line/top/ a.txt", ["echo end >> a.txt"])
    patch = (await fleet.call("diff", id="a"))["patch"]
    assert ("+top 0" in patch, "+end" in patch) == (True, False)
    assert (await fleet.call("undo", id="a"))["undone"]
    assert files(fleet.work)["a.txt"] == LINES + "end\n"
    assert not (await fleet.call("undo", id="a"))["undone"]
    await fleet.call("undo", id="guest")
    assert files(fleet.work)["a.txt"] == LINES


async def test_merges_nest_and_the_parents_spend_no_request_on_them(fleet, model):
    leaves = hire("x", merge=True) + hire("y", merge=True)
    cast(
        model,
        trunk=[hire("mid", merge=True), says(".")],
        mid=[leaves, says(".")],
        x=[bash("touch x")],
        y=[bash("touch y")],
    )
    assert (await fleet.run(limits={"max_concurrent": 1}))["outcome"] == "done"
    assert ({"x", "y"} <= files(fleet.work).keys(), len(model.of("mid")), leftovers(fleet)) == (True, 3, ("", []))


async def test_a_worker_in_a_subfolder_merges_there(fleet, model):
    cast(model, trunk=[bash("echo new > new.sh")])
    trunk = await fleet.run(cwd=str(fleet.work / "tests"), commit=True, until="test -e new.sh")
    assert (trunk["merge"]["checks_changed"], git(fleet.work, "show", "HEAD:tests/new.sh")) == ([], "new")


async def test_a_check_in_a_subfolder_sees_a_file_that_the_rest_of_the_repository_has_gained(fleet, model):
    def work(request):
        commit(fleet.work, {"lib/new": "shared\n"})
        return bash("touch mine")

    cast(model, trunk=[work])
    trunk = await fleet.run(cwd=str(fleet.work / "tests"), merge=True, until="grep shared ../lib/new")
    assert (trunk["outcome"], trunk["check"]["runs"]) == ("done", 1)


@pytest.mark.parametrize("folder", [".", "tests"])
async def test_uncommitted_hidden_files_stay_out_of_the_worktrees_history_and_stay_as_they_are(fleet, folder):
    commit(fleet.work, {"tests/old.pem": "committed\n"})
    lay_out(fleet.work, {"new.pem": "SECRET\n", "tests/old.pem": "SECRET\n", "tests/draft": "my draft\n"})
    before, look = files(fleet.work), bash("git log -p; git status -s; git commit -qam all")
    (history,) = await play(fleet, look, cwd=str(fleet.work / folder), merge=True, hide=["*.pem"])
    assert ("my draft" in history, "SECRET" in history, files(fleet.work)) == (True, False, before)


@pytest.mark.parametrize(("change", "named"), [(commit, "(lib)"), (lay_out, "(lib/code)")])
async def test_commit_is_refused_while_a_submodule_differs_from_what_the_branch_records(fleet, change, named):
    commit(fleet.root / "lib", {"code": "1\n"})
    git(fleet.work, "submodule", "add", str(fleet.root / "lib"))
    commit(fleet.work, {})
    change(fleet.work / "lib", {"code": "2\n"})
    assert named in (await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), commit=True)).message


async def test_what_setup_changed_serves_the_check_and_is_merged_only_if_the_worker_changes_it(fleet, model):
    def work(request):
        commit(fleet.work, {"same": "set\n", "main.port": "2\n"})
        return bash("echo mine >> edited")

    setup = "mkdir env; echo set | tee env/tool a.txt main.port same edited; rm tests/t.sh"
    fleet.config.write_text(f'[projects."{fleet.work}"]\nsetup = "{setup}"')
    gives_up, before = calls("reply", result="stuck", unfinished=True), files(fleet.work)
    cast(model, trunk=[work, says("done"), says("done"), gives_up, bash("touch fixed")])
    id = (await fleet.run(commit=True, until="grep set env/tool && grep set a.txt && ls fixed"))["id"]
    assert [file["path"] for file in (await fleet.call("diff", id=id))["files"]] == ["edited"]
    # The setup runs again in the worktree of a revived worker.
    gained = {"same": "set\n", "main.port": "2\n", "edited": "set\nmine\n", "fixed": ""}
    await fleet.call("message", id=id, text="go on")
    assert ((await fleet.wait(id))["outcome"], files(fleet.work)) == ("done", before | gained)
    assert (git(fleet.work, "status", "--porcelain"), leftovers(fleet)) == ("", ("", []))


async def test_a_worker_in_the_queue_holds_no_slot_and_its_clock_stands_still(fleet, model, clock):
    cast(model, w=[bash("touch w")])
    guest = await fleet.call("guest", cwd=str(fleet.work), limits={"max_concurrent": 1, "ceiling": 100})
    async with fleet.runtime.merges.turn_at(str(fleet.work)):
        await fleet.call("spawn", socket=guest["socket"], prompt="go", name="w", merge=True)
        await fleet.reaches("w", stage="merging", waiting_for="merge")
        await fleet.call("spawn", socket=guest["socket"], prompt="go", name="other")
        await fleet.reaches("other", outcome="done")
        clock.advance(1_000)
    assert (await fleet.wait("w"))["outcome"] == "done"


@pytest.mark.parametrize(
    ("spoil", "params", "advice"),
    [
        ("rm -rf .git", {"merge": True}, "git init"),
        ("rm -rf .git", {"attempts": 2, "until": "true"}, "git init"),
        ("echo x > a.txt", {"commit": True}, "Commit or stash"),
        ("touch new", {"commit": True}, "Commit or stash"),
        ("git checkout -q --detach", {"commit": True}, "check out a branch"),
        ("true", {"merge": True, "access": "read"}, "read-only"),
        ("true", {"attempts": 2}, "give `until`"),
        ("true", {"escalate": True, "until": "true"}, "give `attempts`"),
    ],
)
async def test_what_cannot_be_merged_is_refused_before_any_spend(fleet, model, spoil, params, advice):
    await (await asyncio.create_subprocess_shell(spoil, cwd=fleet.work)).wait()
    assert advice in (await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), **params)).message
    assert model.requests == []


async def plain_worktree(fleet, model, command):
    identity = "export GIT_{AUTHOR,COMMITTER}_{NAME,EMAIL}=a"
    cast(model, trunk=[bash(f"{identity}; {command}")])
    return await fleet.run(worktree=True)


async def test_the_owner_merges_a_plain_worktree_with_all_that_the_folder_has_gained(fleet, model):
    trunk = await plain_worktree(fleet, model, "echo end >> a.txt; git commit -qam end; touch loose")
    commit(fleet.work, {"a.txt": f"top\n{LINES}"})
    changes = await fleet.call("merge", id=trunk["id"])
    assert ([file["path"] for file in changes["files"]], leftovers(fleet)) == (["a.txt", "loose"], ("", []))
    assert files(fleet.work)["a.txt"] == f"top\n{LINES}end\n"
    await fleet.call("undo", id=trunk["id"])
    assert git(fleet.work, "status", "--porcelain") == ""


async def test_the_owners_merge_changes_nothing_if_there_is_a_conflict(fleet, model):
    trunk = await plain_worktree(fleet, model, "echo theirs > main.port; touch loose")
    lay_out(fleet.work, {"main.port": "mine\n"})
    before = files(fleet.work)
    assert "conflict in main.port" in (await fleet.refusal("merge", id=trunk["id"])).message
    assert (files(fleet.work), os.path.exists(f"{trunk['cwd']}/loose")) == (before, True)


async def test_a_discard_can_be_taken_back_whole_until_the_tree_is_pruned(fleet, model, clock):
    trunk = await plain_worktree(fleet, model, "echo c > c; git add c; git commit -qm c; touch loose kept.log")
    (worktree,), branch = leftovers(fleet)[1], trunk["worktree"]["branch"]
    held, tip = files(worktree), git(fleet.work, "rev-parse", branch)
    assert ((await fleet.call("discard", id=trunk["id"]))["discarded"], leftovers(fleet)) == (True, ("", []))
    git(fleet.work, "reflog", "expire", "--expire=now", "--all")
    git(fleet.work, "gc", "--prune=now")
    await fleet.restart()
    assert (await fleet.call("undo", id=trunk["id"]))["restored"]
    assert (files(worktree), git(fleet.work, "rev-parse", branch)) == (held, tip)
    await fleet.call("discard", id=trunk["id"])
    await fleet.call("prune", older_than=0)
    await eventually(lambda: not list(fleet.state.glob("merges/*")))


async def test_a_worktree_that_is_in_use_is_neither_merged_nor_discarded(fleet, model):
    id = (await fleet.run(worktree=True, kind="chat"))["id"]
    assert ["in use" in (await fleet.refusal(method, id=id)).message for method in ("merge", "discard")] == [True] * 2
