"""The live check, rehearsed against the scripted model."""

import asyncio
import re
import sys
from pathlib import Path

from fleetd_scripted import Reply, calls, says
from tests.live.direct import NO_PICTURE

ROOT = Path(__file__).parents[2]


def honest(request):
    if request.name == "story":
        return says("Once upon a time. " * 60, pace=0.03)
    if "note" in request.tools:
        asked = "Call `note`" in request.heard and not request.results
        return Reply(calls=[("note", {"text": "word " * 300})], pace=0.03) if asked else says("Done")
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
        sys.executable, "-m", "tests.live.check", env=fleet.env, cwd=ROOT, stdout=asyncio.subprocess.PIPE
    )
    out = (await process.communicate())[0].decode()
    print(out)
    assert "It cost" in out
    return process.returncode, re.findall(r"^FAIL (.*)", out, re.MULTILINE)


async def test_the_live_check_passes_on_a_server_that_does_as_documented(fleet, model):
    model.script, model.needs_workspace, model.bad_images = honest, True, {NO_PICTURE[1]}
    fleet.config.write_text('workspace_id = "wrkspc_1"')
    assert await rehearse(fleet) == (0, [])
    assert (len(model.renewals), model.bill.for_an_hour > 0, model.usd < 1) == (1, True, True)


async def test_it_fails_where_the_server_or_the_model_does_otherwise(fleet, model):
    model.script, model.is_gateway = guessing, True
    status, failed = await rehearse(fleet)
    assert status == 1
    for claim in ("holds both codes", "count_tokens", "tool's input", "did not call the tool"):
        assert claim in str(failed)
