"""The live check, rehearsed against the scripted model."""

import asyncio
import re
import sys
from pathlib import Path

from fleetd_scripted import Reply, calls, says
from tests.live.direct import NO_PICTURE, TimedResponse

ROOT = Path(__file__).parents[2]
# The check's clock ticks once for each reading, so that a busy machine does not look like a silent server.
CHECK = """
import itertools, sys, types
from tests.live import check, direct
direct.time = types.SimpleNamespace(monotonic=itertools.count().__next__)
sys.exit(check.main())
"""


def honest(request):
    if "note" in request.tools:
        asked = "Call `note`" in request.heard and not request.results
        return Reply(calls=[("note", {"text": "word " * 300})]) if asked else says("Done")
    codes = re.findall(r"The code is (\w+)", request.heard)
    if request.name != "live":
        return says(f"The code is {codes[-1]}") if request.step else calls("read", file_path="second.txt")
    if len(codes) == 2:
        return calls("reply", result=dict(zip(("first", "second"), codes, strict=True)))
    return [calls("read", file_path="first.txt"), calls("mnemon", prompt="read it"), says("waiting")][request.step]


def guessing(request):
    return calls("reply", result={"first": "?", "second": "?"}) if request.name == "live" else says("No")


async def rehearse(fleet):
    """The exit status, and the claims that failed."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", CHECK, env=fleet.env, cwd=ROOT, stdout=asyncio.subprocess.PIPE
    )
    out = (await process.communicate())[0].decode()
    print(out)
    assert "It cost" in out
    return process.returncode, re.findall(r"^FAIL (.*)", out, re.MULTILINE)


async def test_the_live_check_passes_on_a_server_that_does_as_documented(fleet, model):
    story = says("Once upon a time. " * 60, piece=1, pace=0.05)
    model.script = lambda request: story if request.name == "story" else honest(request)
    model.needs_workspace, model.bad_images = True, {NO_PICTURE[1]}
    fleet.config.write_text('workspace_id = "wrkspc_1"')
    rehearsal = asyncio.create_task(rehearse(fleet))
    await model.until(lambda: model.of("story"))
    await fleet.reaches("story", turn_outcome="cancelled")
    story.pace = 0  # It was too slow to end before the check had interrupted it.
    assert await rehearsal == (0, [])
    assert (len(model.renewals), model.bill.for_an_hour > 0, model.usd < 1) == (1, True, True)


def test_input_that_comes_all_at_once_after_a_silence_was_not_streamed():
    steady, held_back = TimedResponse(), TimedResponse()
    steady.input_times, held_back.input_times = [0, 1, 2, 3, 4], [0, 4, 4, 4, 4]
    assert (steady.streamed_input, held_back.streamed_input) == (True, False)


async def test_it_fails_where_the_server_or_the_model_does_otherwise(fleet, model):
    model.script, model.is_gateway = guessing, True
    status, failed = await rehearse(fleet)
    assert status == 1
    for claim in ("holds both codes", "count_tokens", "tool's input", "did not call the tool"):
        assert claim in str(failed)
