"""The stand-in, in a process of its own. A prompt says what to do, and each line on stdin asks for the bill."""

import asyncio
import json
import sys

import msgspec
import uvloop

from fleetd_scripted import Reply, ScriptedModel, calls
from fleetd_scripted.script import blocks_of, text_of

DELTAS, DELTA = 40, "some words, "
MARK = "JOB "


def job(steps=1, **options):
    """A prompt for `steps` requests, all but the last of which call a tool.

    `tool` is a name and its input (by default a read of 4 KB), `pace` the seconds between events, `hold` keeps the
    last response open for ever, and `heirs` is how many children inherit the conversation and do `heir_job`.
    """
    return MARK + json.dumps({"steps": steps, **options})


def script(request):
    step = 0
    for message in reversed(request.body["messages"]):
        step += message["role"] == "assistant"
        texts = [text_of(block) for block in blocks_of(message) if block["type"] == "text"]
        if orders := [text.partition(MARK)[2] for text in texts if MARK in text]:
            order = json.JSONDecoder().raw_decode(orders[-1])[0]
            break
    reply = Reply(text=DELTA * DELTAS, piece=len(DELTA), thinking_tokens=0, pace=order.get("pace", 0))
    if step < order["steps"] - 1:
        name, input = order.get("tool") or ("read", {"file_path": "4k.txt"})
        reply.calls = calls(name, **input).calls
    elif step == order["steps"] - 1 and "heirs" in order:
        reply.calls = calls("mnemon", prompt=order["heir_job"]).calls * order["heirs"]
    elif order.get("hold"):
        reply.until = asyncio.Event()
    return reply


async def main():
    model = ScriptedModel(script)
    model.keep_requests = False
    model.window = 10**9
    async with model.serving() as url:
        print(url, flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            model.first_byte = float(line)
            facts = {"in_flight": model.in_flight, "refused": model.refused, "tokens": model.tokens}
            print(json.dumps({**msgspec.structs.asdict(model.bill), **facts}), flush=True)


if __name__ == "__main__":
    uvloop.run(main())
