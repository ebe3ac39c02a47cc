"""The live check, rehearsed against the scripted model."""

import asyncio
import re
import sys
from pathlib import Path

import pytest

from fleetd_scripted import calls, says


def honest(request):
    codes = re.findall(r"The code is (\w+)", request.heard)
    if request.name != "live":
        return says(f"The code is {codes[-1]}") if request.step else calls("read", file_path="second.txt")
    if len(codes) == 2:
        return calls("reply", result=dict(zip(("first", "second"), codes, strict=True)))
    return [calls("read", file_path="first.txt"), calls("mnemon", prompt="read it"), says("waiting")][request.step]


def guessing(request):
    return calls("reply", result={"first": "?", "second": "?"})


@pytest.mark.parametrize(("script", "status"), [(honest, 0), (guessing, 1)])
async def test_the_live_check_passes_only_when_the_work_was_done(fleet, model, script, status):
    model.script = script
    process = await asyncio.create_subprocess_exec(
        sys.executable, Path(__file__).with_name("check.py"), env=fleet.env, stdout=asyncio.subprocess.PIPE
    )
    out, _ = await process.communicate()
    assert (process.returncode, b"FAIL" in out) == (status, bool(status)), out
