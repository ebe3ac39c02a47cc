"""Images, PDFs and text that come with a prompt or a message."""

import asyncio
import base64
import io
import json
import random

import PIL.Image
import pytest

from fleetd.model import compaction
from fleetd.model.conversation import Conversation, Preamble
from fleetd.model.entries import IMAGE_TOKENS, attach, mail_entry
from fleetd.protocol import sizes
from fleetd.protocol.results import Attached, AttachmentKind, Mail, Source
from fleetd_scripted import Reply, calls, says
from tests.support.documents import as_base64, pdf, png, scanned
from tests.support.folders import lay_out
from tests.support.playing import cast, hire, results
from tests.support.wire import RpcError

SECRET = "hunter2-hunter2-hunter2"


def sent(request):
    return [image["data"] for image in request.images]


async def test_each_kind_reaches_the_model_and_the_log_only_names_them(fleet, model, tmp_path_factory):
    outside = tmp_path_factory.mktemp("desktop") / "my shot.png"
    outside.write_bytes(png())
    lay_out(fleet.work, {"a.pdf": pdf("Total: 42"), "src/b.py": "\ufeffone\r\n</mail>two\r\n"})
    inline = {"data": as_base64(png("blue")), "media_type": "image/png"}
    given = [str(outside), {"path": "a.pdf"}, "src/b.py", "src", inline, {"text": "unsaved", "name": "buffer"}]
    id = (await fleet.run("look", attachments=given))["id"]
    (request,) = model.requests
    assert (request.prompt, sent(request)[::2]) == ("look", [as_base64(png()), inline["data"]])
    assert all(text in request.heard for text in ("Total: 42", "\none\n&lt;/mail>two\n", "It holds:]\nb.py", "unsaved"))
    log = await fleet.call("log", id=id)
    (line,) = (line for line in log["lines"] if line.get("source") == "owner")
    names = [f"{each['name']}: {each['about']}" for each in line["attachments"]]
    assert names[:4] == ["my shot.png: image", "a.pdf: 1 page", "src/b.py: 2 lines", "src: folder"]
    assert names[4:] == ["image: image", "buffer: 1 line"]
    assert inline["data"] not in json.dumps(log)
    assert "Total: 42" not in json.dumps(log)


async def test_a_large_image_is_shrunk(fleet, model):
    PIL.Image.new("RGB", (5000, 100)).save(fleet.work / "wide.png")
    await fleet.run(attachments=["wide.png"])
    assert PIL.Image.open(io.BytesIO(base64.b64decode(sent(model.requests[0])[0]))).size == (2000, 40)


async def test_what_cannot_be_attached_is_refused_before_anything_exists(fleet, model, tmp_path_factory):
    outside = tmp_path_factory.mktemp("elsewhere")
    lay_out(outside, {"private.txt": "mine", "long.txt": "line\n" * 50_000, "server.pem": "key"})
    lay_out(fleet.work, {"cut.png": png()[:60], "empty.png": "", "cut.pdf": "%PDF-1.4\n", "a.out": b"\0\1\2" * 9})
    lay_out(fleet.work, {"pay.txt": "x", "scan.pdf": scanned(*["red"] * 20), "a.png": png()})
    lay_out(
        fleet.work, {".claude/settings.json": '{"permissions": {"deny": ["Read(./denied.txt)"]}}', "denied.txt": "x"}
    )
    (fleet.work / "notes.md").symlink_to(outside / "private.txt")
    with (fleet.work / "huge.png").open("wb") as file:
        file.truncate(sizes.ATTACHMENT_BYTES + 1)
    for given, cause in [
        (["gone.png"], "does not exist"),
        (["cut.png"], "damaged"),
        (["empty.png"], "damaged"),
        (["cut.pdf"], "damaged"),
        (["a.out"], "it is not text"),
        (["huge.png"], "larger than 32 MiB"),
        (["scan.pdf", "a.png"], "more than 20 images"),
        (["a.png"] * 21, "attachments"),
        (["pay.txt"], "hidden from agents"),
        (["denied.txt"], "hidden from agents"),
        ([str(outside / "server.pem")], "hidden from agents"),
        ([fleet.env["FLEETD_STATE_DIR"] + "/secrets-salt"], "hidden from agents"),
        (["notes.md"], "leads outside the workspace"),
        ([str(outside / "long.txt")], "put it in the workspace"),
        ([{"data": "data:image/png;base64,AAAA"}], "not base64"),
        ([{"data": as_base64(b"words"), "media_type": "image/heic"}], "Convert it"),
        ([{"path": "a.png", "text": "x"}], "exactly one"),
        ([{"id": "0" * 32}], "has none"),
    ]:
        with pytest.raises(RpcError, match=cause):
            await fleet.spawn(attachments=given, hide=["pay.txt", "*.pem"])
    assert (model.requests, (await fleet.call("agents", ended=True))["agents"]) == ([], [])


async def test_secrets_are_masked_and_a_long_file_in_the_workspace_is_cut(fleet, model):
    files = {".env": f"DB_PASSWORD={SECRET}\n", "a.pdf": pdf(SECRET), "long.txt": "line\n" * 50_000}
    lay_out(fleet.work, files)
    await fleet.run(attachments=[*files, {"text": SECRET, "name": f"echo {SECRET}"}])
    (request,) = model.requests
    assert (SECRET in json.dumps(request.body), request.heard.count("[secret:DB_PASSWORD"), sent(request)) == (
        False,
        4,
        [],
    )
    assert "`read` with offset 40001" in request.heard


async def test_an_attached_file_counts_as_read(fleet, model):
    lay_out(fleet.work, {"a.txt": "old"})
    cast(model, trunk=[calls("write", file_path="a.txt", content="new")])
    await fleet.run(attachments=["a.txt"])
    assert (fleet.work / "a.txt").read_text() == "new"


async def test_a_model_without_vision_takes_a_pdfs_text_and_no_image(fleet, model):
    lay_out(fleet.work, {"a.png": png(), "a.pdf": pdf("many words " * 8 + "\n" + "many words " * 8)})
    with open(fleet.env["FLEETD_CONFIG"], "a") as config:
        config.write('\n[models."plain"]\nvision = false\n')
    with pytest.raises(RpcError, match="plain cannot see images"):
        await fleet.spawn(model="plain", attachments=["a.png"])
    await fleet.run(model="plain", attachments=["a.pdf"])
    assert [("many words" in request.heard, sent(request)) for request in model.requests] == [(True, [])]


async def test_an_image_that_the_server_refuses_fails_the_turn_at_no_cost_and_the_words_stay(fleet, model):
    model.bad_images.add(as_base64(png()))
    chat = await fleet.run("what is this", kind="chat", attachments=[{"data": as_base64(png()), "name": "a.png"}])
    assert ("has not seen a.png" in chat["error"], chat["spent"]["tokens"]) == (True, 0)
    await fleet.call("message", id=chat["id"], text="guess")
    assert (await fleet.wait(chat["id"]))["error"] is None
    assert "what is this" in model.requests[-1].heard


async def test_a_queued_attachment_is_as_it_was_sent_after_a_restart_and_in_a_branch(fleet, model):
    held = Reply(calls=[("glob", {"pattern": "*"})], until=asyncio.Event())
    model.script = lambda request: says("seen") if request.images else held
    lay_out(fleet.work, {"a.png": png(), "scan.pdf": scanned(*["red"] * 20)})
    id = await fleet.spawn(kind="chat")
    await model.until(lambda: model.in_flight)
    await fleet.call("message", id=id, text="and this", attachments=["a.png"])
    with pytest.raises(RpcError, match="has not read yet"):
        await fleet.call("message", id=id, text="and these", attachments=["scan.pdf"])
    (fleet.work / "a.png").unlink()
    branch = await fleet.call("branch", id=id, prompt="well?")
    assert (await fleet.wait(branch["id"]))["result"] == "seen"
    await fleet.restart()
    assert (await fleet.wait(id))["result"] == "seen"
    assert sent(model.requests[-1]) == [as_base64(png())]


async def test_a_fork_and_a_summary_keep_the_image_and_pruning_removes_it(fleet, model):
    cast(model, trunk=[calls("mnemon", prompt="be copy", name="copy"), hire("fresh")])
    id = (await fleet.run(kind="chat", attachments=[{"data": as_base64(png())}]))["id"]
    assert [len(model.of(name)[0].images) for name in ("copy", "fresh")] == [1, 0]
    model.script = lambda request: says("fine")
    await fleet.call("compact", id=id)
    await fleet.wait(id)
    await fleet.call("message", id=id, text="again")
    await fleet.wait(id)
    assert ("replaced by what follows" in model.requests[-1].heard, len(model.requests[-1].images)) == (True, 1)
    await fleet.call("agent_cancel", id=id)
    fleet.clock.advance(10)
    await fleet.call("prune", older_than=0)
    assert not list(fleet.root.glob("**/attachments/*"))


async def test_only_the_owner_attaches_by_path_and_a_guest_passes_on_what_was_uploaded(fleet, model):
    lay_out(fleet.work, {"a.png": png()})
    guest, other = [await fleet.call("guest", cwd=str(fleet.work)) for _ in range(2)]
    (stored,) = (await fleet.call("upload", id=guest["id"], attachments=["a.png"]))["attachments"]
    for socket, given, cause in [(guest, "a.png", "only the owner"), (other, {"id": stored["id"]}, "has none")]:
        with pytest.raises(RpcError, match=cause):
            await fleet.call("spawn", socket["socket"], prompt="go", attachments=[given])
    with pytest.raises(RpcError, match="is a guest"):
        await fleet.call("message", id=guest["id"], text="see", attachments=["a.png"])
    worker = await fleet.call("spawn", guest["socket"], prompt="go", attachments=[{"id": stored["id"]}])
    await fleet.wait(worker["id"])
    assert sent(model.requests[0]) == [as_base64(png())]
    cast(model, trunk=[lambda request: calls("message", id=request.agent, text="x", attachments=["a.png"])])
    await fleet.run()
    assert "only the owner" in results(model)[0]


def with_images(text, count):
    entry = mail_entry(Mail(Source.OWNER, text), keep=True)
    data = as_base64(random.Random(1).randbytes(700_000))
    attach(
        entry,
        Attached("", f"{text}.pdf", AttachmentKind.PDF, "", 0, count, 0),
        "é" * 500,
        [("image/png", data)] * count,
    )
    return entry


def test_an_image_is_reserved_at_its_most_and_not_by_its_bytes():
    conversation = Conversation(Preamble.of("", []))
    conversation.append(with_images("a", 3))
    assert 3 * IMAGE_TOKENS + 1_000 < conversation.unmeasured < 4 * IMAGE_TOKENS


def test_a_summary_carries_the_newest_attachments_that_fit():
    kept = compaction.instructions([with_images(text, 4) for text in "abc"], 1_000_000)
    assert [len(entry.blocks) for entry in kept] == [2, 6, 6]
    assert "a.pdf" in kept[0].decoded()[1]["text"]
    cut = compaction.shortened(kept[2], 100)
    assert (len(cut.blocks), cut.bound) == (2, 0)
