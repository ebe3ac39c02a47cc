"""`--file` and `@path` on the command line."""

import asyncio
import base64

from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.documents import png
from tests.support.folders import commit, lay_out
from tests.support.playing import cast


def images(request):
    return [base64.b64decode(image["data"]) for image in request.images]


async def test_a_text_file_is_still_the_task_and_only_typed_text_attaches(fleet, model):
    files = {"task.md": "Do @no.txt", "shot": png(), "a.py": "A = 1", "no.txt": "PRIVATE", "b.png": png("blue")}
    lay_out(fleet.work, files)
    status, _, err = await fleet.fleetctl(
        "spawn", "--name", "x", "-f", "shot", "-f", "task.md", "See @a.py", stdin=b"@no.txt"
    )
    (request,) = model.requests
    assert (status, request.prompt, images(request)) == (0, "See @a.py\n\nDo @no.txt\n\n@no.txt", [png()]), err
    assert ("A = 1" in request.heard, "PRIVATE" in request.heard) == (True, False)
    await fleet.fleetctl("message", "x", "--file", "-", "and @b.png", stdin=png("green"))
    await fleet.wait("x")
    assert images(model.requests[-1]) == [png(), png("green"), png("blue")]
    assert "  and @b.png\n  + stdin (image)\n  + b.png (image)\n" in (await fleet.fleetctl("log", "x"))[1]
    status, _, err = await fleet.fleetctl("spawn", "--file", "gone.png", "go")
    assert (status, "cannot read gone.png" in err) == (2, True)


async def test_each_worker_of_a_batch_gets_the_shared_file_and_its_own(fleet, model):
    files = {"all.png": png(), "a b.png": png("blue"), "c.png": png("green"), "cut.png": png()[:60]}
    lay_out(fleet.work, files | {"good": "a b.png\nc.png\n", "bad": "c.png\ncut.png\n"})
    status, _, err = await fleet.fleetctl("spawn", "--each", "bad", "Describe @{}")
    assert (status, "damaged" in err, model.requests) == (2, True, [])
    assert (await fleet.call("agents"))["agents"] == []
    await fleet.fleetctl("spawn", "--each", "good", "--file", "all.png", "Describe @{}.")
    assert {request.prompt: images(request) for request in model.requests} == {
        "Describe @a b.png.": [png(), png("blue")],
        "Describe @c.png.": [png(), png("green")],
    }


async def test_each_attempt_gets_the_tasks_image(fleet, model):
    await need_sandbox()
    commit(fleet.work, {"a.png": png()})
    await fleet.fleetctl("spawn", "--attempts", "2", "--escalate", "--until", "false", "Match @a.png")
    assert [images(model.of(name)[0]) for name in ("attempt-1", "attempt-2")] == [[png()]] * 2


async def test_a_message_that_waits_keeps_its_image_through_a_kill(daemon, model):
    never = asyncio.Event()
    model.script = lambda request: says("seen") if request.images else says("late", until=never)
    lay_out(daemon.work, {"a.png": png()})
    id = await daemon.spawn(kind="chat")
    await model.until(lambda: model.in_flight)
    assert (await daemon.fleetctl("message", id, "see @a.png"))[0] == 0
    (daemon.work / "a.png").unlink()
    await daemon.restart()
    assert ((await daemon.wait(id))["result"], images(model.requests[-1])) == ("seen", [png()])


async def test_a_branch_takes_attachments_and_a_bad_one_leaves_the_files_alone(fleet, model):
    lay_out(fleet.work, {"a.png": png(), "b.png": png("blue"), "cut.png": png()[:60]})
    cast(model, trunk=[says("hello"), calls("write", file_path="made", content="x")])
    id = (await fleet.run(kind="chat"))["id"]
    await fleet.call("message", id=id, text="write")
    await fleet.wait(id)
    status, _, err = await fleet.fleetctl("branch", id, "--turn", "1", "--files", "See @cut.png")
    assert (status, "damaged" in err, (fleet.work / "made").exists()) == (2, True, True)
    assert "give one" in (await fleet.fleetctl("branch", id, "--file", "a.png"))[2]
    _, out, _ = await fleet.fleetctl("branch", id, "See @b.png", "--file", "a.png")
    await fleet.wait(out.strip())
    assert images(model.requests[-1]) == [png(), png("blue")]
