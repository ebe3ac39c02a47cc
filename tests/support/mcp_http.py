"""The test MCP server over HTTP on loopback. It wants a token, and can forget its session."""

import asyncio
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.mcp_server import reply_to

TOKEN = "made-up-bearer-QZQZ-0123"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}


class HttpServer:
    """`style` is how it answers: with `json`, with `events`, or on the one stream of the older `sse` transport."""

    def __init__(self, script, style):
        self._script, self._style, self._stream = script, style, asyncio.Queue()
        self.session, self.forgotten_status, self.requests = 1, 404, []

    async def handle(self, request):
        self.requests.append(request)
        if request.headers.get("Authorization") != HEADERS["Authorization"]:
            return web.Response(status=401)
        if request.method != "POST":
            return await self._listen(request) if self._style == "sse" else web.Response(status=405)
        if request.headers.get("Mcp-Session-Id", str(self.session)) != str(self.session):
            return web.Response(status=self.forgotten_status, text="No valid session")
        if "id" not in (message := await request.json()):
            return web.Response(status=202)
        reply, headers = reply_to(message, self._script), {"Mcp-Session-Id": str(self.session)}
        if self._style == "sse":
            self._stream.put_nowait(f"data: {reply}\n\n")
            return web.Response(status=202)
        if self._style == "events":
            return web.Response(text=f"data: {reply}\r\n\r\n", content_type="text/event-stream", headers=headers)
        return web.Response(text=reply, content_type="application/json", headers=headers)

    async def _listen(self, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"event: endpoint\ndata: /mcp\n\n")
        while True:
            await response.write((await self._stream.get()).encode())


@asynccontextmanager
async def serving(script=None, style="json", tls=None):
    server, app = HttpServer(script, style), web.Application()
    app.router.add_route("*", "/mcp", server.handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        server.host = f"localhost:{runner.addresses[0][1]}"
        server.url = f"http://{server.host}/mcp"
        yield server
    finally:
        await runner.cleanup()
