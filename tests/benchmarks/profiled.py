"""The daemon, with a CPU stopwatch around each part of a step. SIGUSR1 prints the seconds so far as JSON."""

import inspect
import json
import signal
import time
import types
from collections import Counter

import aiohttp
import anthropic

from fleetd import daemon
from fleetd.agent.loop import AgentRunner
from fleetd.model.sdk import SdkProvider
from fleetd.ops.methods import Methods
from fleetd.ops.toolbox import Tools
from fleetd.runtime.committer import Committer
from fleetd.runtime.events import Events
from fleetd.store.journal import Journal

PARTS = {
    "The SDK, making a request": [(anthropic.AsyncAnthropic, "post")],
    "httpx and aiohttp, sending it": [(anthropic.DefaultAioHttpClient, "send"), (aiohttp.ClientRequest, "write_bytes")],
    "Reading and decoding the stream": [(SdkProvider, "send")],
    "The journal, with its sync": [(Journal, "commit"), (Journal, "read")],
    "The `read` tool": [(Tools, "run")],
    "Rules, wallet and events": [(Committer, "commit"), (Committer, "settle"), (Events, "publish")],
    "The agent loop and its conversation": [(AgentRunner, "run")],
    "`spawn`": [(Methods, "call")],
}
seconds = Counter()
running = []


def timed(part, action, *args, **kwargs):
    """Time in an inner part is not counted for the outer one."""
    running.append(part)
    start = time.thread_time()
    try:
        return action(*args, **kwargs)
    finally:
        took = time.thread_time() - start
        seconds[running.pop()] += took
        if running:
            seconds[running[-1]] -= took


@types.coroutine
def timed_coroutine(part, coroutine):
    resume, value = coroutine.send, None
    while True:
        try:
            awaited = timed(part, resume, value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error


def watch(part, owner, name):
    method = getattr(owner, name)

    async def awaited(*args, **kwargs):
        return await timed_coroutine(part, method(*args, **kwargs))

    def called(*args, **kwargs):
        return timed(part, method, *args, **kwargs)

    setattr(owner, name, awaited if inspect.iscoroutinefunction(method) else called)


def report(*_):
    rest = {"The event loop, threads and the rest": time.process_time() - seconds.total()}
    print(json.dumps({part: seconds[part] for part in PARTS} | rest), flush=True)


for part, methods in PARTS.items():
    for owner, name in methods:
        watch(part, owner, name)
signal.signal(signal.SIGUSR1, report)
daemon.main()
