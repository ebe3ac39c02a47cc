import base64

import PIL.Image

from fleetd.workspace.files import reach
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.secrets.masking import NO_SECRETS
from fleetd_scripted import calls, says
from tests.support.documents import png
from tests.support.folders import commit, lay_out
from tests.support.playing import cast, hire, play, results

READ = calls("read", file_path="a")


def edit(old, new):
    return calls("edit", file_path="a", old_string=old, new_string=new)


async def test_an_edit_in_a_crlf_file_applies_and_the_line_ends_the_bom_and_the_mode_stay(fleet):
    file = fleet.work / "a"
    file.write_bytes("\ufeffone\r\ntwo\r\n".encode())
    file.chmod(0o750)
    await play(fleet, READ, edit("one\ntwo", "één\nand\ntwo"))
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == ("\ufefféén\r\nand\r\ntwo\r\n".encode(), 0o750)


async def test_a_write_over_a_persons_change_is_refused_until_the_agent_has_read_it(fleet):
    def after_the_person(_):
        lay_out(fleet.work, {"a": "one\nmine\n"})
        return calls("write", file_path="a", content="two\n")

    lay_out(fleet.work, {"a": "one\n"})
    said = await play(fleet, READ, after_the_person, READ, edit("one", "two"))
    assert "has changed since you last read it" in said[1]
    assert (fleet.work / "a").read_text() == "two\nmine\n"


async def test_a_write_over_another_agents_change_is_refused_also_after_a_restart(fleet, model):
    lay_out(fleet.work, {"a": "one two"})
    cast(model, trunk=[READ, says("read"), edit("two", "2")], other=[edit("one", "1")])
    id = (await fleet.run(kind="chat"))["id"]
    await fleet.run(name="other")
    await fleet.restart()
    await fleet.call("message", id=id, text="now edit")
    await fleet.wait(id)
    assert "has changed since" in results(model)[-1]
    assert (fleet.work / "a").read_text() == "1 two"


async def test_the_child_of_a_read_only_agent_is_read_only_too(fleet, model):
    cast(model, trunk=[hire("kid", access="write")], kid=[calls("write", file_path="a", content="")])
    await fleet.run(access="read")
    assert {"write", "edit"}.isdisjoint(model.of("kid")[0].tools)
    assert not (fleet.work / "a").exists()


async def test_each_agent_gets_the_instructions_down_to_its_own_folder(fleet, model):
    files = {"AGENTS.md": "\ufeffUse tabs.\r\nAlways."}
    commit(fleet.work, files | {"other/CLAUDE.md": "Unused.", "pkg/CLAUDE.md": "Café."})
    cast(model, trunk=[hire("kid", cwd="pkg")])
    await fleet.run()
    for name, wanted in (("trunk", [True, False, False]), ("kid", [True, True, False])):
        assert [text in model.of(name)[0].heard for text in ("Use tabs.\nAlways.", "Café.", "Unused.")] == wanted


async def test_an_image_reaches_the_model_and_a_damaged_one_is_only_a_tool_error(fleet, model):
    PIL.Image.new("RGB", (30, 20), "red").save(fleet.work / "a", "PNG")
    data = (fleet.work / "a").read_bytes()
    lay_out(fleet.work, {"cut": data[:50]})
    said = await play(fleet, READ, calls("read", file_path="cut"))
    blocks = model.requests[1].body["messages"][-1]["content"][0]["content"]
    assert [base64.b64decode(block["source"]["data"]) for block in blocks if block["type"] == "image"] == [data]
    assert "damaged" in said[1]


async def test_only_a_small_text_file_is_read_without_a_thread(fleet):
    files = {"plain": "é\n".encode(), "large": b"x\n" * 40_000, "old": "é\n".encode("cp1252"), "image": png()}
    for name, data in files.items():
        (fleet.work / name).write_bytes(data)
    ws = Workspace(str(fleet.work))
    names = (*files, ".", "missing", "../outside")
    assert [name for name in names if reach.read_quickly(ws, name, 1, None, NO_SECRETS)] == ["plain"]
    assert reach.read_quickly(ws, "plain", 1, None, NO_SECRETS) == reach.read(ws, "plain", 1, None, NO_SECRETS)
