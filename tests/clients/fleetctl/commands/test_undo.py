import os

import pytest

from fleetd_scripted import calls
from tests.support.commands import need_sandbox
from tests.support.daemon import eventually
from tests.support.folders import commit, lay_out
from tests.support.playing import bash, cast
from tests.support.terminal import on_terminal


@pytest.mark.parametrize(("answer", "left"), [("y", []), ("", ["built"])])
async def test_on_a_terminal_undo_asks_about_what_is_uncertain(fleet, model, answer, left):
    await need_sandbox()
    cast(model, other=[bash("touch /tmp/started; sleep 100")], trunk=[bash("touch named $(echo b)uilt")])
    other = await fleet.spawn(name="other")
    await eventually((fleet.state / "scratch" / other / "tmp/started").exists)
    await fleet.run()
    async with on_terminal(fleet, "undo", "trunk") as terminal:
        await terminal.shows("someone else may have: built\nUndo them too? [y/N]")
        terminal.type(f"{answer}\n")
        assert await terminal.exits() == 0
    assert os.listdir(fleet.work) == left


async def test_undo_takes_paths_and_says_how_to_get_past_a_later_change(fleet, model):
    cast(model, trunk=[calls("write", file_path=name, content="run") for name in ("a", "b", "sub/c")])
    await fleet.run()
    lay_out(fleet.work, {"a": "mine"})
    status, _, complaint = await fleet.fleetctl("undo", "trunk")
    assert (status, "--keep-later" in complaint) == (1, True)
    assert "removed  sub/c" in (await fleet.fleetctl("undo", "trunk", "./sub"))[1]
    assert "since the run left them: a" in (await fleet.fleetctl("undo", "trunk", "--keep-later"))[2]
    assert os.listdir(fleet.work) == ["a"]


async def test_a_run_that_changed_only_git_or_removed_a_virtualenv_says_so(fleet, model):
    await need_sandbox()
    commit(fleet.work, {".gitignore": ".venv"})
    lay_out(fleet.work, {".venv/lib": ""})
    cast(model, trunk=[bash("git tag v1; rm -r .venv")])
    ending = (await fleet.fleetctl("spawn", "go", "--name", "trunk"))[2]
    for text in (ending, (await fleet.fleetctl("diff", "trunk"))[2]):
        assert "In git: added refs/tags/v1\nRemoved by the run, for its tools to make again: .venv\n" in text
        assert "No file" not in text
