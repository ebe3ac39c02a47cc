"""The methods that an editor calls."""

import asyncio
import os
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import acp
import msgspec
from acp import RequestError, schema

from fleetctl.bridges.acp import bookmarks, listing, markdown, prompts, slash
from fleetctl.bridges.acp.follower import Follower
from fleetctl.bridges.acp.session import Session
from fleetctl.bridges.acp.thread import Thread
from fleetctl.bridges.acp.view import at_rest
from fleetctl.exits import Failure
from fleetctl.session import lease, tree_flags
from fleetctl.session.owner import owners_link
from fleetctl.term import sanitise
from fleetctl.term.parsing import Args
from fleetd.protocol import VERSION
from fleetd.protocol.agents import Agent, Kind
from fleetd.protocol.errors import Code, FleetError, invalid
from fleetd.protocol.params import McpServer
from fleetd_client.async_client import AsyncClient

_AUTH_REQUIRED, _NOT_FOUND = -32000, -32002
# fleetd's own codes mean other things in ACP.
_CODES: dict[Code, int] = {Code.INVALID_PARAMS: Code.INVALID_PARAMS, Code.NO_SUCH_AGENT: _NOT_FOUND}
_LOGIN: dict[str, Any] = {
    "id": "login",
    "name": "Store an Anthropic API key",
    "description": "Run `fleetctl login` in a terminal, and then try again.",
}
_NO_KEY = f"fleetd has no API key. {_LOGIN['description']}"
_LINK = {False: "*The daemon went away. The work goes on when it is back.*", True: "*The daemon is back.*"}


@contextmanager
def _refusals() -> Iterator[None]:
    """Editors show an error's message, and often not its data."""
    try:
        yield
    except (FleetError, Failure, OSError) as error:
        code = _CODES.get(error.code, Code.INTERNAL) if isinstance(error, FleetError) else Code.INTERNAL
        raise RequestError(code, sanitise.prose(str(error))) from None


class Bridge:
    """It offers no `session/close`, which would oblige it to cancel the work when a panel is closed."""

    def __init__(self, args: Args) -> None:
        self._args = args
        self._fleet = AsyncClient(on_link=self._on_link)
        self._sessions: dict[str, Session] = {}
        self._tethers = ExitStack()
        self._chores: set[asyncio.Task[None]] = set()

    def on_connect(self, editor: acp.Client) -> None:
        self._editor = editor

    async def initialize(
        self, client_capabilities: schema.ClientCapabilities | None = None, **_: Any
    ) -> schema.InitializeResponse:
        has_terminal = client_capabilities and client_capabilities.auth and client_capabilities.auth.terminal
        login = (
            schema.TerminalAuthMethod(args=["--login"], **_LOGIN) if has_terminal else schema.AuthMethodAgent(**_LOGIN)
        )
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="fleetd", version=VERSION),
            auth_methods=[login],
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(embedded_context=True),
                session_capabilities=schema.SessionCapabilities(list=schema.SessionListCapabilities()),
            ),
        )

    async def authenticate(self, **_: Any) -> None:
        with _refusals():
            status = await self._fleet.status()
            if status.key_source is None and not status.key_note:
                raise RequestError(_AUTH_REQUIRED, _NO_KEY)

    async def new_session(self, cwd: str, mcp_servers: list[Any], **_: Any) -> schema.NewSessionResponse:
        stdio = [server for server in mcp_servers if isinstance(server, schema.McpServerStdio)]
        servers = {
            s.name: McpServer(command=s.command, args=s.args, env={e.name: e.value for e in s.env}) for s in stdio
        }
        with _refusals():
            if not os.path.isabs(cwd):
                raise invalid("cwd must be an absolute path")
            args = Args(**vars(self._args) | {"cwd": self._args.cwd or cwd})
            params = await asyncio.to_thread(lambda: tree_flags.tree_params(args, owners_link("acp")))
            await self.authenticate()
            chat = await self._fleet.call("spawn", Agent, params | {"kind": "chat", "mcp_servers": servers})
            await asyncio.to_thread(tether.sweep)
            self._tethers.enter_context(tether.tied(msgspec.to_builtins(chat)))
            session = await self._open(chat.id, chat, replay=False)
        left_out = [markdown.code(server.name) for server in mcp_servers if server not in stdio]
        self._greet(session, f"Only stdio MCP servers work here. Left out: {', '.join(left_out)}" if left_out else "")
        return schema.NewSessionResponse(session_id=chat.id)

    async def load_session(self, session_id: str, **_: Any) -> schema.LoadSessionResponse:
        with _refusals():
            first = await self._fleet.wait(session_id, timeout=0)
            if first.id != session_id or first.kind is not Kind.CHAT:
                raise RequestError(_NOT_FOUND, f"{session_id!r} is not the id of a chat: `session/list` has them")
            session = await self._open(session_id, await bookmarks.current(self._fleet, first), replay=True)
        working = not at_rest(session.chat) and session.chat.pause is None
        self._greet(session, "*This turn is still running. `/resume` lets you stay with it, or stop it.*" * working)
        return schema.LoadSessionResponse()

    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        with _refusals():
            return await listing.page(self._fleet, cwd, cursor)

    async def prompt(self, session_id: str, prompt: list[prompts.Block], **_: Any) -> schema.PromptResponse:
        if (session := self._sessions.get(session_id)) is None:
            raise RequestError(_NOT_FOUND, f"the session {session_id!r} is not open: load it first")
        with _refusals():
            text = prompts.text_of(prompt)
            if session.chat.id == session_id and not session.chat.turns and not text.startswith("/"):
                self._start(session.thread.send(schema.SessionInfoUpdate(title=listing.title_of(text))))
            return schema.PromptResponse(stop_reason=await session.attend(slash.answer(session, text)))

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.get(session_id):
            await session.cancel()

    async def _open(self, id: str, chat: Agent, *, replay: bool) -> Session:
        if earlier := self._sessions.pop(id, None):
            await earlier.close()
        thread = Thread(self._editor, id)
        follower = await Follower.of(thread, self._fleet, chat)
        await (follower.replay() if replay else follower.subscribe())
        self._sessions[id] = Session(thread, self._fleet, follower, may_top_up=self._args.approvals != "deny")
        return self._sessions[id]

    def _greet(self, session: Session, note: str) -> None:
        """After the answer to this request: an editor drops what comes for a session that it does not know yet."""
        request = asyncio.current_task()
        assert request is not None

        async def greet() -> None:
            await asyncio.wait([request])
            await session.thread.send(slash.advertised())
            if note:
                await session.thread.note(note)
            await session.note_pause()
            await session.follower.show()

        self._start(greet())

    def _on_link(self, up: bool) -> None:
        for session in self._sessions.values():
            if not at_rest(session.chat):
                self._start(session.thread.note(_LINK[up]))

    def _start(self, chore: Coroutine[Any, Any, None]) -> None:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._finished)

    def _finished(self, chore: asyncio.Task[None]) -> None:
        self._chores.discard(chore)
        if not chore.cancelled() and not isinstance(chore.exception(), ConnectionError):  # That says the editor left.
            chore.result()

    async def close(self) -> None:
        """The work goes on. Only chats that nobody wrote to are ended, since editors open one with every panel."""
        await asyncio.gather(*self._chores, return_exceptions=True)
        for session in self._sessions.values():
            await session.close()
        await self._fleet.close()
        self._tethers.close()


async def serve(args: Args) -> None:
    """Until the editor closes stdin."""
    bridge = Bridge(args)
    try:
        await acp.run_agent(cast(acp.Agent, bridge))
    finally:
        await bridge.close()
