"""A real `fleetctl spawn` against llama.cpp, with the traffic recorded: round_trip.py LLAMA_SERVER GGUF."""

import asyncio
import json
import os
import signal
import socket
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from fleetd_scripted.script import blocks_of, text_of
from tests.support.daemon import Process, eventually

WINDOW = 8192
NOTE = "The kettle is blue."
CONFIG = """\
base_url = "{url}"
model = "local"

[models."local"]
context_window = {window}
"""


@asynccontextmanager
async def llama_server(program, gguf, http, log):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --ctx-size {WINDOW} --parallel 1 --jinja --temp 0".split()
    # One thread is plenty for the default model. A larger one wants LLAMA_ARG_THREADS.
    env = {"LLAMA_ARG_THREADS": "1", **os.environ}
    with log.open("wb") as output:
        server = await asyncio.create_subprocess_exec(
            program, "--model", gguf, *flags, env=env, stdout=output, stderr=output
        )
    url = f"http://127.0.0.1:{port}"

    async def healthy():
        assert server.returncode is None, f"llama-server stopped:\n{log.read_text(errors='replace')[-2000:]}"
        with suppress(aiohttp.ClientError):
            async with http.get(f"{url}/health") as answer:
                return answer.ok

    try:
        await eventually(healthy)
        yield url
    finally:
        with suppress(ProcessLookupError):
            server.kill()
        await server.wait()


@asynccontextmanager
async def recording(upstream, http, exchanges):
    """A relay that changes no body, and keeps each exchange with /v1/messages."""

    async def relay(request):
        body, received = await request.read(), bytearray()
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        async with http.request(request.method, upstream + request.path_qs, data=body, headers=headers) as answer:
            if request.path == "/v1/messages":
                exchanges.append(SimpleNamespace(request=json.loads(body), status=answer.status, response=received))
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                received += chunk
                await response.write(chunk)
        return response

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", relay)
    async with TestServer(app, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"


def events_of(exchange):
    return [json.loads(line[5:]) for line in exchange.response.splitlines() if line.startswith(b"data:")]


def billed(exchanges):
    """Tokens as the server reported them. The counts of one stream are cumulative."""
    tokens = cached = 0
    for exchange in exchanges:
        usage = {}
        for event in events_of(exchange):
            usage |= event.get("message", event).get("usage", {})
        tokens += usage["input_tokens"] + usage.get("cache_creation_input_tokens", 0) + usage["output_tokens"]
        cached += usage.get("cache_read_input_tokens", 0)
    return {"tokens": tokens, "cached": cached, "usd": 0, "assumed": 0}


def check(exchanges, agent):
    for exchange in exchanges:
        assert exchange.status == 200, f"the server answered {exchange.status}: {exchange.response.decode()}"
    blocks = [event["content_block"] for event in events_of(exchanges[0]) if "content_block" in event]
    reads = [block["id"] for block in blocks if block["type"] == "tool_use" and block["name"] == "read"]
    assert reads, f"the model did not call `read`. It answered: {agent['result']!r}"
    sent = blocks_of(exchanges[1].request["messages"][-1])
    results = [text_of(block) for block in sent if block.get("tool_use_id") in reads]
    assert any(NOTE in result for result in results), f"the next request lacks the file's text: {sent}"
    assert agent["outcome"] == "done", f"the agent ended {agent['outcome']}: {agent['error']}"
    assert agent["spent"] == billed(exchanges), f"fleetd counted {agent['spent']}, the server {billed(exchanges)}"
    assert agent["limits"]["max_tree_usd"] is None, "a model with no price has a dollar limit"


async def main(program, gguf, root):
    exchanges = []
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
        llama_server(program, gguf, http, root / "llama.log") as upstream,
        recording(upstream, http, exchanges) as url,
    ):
        daemon = Process(root, SimpleNamespace(url=""))
        daemon.env["ANTHROPIC_API_KEY"] = "none"
        daemon.config.write_text(CONFIG.format(url=url, window=WINDOW))
        (daemon.work / "note.txt").write_text(f"{NOTE}\n")
        try:
            await daemon.start()
            flags = ["--json", "--read-only", "--fuel", 0, "--max-steps", 4, "--timeout", "5m"]
            _, out, err = await daemon.fleetctl("spawn", *flags, "Read the file note.txt")
        finally:
            # After a kill, a fleetctl that is still attached would start another daemon.
            await daemon.stop(signal.SIGTERM)
    print(err, end="")
    assert exchanges, "no request reached the server"
    check(exchanges, agent := json.loads(out))
    print(f"ok: the model called `read`, its next request carried the result, and it answered {agent['result']!r}")
    print(f"ok: fleetd and the server agree on {agent['spent']['tokens']} tokens in {len(exchanges)} requests")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fleetd-llama-") as folder:
        asyncio.run(main(*sys.argv[1:], Path(folder)))
