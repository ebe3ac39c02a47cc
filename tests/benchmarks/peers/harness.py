"""What the peers share. Each runs in an environment of its own, and prints one line of JSON."""

import asyncio
import json
import sys
import time
from pathlib import Path

import uvloop

MODEL = "claude-sonnet-5-6"


async def read(file_path: str) -> str:
    """Read a text file.

    Args:
        file_path: The file to read.
    """
    return Path(file_path).read_text()


def main(set_up):
    """`set_up(job)` returns the coroutine function that runs one agent on a prompt. Start-up is not counted."""
    job = json.loads(sys.argv[1])

    async def measure():
        run = await set_up(job)
        if warm_up := job.get("warm_up"):
            await run(warm_up)
        start = time.process_time()
        await asyncio.gather(*(run(job["prompt"]) for _ in range(job["agents"])))
        print(json.dumps({"cpu": time.process_time() - start}), flush=True)

    (uvloop if job["tuned"] else asyncio).run(measure())
