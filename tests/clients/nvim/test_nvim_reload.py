import asyncio

import pytest

from fleetd_scripted import calls, says


@pytest.fixture
def file(fleet):
    path = fleet.work / "a.txt"
    path.write_text("old\nsecond\n")
    return path


def script(model, *steps):
    model.script = lambda request: steps[request.step] if request.step < len(steps) else says("ok")


def edits(model):
    script(
        model, calls("read", file_path="a.txt"), calls("edit", file_path="a.txt", old_string="old", new_string="new")
    )


@pytest.mark.parametrize("option", ["autoread", "noautoread"])
async def test_a_changed_buffer_is_reloaded_in_place_and_can_be_undone(fleet, editor, model, file, option):
    await editor.command(f"set {option} | edit a.txt | 2")
    edits(model)
    await fleet.run()
    assert await editor.shows("new") == ["new", "second"]
    assert await editor.lua("return { vim.fn.line('.'), vim.bo.modified }") == [2, False]
    await editor.press("u")
    assert await editor.lines() == ["old", "second"]


async def test_unsaved_edits_are_kept_and_not_written(fleet, editor, model, file):
    await editor.command("set autowriteall | edit a.txt")
    await editor.press("Amine<Esc>")
    edits(model)
    await fleet.run()
    await editor.told("a.txt changed on disk; your unsaved edits are kept")
    assert await editor.lines() == ["oldmine", "second"]
    assert file.read_text() == "new\nsecond\n"


async def test_a_hidden_buffer_behind_a_symlink_is_reloaded(fleet, editor, model, file):
    (fleet.root / "link.txt").symlink_to(file)
    await editor.command("edit ../link.txt | edit other.txt")
    edits(model)
    await fleet.run()
    await editor.until("vim.fn.getbufline('link.txt', 1)[1] == 'new'")


@pytest.mark.parametrize("content", ["made\n", ""])
async def test_a_file_made_after_its_buffer_is_read_without_a_question(fleet, editor, model, content):
    await editor.command("edit new.txt | autocmd BufReadPost * let g:read = v:true")
    script(model, calls("write", file_path="new.txt", content=content))
    await fleet.run()
    await editor.until("vim.g.read")
    assert await editor.lines() == [content.strip()]


async def test_a_commands_changes_arrive_before_the_turn_ends_and_a_deleted_file_is_kept(fleet, editor, model, file):
    fleet.config.write_text('[approvals]\nunsandboxed = ["cp b.txt a.txt", "rm a.txt"]\n')
    (fleet.work / "b.txt").write_text("copied\n")
    await editor.command("edit a.txt")
    go_on = asyncio.Event()
    copy, remove = (
        calls("bash", command=line, unsandboxed=True, reason="r") for line in ("cp b.txt a.txt", "rm a.txt")
    )
    remove.until = go_on
    script(model, copy, remove)
    await fleet.spawn()
    await editor.shows("copied")
    go_on.set()
    await editor.told("a.txt was deleted")
    assert await editor.lines() == ["copied"]
