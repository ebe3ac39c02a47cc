"""Servers on the loopback, and a network in which nothing else can be looked up or dialled."""

import asyncio
import socket
from contextlib import AsyncExitStack

from aiohttp import web

from fleetd.workspace.network import addresses, connections

PUBLIC = "93.184.215.14"
"""It stands for a public address. `Sites` connects to the loopback in its place."""


class Sites:
    def __init__(self, monkeypatch):
        self.names, self.looked_up, self.dialled, self.requests = {}, [], [], []
        self.ports = {}  # the loopback port that stands for each port of PUBLIC
        self.stack, self._dial = AsyncExitStack(), connections.dial
        monkeypatch.setattr(addresses, "resolve", self.resolve)
        monkeypatch.setattr(connections, "dial", self.dial)
        for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)

    async def resolve(self, name):
        self.looked_up.append(name)
        if name not in self.names:
            raise socket.gaierror
        return self.names[name]

    async def dial(self, found, port):
        self.dialled.append((found, port))
        if port not in self.ports:
            raise ConnectionRefusedError(111, "refused")
        return await self._dial(["127.0.0.1"], self.ports[port])

    async def web(self, answer="SERVED", *, stands_for=None, ssl=None):
        """The port of a site that gives this text, or what this function returns for a request."""

        async def handle(request):
            self.requests.append((request, await request.read()))
            return answer(request) if callable(answer) else web.Response(text=answer)

        runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.01)
        await runner.setup()
        self.stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl).start()
        return self._serving(runner.addresses[0][1], stands_for)

    async def tcp(self, handle, *, stands_for=None):
        async def serve(reader, writer):
            try:
                await handle(reader, writer)
            except (OSError, EOFError):
                pass
            finally:
                writer.close()

        server = await asyncio.start_server(serve, "127.0.0.1", 0)
        self.stack.callback(server.close)
        return self._serving(server.sockets[0].getsockname()[1], stands_for)

    def _serving(self, port, stands_for):
        self.ports[stands_for or port] = port
        return port
