"""One MCP server and the client session on it. Importing this module loads `mcp`, which takes a second."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import TypeVar

import anyio
import mcp_types
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError

from fleetd.protocol import VERSION
from fleetd.protocol.errors import FleetError, wrong_state
from fleetd.protocol.figures import format_duration
from fleetd.protocol.params import McpServer
from fleetd.workspace.mcp import http, stdio
from fleetd.workspace.mcp.tolerance import tolerant
from fleetd.workspace.mcp.traffic import Launch, Traffic
from fleetd.workspace.network.routes import AllowList
from fleetd.workspace.process.programs import despite_cancellation
from fleetd.workspace.secrets.masking import Secrets

_SHOWN_CHARS = 1000
_T = TypeVar("_T")


class ServerConnection:
    """Starts the server at once. `life` is done when its last process is gone, and `failure` then says why."""

    def __init__(
        self,
        name: str,
        server: McpServer,
        cwd: str,
        toolchain: dict[str, str],
        launch: Launch | None,
        hosts: AllowList | None,
    ) -> None:
        self._name, self._server, self.cwd, self._toolchain, self._hosts = name, server, cwd, toolchain, hosts
        self._launch: Launch = launch or partial(stdio.outside_sandbox, server, cwd, toolchain)
        self._client: Client | None = None
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope()
        self.traffic = Traffic(self.end)
        self.failure: str | None = None
        self.life = asyncio.create_task(self._live())

    async def ask(self, request: Callable[[Client], Awaitable[_T]], secrets: Secrets, timeout: float) -> _T:
        """Make a request within a time limit. A server that misses it, or is left mid-call, is stopped."""
        self.traffic.begin_request()
        try:
            async with asyncio.timeout(timeout):
                await self._settled.wait()
                if self._client is not None and self.failure is None:
                    return await request(self._client)
        except TimeoutError:
            self.end(f"did not answer within {format_duration(timeout)}")
        except asyncio.CancelledError:
            # Nothing shows that a server has heeded a cancellation, and its work must not go on after the agent's end.
            if self.traffic.requests == 1:
                self.end("was stopped")
                await despite_cancellation(asyncio.wait([self.life]))
            raise
        except ConnectionClosedError:
            self.end("closed the connection")
        except Exception as error:
            if self.failure is None:
                raise self._error(f"answered with an error: {self._shown(self._said(error), secrets)}") from None
        finally:
            self.traffic.requests -= 1
        await asyncio.wait([self.life])
        log = self._shown(self.traffic.log.decode(errors="replace").strip(), secrets, tail=True)
        failure = self._shown(self.failure or "", secrets)
        again = "It is tried again on its next use." if self._server.url else "It starts again on its next use."
        raise self._error(f"{failure}. {again}" + (f" Its log ends:\n{log}" * bool(log)))

    def end(self, cause: str) -> None:
        self.failure = self.failure or cause
        self._scope.cancel()

    def _said(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return f"{error} (HTTP {self.traffic.status})" if self.traffic.status >= 400 else str(error)

    def _shown(self, text: str, secrets: Secrets, *, tail: bool = False) -> str:
        for name, value in (self._server.env | self._server.headers | {"url": self._server.url}).items():
            if len(value) >= 8:
                text = text.replace(value, f"${name}")
        start = max(len(text) - _SHOWN_CHARS, 0) if tail else 0
        return secrets.mask(text, start, start + _SHOWN_CHARS)

    def _error(self, text: str) -> FleetError:
        return wrong_state(f"the MCP server {self._name} {text}")

    async def _live(self) -> None:
        try:
            async with AsyncExitStack() as process:
                if self._server.url:
                    transport = http.transport(self._server, self._toolchain, self._hosts, self.traffic)
                else:
                    pipes = await process.enter_async_context(self._launch(self.traffic))
                    transport = stdio.transport(pipes, self.traffic)
                with self._scope:
                    async with Client(
                        tolerant(transport),
                        client_info=mcp_types.Implementation(name="fleetd", version=VERSION),
                        cache=None,
                        validate_tool_results=False,
                    ) as self._client:
                        self._settled.set()
                        await anyio.sleep_forever()
        except Exception as error:
            self.end(f"{'failed' if self._settled.is_set() else 'could not start'}: {self._said(error)}")
        finally:
            self.end("was stopped")
            self._settled.set()
