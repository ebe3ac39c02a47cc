"""Notebooks, PDFs and names with invisible characters, through a daemon."""

from fleetd.model.entries import IMAGE_TOKENS, Entry, Role, raw_blocks, result_entry
from fleetd.model.repair import IMAGES_KEPT, without_images
from fleetd_scripted import calls
from tests.support.documents import code, notebook, plot, scanned
from tests.support.folders import lay_out
from tests.support.playing import cast, play, results


def images_in(request):
    parts = request.body["messages"][-1]["content"][0]["content"]
    return [part["source"]["media_type"] for part in parts if part["type"] == "image"]


async def test_a_notebook_under_a_look_alike_name_is_read_edited_reported_and_undone(fleet, model):
    file, old = fleet.work / "my\xa0sales.ipynb", notebook(code('draw("a")', plot()), code("", plot()))
    lay_out(fleet.work, {file.name: old})
    edit = calls("edit", file_path="my sales.ipynb", old_string='draw("a")', new_string='draw("b")')
    drop = calls("edit", file_path="my sales.ipynb", old_string="", new_string="", cell=2, cell_action="delete")
    cast(model, trunk=[calls("read", file_path="my sales.ipynb"), edit, drop])
    async with fleet.watching() as wire:
        id = (await fleet.run())["id"]
        event = await wire.event(type="file_changed", path=str(file))
    assert (event["old_text"], event["new_text"]) == (old, old.replace('\\"a', '\\"b'))
    assert (images_in(model.requests[1]), "U+00A0" in results(model)[0]) == (["image/png"] * 2, True)
    assert file.read_text() == notebook(code('draw("b")', plot()))
    await fleet.call("undo", id=id)
    assert file.read_text() == old


async def test_a_scan_reaches_the_model_and_hidden_and_protected_documents_stay_so(fleet, model):
    files = {"a.pdf": scanned("red", "red", "red"), "pay.pdf": scanned("red"), "b\xa0c.ipynb": notebook(code("x"))}
    lay_out(fleet.work, files)
    said = await play(
        fleet,
        calls("read", file_path="a.pdf", pages="2-3"),
        calls("read", file_path="pay.pdf"),
        calls("edit", file_path="b c.ipynb", old_string="x", new_string="y"),
        hide=["pay.pdf"],
        protect=["b\xa0c.ipynb"],
    )
    assert images_in(model.requests[1]) == ["image/jpeg"] * 2
    assert ("[Page 2]" in said[0], "is hidden" in said[1], "is protected" in said[2]) == (True, True, True)


def test_each_image_of_a_result_is_reserved_and_counts_when_there_are_too_many():
    result = result_entry("call", "text", is_error=False, images=[("image/png", "AAAA")] * 10)
    assert result.bound > 10 * IMAGE_TOKENS
    answer = Entry(Role.ASSISTANT, raw_blocks([{"type": "text", "text": "more"}]))
    assert without_images([answer, result] * 11, too_many=True)[1] == 110 - IMAGES_KEPT
