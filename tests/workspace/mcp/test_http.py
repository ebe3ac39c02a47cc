import ssl
import subprocess

import pytest
from aiohttp import web

from fleetd.protocol.errors import FleetError
from fleetd.protocol.params import McpServer
from fleetd.workspace.mcp.servers import McpServers, Target
from fleetd.workspace.network.routes import AllowList
from tests.support import mcp_http
from tests.support.programs import need


async def echo(url, hosts, **env):
    async def resolve(name):
        return ["127.0.0.1"]

    no_proxy = {"all_proxy": url, "no_proxy": "*"}  # Without a proxy of its own, a tree would use the machine's.
    servers, allowed = McpServers(env, "/"), AllowList(lambda: hosts, no_proxy, [], resolve)
    try:
        target = Target("s", McpServer(url=url, headers=mcp_http.HEADERS), "/", hosts=allowed)
        return (await servers.call(target, "echo", {"text": "hi"})).parts
    finally:
        await servers.close()


async def test_an_allowed_name_reaches_a_private_address_only_if_that_is_allowed_too():
    async with mcp_http.serving() as server:
        url, name = server.url.replace("localhost", "tools.test"), server.host.replace("localhost", "tools.test")
        with pytest.raises(FleetError, match=f"--allow-host {server.host}"):
            await echo(url, [name])
        assert server.requests == []
        assert await echo(url, [name, server.host]) == ["hi"]
        assert {request.host for request in server.requests} == {name}


async def test_a_redirect_to_another_server_is_not_followed(monkeypatch):
    async def redirect(self, request):
        return web.Response(status=307, headers={"Location": other.url})

    async with mcp_http.serving() as other:
        monkeypatch.setattr(mcp_http.HttpServer, "handle", redirect)
        async with mcp_http.serving() as server:
            with pytest.raises(FleetError, match="not followed"):
                await echo(server.url, [server.host])
        assert other.requests == []


async def test_an_answer_past_the_limit_is_an_error():
    huge = {"tools": {"echo": {"result": {"content": [{"type": "text", "text": "x" * (17 << 20)}]}}}}
    async with mcp_http.serving(huge) as server:
        with pytest.raises(FleetError, match="a message of more than"):
            await echo(server.url, [server.host])


async def test_a_certificate_is_checked_against_the_name_and_not_the_address(tmp_path):
    need("openssl", "openssl")
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=t"
    subprocess.run([*make.split(), "-addext", "subjectAltName=DNS:tools.test"], cwd=tmp_path, check=True)
    tls, trust = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), {"SSL_CERT_FILE": str(tmp_path / "cert")}
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    async with mcp_http.serving(tls=tls) as server:
        right, wrong = (server.host.replace("localhost", name) for name in ("tools.test", "other.test"))
        assert await echo(f"https://{right}/mcp", [right, server.host], **trust) == ["hi"]
        with pytest.raises(FleetError, match="certificate"):
            await echo(f"https://{wrong}/mcp", [wrong, server.host], **trust)
