import time

from tests.support.folders import commit, lay_out
from tests.support.turns import files_of, git_picture, kinds, reasons, shell


def test_what_the_person_does_between_commands_is_left_alone_and_named(ws, begin):
    lay_out(ws.root, dict.fromkeys(("runs", "mine", "gone", "before", "after"), "old\n"))
    turn = begin().shell("echo run | tee runs after")
    shell(ws.root, "echo person | tee -a mine before after; rm gone; echo person | tee made doomed")
    turn.shell("echo run >> before; rm doomed").finish()
    assert list(kinds(turn.diff().files)) == ["after", "before", "doomed", "runs"]
    assert reasons(turn.undo()) == {"after": "changed_since"} | dict.fromkeys(("gone", "made", "mine"), "others")
    assert {path: data.decode().split() for path, (_, data) in files_of(ws.root).items()} == {
        "runs": ["old"],
        "mine": ["old", "person"],
        "before": ["old", "person"],
        "after": ["run", "person"],
        "made": ["person"],
        "doomed": ["person"],
    }


def test_only_the_runs_last_change_is_undone_if_the_person_came_between_unless_the_file_is_named(ws, begin):
    lay_out(ws.root, {"a": "old\n"})
    turn = begin().shell("echo first > a")
    shell(ws.root, "echo person >> a")
    assert reasons(turn.shell("echo second >> a").finish().undo()) == {"a": "shared"}
    assert shell(ws.root, "cat a") == "first\nperson"
    for expected in ("old", "first\nperson"):
        turn.undo("a")
        assert shell(ws.root, "cat a") == expected


def test_a_stash_and_a_look_at_another_branch_do_not_make_the_runs_work_the_persons(ws, begin):
    commit(ws.root, {"a": "old\n"})
    shell(ws.root, "git switch -qc topic; echo topic > a; git commit -qam topic; git switch -q main")
    old, turn = git_picture(ws.root), begin().shell("echo first > a")
    for look in ("git stash -q; git switch -q topic", "git switch -q main; git stash pop"):
        shell(ws.root, look)
        turn.scan()
    assert turn.shell("echo second >> a").finish().undo().left_alone == []
    assert (shell(ws.root, "cat a"), git_picture(ws.root)) == ("old", old)


def test_a_file_tool_is_the_author_of_its_own_file_only(ws, begin):
    turn = begin()
    with turn.tool("new/written"):
        lay_out(ws.root, {"new/written": "1", "beside": "1"})
    assert (kinds(turn.finish().undo().files), list(files_of(ws.root))) == ({"new/written": "deleted"}, ["beside"])


def test_two_trees_commands_at_once_are_told_apart_by_what_they_name_or_else_are_uncertain(ws, begin):
    turn = begin()
    rivals = [turn.activity("echo > theirs.txt; make"), turn.activity(None, "written")]
    with turn.command("echo > ours.txt; make", theirs=rivals):
        shell(ws.root, "touch ours.txt theirs.txt built written")
    done = turn.finish().undo()
    assert list(kinds(done.files)) == ["ours.txt"]
    assert reasons(done) == {"built": "uncertain", "theirs.txt": "others", "written": "others"}
    turn.undo()
    assert list(kinds(turn.undo(uncertain=True).files)) == ["built", "ours.txt"]


def test_a_command_of_another_tree_that_began_later_casts_no_doubt(ws, begin):
    turn = begin()
    rival = turn.activity("make")
    rival.start = time.time_ns() + 60 * 10**9
    with turn.command("make", theirs=[rival]):
        shell(ws.root, "touch built")
    assert list(kinds(turn.finish().diff().files)) == ["built"]
