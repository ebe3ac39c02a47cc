import pytest

from fleetctl.term.error_text import wrapped
from fleetd_scripted import says
from tests.support.terminal import on_terminal


@pytest.mark.parametrize(
    ("message", "rows"),
    [
        ("one two three four five six", ["one two three four", "five six"]),
        ("日本語 日本語 日本語 日本語", ["日本語 日本語 日本語", "日本語"]),
        ("first\n\n  indented  twice", ["first", "", "  indented  twice"]),
        ("to go on, run `fleetctl agents --all`. Then", ["to go on, run", "`fleetctl agents --all`.", "Then"]),
        ("See: journalctl --user-unit fleetd -e", ["See:", "journalctl --user-unit fleetd -e"]),
        ("no /a/path/that/is/wider/than/a/row here", ["no", "/a/path/that/is/wider/than/a/row", "here"]),
        ("a lone ` is only a character", ["a lone ` is only a", "character"]),
    ],
)
def test_rows_break_between_words_and_never_in_a_command(message, rows):
    assert wrapped(message, 20).split("\n") == rows


@pytest.mark.parametrize("name", ["My Own Work", "My Own Work/missing.txt"])
def test_a_path_with_spaces_stays_whole(tmp_path, name):
    (tmp_path / "My Own Work").mkdir()
    assert wrapped(f"in {tmp_path / name}: it broke", 12).split("\n") == ["in", f"{tmp_path / name}:", "it broke"]


async def test_an_error_is_wrapped_on_a_terminal_and_not_in_a_pipe(fleet):
    async with on_terminal(fleet, "fix the tests", columns=40) as terminal:
        assert await terminal.exits() == 2
        assert terminal.text.split("\n") == [
            "fleetctl: a command comes first. To give",
            "agents a task, run",
            '`fleetctl spawn "YOUR TASK"`. See',
            "`fleetctl --help`.",
        ]
    assert (await fleet.fleetctl("fix the tests", env={"COLUMNS": "40"}))[2].count("\n") == 1


async def test_the_cause_of_a_failed_run_is_wrapped_too(fleet, model):
    model.script = lambda request: says("unacceptable " * 9, status=400)
    await fleet.run()
    async with on_terminal(fleet, "wait", "trunk", columns=30) as terminal:
        assert await terminal.exits() == 1
        assert terminal.text.count("unacceptable") == 9
