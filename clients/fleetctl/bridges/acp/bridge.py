"""The methods that an editor calls."""

import asyncio
import os
import time
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any, cast

import acp
from acp import RequestError, schema

from fleetctl.bridges.acp import calls, markdown, saved_sessions
from fleetctl.bridges.acp.follower import ChatFollower
from fleetctl.bridges.acp.prompts import Block, prompt_of
from fleetctl.bridges.acp.session import EditorSession
from fleetctl.bridges.acp.settings import SessionSettings
from fleetctl.bridges.acp.thread import Thread
from fleetctl.exits import CommandError
from fleetctl.session import slash, tree_flags
from fleetctl.session.lease import leased
from fleetctl.term import sanitise
from fleetctl.term.parsing import Args
from fleetd.protocol import VERSION
from fleetd.protocol.agents import Agent, Kind
from fleetd.protocol.errors import Code, FleetError, invalid
from fleetd.protocol.params import McpServer
from fleetd.protocol.results import Named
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
    """Turn a refusal into an ACP error. The cause goes in its message, because editors often do not show its data."""
    try:
        yield
    except (FleetError, CommandError, OSError) as error:
        code = _CODES.get(error.code, Code.INTERNAL) if isinstance(error, FleetError) else Code.INTERNAL
        raise RequestError(code, sanitise.prose(str(error))) from None


def _available_commands(saved: dict[str, Named]) -> schema.AvailableCommandsUpdate:
    listed, entries = [], [(name, command.summary, command.arguments) for name, command in slash.COMMANDS.items()]
    entries += [(name, command.description, command.arguments or "[ARGUMENTS]") for name, command in saved.items()]
    for name, summary, arguments in entries:
        input = schema.AvailableCommandInput(schema.UnstructuredCommandInput(hint=arguments)) if arguments else None
        listed.append(schema.AvailableCommand(name=name.removeprefix("/"), description=summary, input=input))
    return schema.AvailableCommandsUpdate(available_commands=listed)


class Bridge:
    """The ACP agent.

    It leaves out `session/close`, because ACP would make it cancel the work when a panel is closed.
    """

    def __init__(self, args: Args) -> None:
        self._args = args
        self._fleet = AsyncClient(on_link=self._on_link)
        self._sessions: dict[str, EditorSession] = {}
        self._leases = AsyncExitStack()
        self._background: set[asyncio.Task[None]] = set()
        self._has_forms = False

    def on_connect(self, editor: acp.Client) -> None:
        self._editor = editor

    async def initialize(
        self, client_capabilities: schema.ClientCapabilities | None = None, **_: Any
    ) -> schema.InitializeResponse:
        elicitation = client_capabilities.elicitation if client_capabilities else None
        self._has_forms = elicitation is not None and elicitation.form is not None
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
                mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
                prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities(), resume=schema.SessionResumeCapabilities()
                ),
            ),
        )

    async def authenticate(self, **_: Any) -> None:
        with _refusals():
            status = await self._fleet.status()
            if status.key_source is None and not status.key_note:
                raise RequestError(_AUTH_REQUIRED, _NO_KEY)

    async def new_session(self, cwd: str, mcp_servers: list[Any], **_: Any) -> schema.NewSessionResponse:
        servers, left_out = _servers_of(mcp_servers)
        with _refusals():
            if not os.path.isabs(cwd):
                raise invalid("cwd must be an absolute path")
            args = Args(**vars(self._args) | {"cwd": self._args.cwd or cwd})
            params = await asyncio.to_thread(
                lambda: tree_flags.tree_params(args, tree_flags.owners_link("acp"), is_attended=True)
            )
            await self.authenticate()
            chat = await self._fleet.call("spawn", Agent, params | {"kind": "chat", "mcp_servers": servers})
            await self._leases.enter_async_context(leased(chat.id))
            session = await self._open(chat.id, chat, replay=False)
            settings, loaded = await session.settings.current(chat.id), (await self._fleet.limits(chat.id)).loaded
        self._greet(session, "\n\n".join(left_out), loaded)
        return schema.NewSessionResponse(session_id=chat.id, **settings)

    async def load_session(self, session_id: str, **_: Any) -> schema.LoadSessionResponse:
        return schema.LoadSessionResponse(**await self._reopen(session_id, replay=True))

    async def resume_session(self, session_id: str, **_: Any) -> schema.ResumeSessionResponse:
        return schema.ResumeSessionResponse(**await self._reopen(session_id, replay=False))

    async def _reopen(self, session_id: str, *, replay: bool) -> dict[str, Any]:
        """Return the session's settings."""
        with _refusals():
            first = await self._fleet.get(session_id)
            if first.id != session_id or first.kind is not Kind.CHAT:
                raise RequestError(_NOT_FOUND, f"{session_id!r} is not the id of a chat: `session/list` has them")
            chat = await saved_sessions.current_branch(self._fleet, first)
            session = await self._open(session_id, chat, replay=replay)
            settings = await session.settings.current(chat.id)
        working = not session.chat.between_turns and session.chat.pause is None
        self._greet(session, "*This turn is still running. `/resume` lets you stay with it, or stop it.*" * working)
        return settings

    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        with _refusals():
            return await saved_sessions.list_page(self._fleet, cwd, cursor)

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> schema.SetSessionModeResponse:
        await self.set_config_option("mode", session_id, mode_id)
        return schema.SetSessionModeResponse()

    async def set_config_option(
        self, config_id: str, session_id: str, value: str | bool, **_: Any
    ) -> schema.SetSessionConfigOptionResponse:
        session = self._session(session_id)
        with _refusals():
            settings = await session.settings.choose(session.chat.id, config_id, value)
        return schema.SetSessionConfigOptionResponse(config_options=settings["config_options"])

    async def prompt(self, session_id: str, prompt: list[Block], **_: Any) -> schema.PromptResponse:
        session = self._session(session_id)
        with _refusals():
            given = prompt_of(prompt, session.chat.cwd)
            if session.chat.id == session_id and not session.chat.turns and not given.text.startswith("/"):
                title, now = saved_sessions.title_of(given.text), saved_sessions.timestamp(time.time())
                self._start(session.thread.send(schema.SessionInfoUpdate(title=title, updated_at=now)))
            return schema.PromptResponse(stop_reason=await session.prompt(given))

    def _session(self, id: str) -> EditorSession:
        if (session := self._sessions.get(id)) is None:
            raise RequestError(_NOT_FOUND, f"the session {id!r} is not open: load it first")
        return session

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.get(session_id):
            await session.cancel()

    async def _open(self, id: str, chat: Agent, *, replay: bool) -> EditorSession:
        if earlier := self._sessions.pop(id, None):
            await earlier.close()
        thread, may_ask = Thread(self._editor, id, has_forms=self._has_forms), self._args.approvals != "deny"
        settings = SessionSettings(thread, self._fleet, may_plan=may_ask)
        follower = ChatFollower(thread, self._fleet, settings, chat, show_history=replay)
        if replay:
            await follower.start(may_ask=False)
        self._sessions[id] = EditorSession(thread, self._fleet, follower, may_top_up=may_ask)
        return self._sessions[id]

    def _greet(self, session: EditorSession, note: str, loaded: str = "") -> None:
        """This waits for the answer to the request, because an editor drops updates for a session it does not know."""
        request = asyncio.current_task()
        assert request is not None

        async def greet() -> None:
            await asyncio.wait([request])
            if loaded:
                await session.thread.send(calls.loaded(loaded))
            saved = await slash.saved_commands(self._fleet, session.chat.id)
            await session.thread.send(_available_commands(saved))
            if note:
                await session.thread.note(note)
            await session.note_pause()
            await session.follower.start()

        session.greeting = self._start(greet())

    def _on_link(self, up: bool) -> None:
        for session in self._sessions.values():
            if not session.chat.between_turns:
                self._start(session.thread.note(_LINK[up]))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._background.discard(task)
        if not task.cancelled() and not isinstance(task.exception(), ConnectionError):  # The editor has left.
            task.result()

    async def close(self) -> None:
        """The work goes on. Only chats that nobody wrote to are ended, since editors open one with every panel."""
        await asyncio.gather(*self._background, return_exceptions=True)
        for session in self._sessions.values():
            await session.close()
        await self._fleet.close()
        await self._leases.aclose()


async def serve(
    args: Args, reader: asyncio.StreamReader | None = None, writer: asyncio.StreamWriter | None = None
) -> None:
    """Serve an editor until it hangs up. By default it is on stdin and stdout."""
    bridge = Bridge(args)
    try:
        with suppress(ConnectionResetError):  # The editor hung up before it had read every update.
            await acp.run_agent(cast(acp.Agent, bridge), writer, reader)
    finally:
        await bridge.close()


def _servers_of(given: list[Any]) -> tuple[dict[str, McpServer], list[str]]:
    """The editor's MCP servers, and a note on each that cannot be used."""
    servers, notes = {}, []
    for each in given:
        try:
            if isinstance(each, schema.McpServerStdio):
                env = {variable.name: variable.value for variable in each.env}
                servers[each.name] = McpServer(command=each.command, args=each.args, env=env)
            elif isinstance(each, schema.McpServerHttp | schema.McpServerSse):
                headers, sse = {h.name: h.value for h in each.headers}, isinstance(each, schema.McpServerSse)
                servers[each.name] = McpServer(url=each.url, headers=headers, sse=sse)
            else:
                raise ValueError("fleetd knows stdio, HTTP and SSE servers")
        except ValueError as error:
            notes.append(f"The MCP server {markdown.code(each.name)} is left out: {markdown.code(str(error))}")
    return servers, notes
