"""Run by `make projects`. The model is scripted, and the server is the MCP project's reference server, from npm."""

import asyncio
import json
import os
import shutil
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from fleetd_scripted import calls
from tests.support.folders import commit
from tests.support.playing import play
from tests.support.waiting import eventually

MODULES = Path(os.environ["PROJECTS"], "mcp/node_modules")
SERVER = "@modelcontextprotocol/server-everything/dist/index.js"
# The server has no option for its address, and would listen on all of them.
ON_LOOPBACK = """const server = require("net").Server.prototype, listen = server.listen;
server.listen = function (port, ready) { return listen.call(this, Number(port), "127.0.0.1", ready); };"""
STEPS = (
    calls("mcp__real__get-sum", a=2, b=40),
    calls("mcp__real__get-structured-content", location="Chicago"),
    calls("mcp__real__get-tiny-image"),
)


@asynccontextmanager
async def listening(folder, transport):
    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (preload := folder / "loopback.cjs").write_text(ON_LOOPBACK)
    env = {"PATH": os.environ["PATH"], "PORT": str(port)}
    process = await asyncio.create_subprocess_exec("node", "--require", preload, MODULES / SERVER, transport, env=env)
    try:
        await eventually(is_up)
        yield f"127.0.0.1:{port}"
    finally:
        process.kill()
        await process.wait()


def check(model, said):
    total, weather, picture = said
    assert ("42" in total, weather.count("humidity"), "is a PNG image" in picture) == (True, 1, True), said
    blocks = model.requests[-1].body["messages"][-1]["content"][0]["content"]
    assert [block["type"] for block in blocks] == ["text", "image"]
    assert "Everything Server" in model.requests[0].body["system"][0]["text"]


@pytest.mark.parametrize(("transport", "path"), [("streamableHttp", "mcp"), ("sse", "sse")])
async def test_an_agent_uses_a_real_server_over_http_and_sees_its_image(daemon, model, transport, path):
    async with listening(daemon.home, transport) as host:
        daemon.config.write_text(f'[mcp_servers.real]\nurl = "http://{host}/{path}"\nsse = {json.dumps(path == "sse")}')
        check(model, await play(daemon, *STEPS))


async def test_a_projects_real_server_runs_in_the_sandbox(daemon, model):
    shutil.copytree(MODULES, daemon.work / "node_modules", symlinks=True)
    servers = {"real": {"command": "npx", "args": ["--no", "mcp-server-everything"]}}
    commit(daemon.work, {".gitignore": "node_modules/\n", ".mcp.json": json.dumps({"mcpServers": servers})})
    check(model, await play(daemon, *STEPS))
