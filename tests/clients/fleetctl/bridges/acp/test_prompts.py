import pytest
from acp import RequestError

from fleetd.protocol import sizes
from tests.support.documents import as_base64, pdf, png
from tests.support.editor import editing


def image(data=None):
    return {"type": "image", "data": as_base64(data or png()), "mimeType": "image/png"}


def link(path):
    return {"type": "resource_link", "name": path.name, "uri": path.as_uri()}


def embedded(uri, **content):
    return {"type": "resource", "resource": {"uri": uri, **content}}


async def test_images_pdfs_and_text_are_attached_and_a_replay_names_them(fleet, model):
    text = embedded("file:///src/c%20d.md#L1:2", text="UNSAVED-TEXT")
    document = embedded(
        "file:///src/spec.pdf", blob=as_base64(pdf("WORDS-IN-THE-PDF").encode()), mimeType="application/pdf"
    )
    async with editing(fleet) as editor:
        capabilities = editor.hello.agent_capabilities.prompt_capabilities
        assert (capabilities.image, capabilities.embedded_context, capabilities.audio) == (True, True, False)
        assert await editor.prompt("Compare", image(), " with ", text, "and", document) == "end_turn"
    [request] = model.requests
    assert request.prompt == "Compare [image 1] with /src/c d.md (L1:2) and /src/spec.pdf"
    assert request.images[0]["data"] == as_base64(png())
    assert ("UNSAVED-TEXT" in request.heard, "WORDS-IN-THE-PDF" in request.heard) == (True, True)
    async with editing(fleet) as later:
        await later.load(editor.session)
    [message] = later.messages("user_message_chunk")
    assert ("`+ image 1 (" in message, "`+ /src/spec.pdf (1 page" in message) == (True, True)


async def test_a_link_is_attached_unless_it_is_text_that_the_agent_can_read(fleet, model):
    inside, shot, outside = fleet.work / "a b.py", fleet.work / "shot.png", fleet.root / "notes.txt"
    inside.write_text("INSIDE")
    shot.write_bytes(png())
    outside.write_text("OUTSIDE")
    web = {"type": "resource_link", "name": "page", "uri": "https://example.test/page"}
    archive = embedded((fleet.work / "a.zip").as_uri(), blob=as_base64(b"PK\0\0"), mimeType="application/zip")
    empty = embedded((fleet.work / "empty.py").as_uri(), text="")
    async with editing(fleet) as editor:
        await editor.prompt(link(inside), link(shot), link(outside), link(fleet.work / "gone.png"), web, archive, empty)
    [request] = model.requests
    assert request.prompt.startswith(f"{inside} {shot} {outside} {fleet.work}/gone.png {web['uri']} {fleet.work}/a.zip")
    assert ("INSIDE" in request.heard, "OUTSIDE" in request.heard, len(request.images)) == (False, True, 1)


@pytest.mark.parametrize("words", [[], ["/plan Copy this"], ["/branch Copy this"]])
async def test_an_image_goes_with_no_words_or_with_the_message_of_a_command(fleet, model, words):
    async with editing(fleet) as editor:
        editor.answer = "No"
        assert await editor.prompt(*words, image()) == "end_turn"
    assert (len(model.requests[0].images), editor.messages("user_message_chunk")) == (1, [])


async def test_what_cannot_be_attached_is_refused_before_anything_is_spent(fleet, model):
    many = [embedded(f"file:///{number}", text="x") for number in range(sizes.ATTACHMENTS + 1)]
    async with editing(fleet) as editor:
        for blocks, cause in (
            ([{"type": "audio", "data": "AA==", "mimeType": "audio/wav"}], "audio cannot be sent"),
            ([image(b"not an image")], "image 1 is not a PDF, or a PNG"),
            ([image(png() + bytes(sizes.LINE_BYTES * 3 // 4))], "more than 12 MB"),
            (many, "21 files are attached"),
            ([" "], "empty"),
        ):
            with pytest.raises(RequestError, match=cause):
                await editor.prompt(*blocks)
        assert model.requests == []
        assert await editor.prompt("Hello") == "end_turn"
