"""An editor on the ACP package's own client, with `fleetctl acp` as its agent."""

import asyncio
import os
import signal
import socket
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch

import acp
from acp import schema

from fleetctl.bridges.acp.bridge import serve
from fleetctl.commands import load
from fleetctl.term.parsing import Parser
from tests.support.daemon import BIN
from tests.support.programs import need
from tests.support.terminal import finished
from tests.support.waiting import deadline, eventually

ACPX = Path(__file__).parents[1] / "interop/node_modules/.bin/acpx"


class Editor:
    """`updates` are as they were on the wire. A question waits in `asked` until `answer` is an option's kind or name.

    `offered` has the names of the options of each question, and `forms` the forms, which get the answer `filled`.
    """

    def __init__(self, fleet):
        self.cwd = str(fleet.work)
        self.updates, self.asked, self.withdrawn = [], [], []
        self.offered, self.forms, self.filled, self.opened = [], [], None, None
        self.answer = self.session = self.agent = self.process = self.hello = None

    async def session_update(self, session_id, update, **_):
        self.updates.append(update.model_dump(mode="json", by_alias=True, exclude_none=True))

    async def request_permission(self, session_id, tool_call, options, **_):
        self.asked.append(tool_call)
        self.offered.append([option.name for option in options])
        try:
            kind = await eventually(lambda: self.answer)
        except asyncio.CancelledError:
            self.withdrawn.append(tool_call)
            raise
        if kind == "error":
            raise acp.RequestError.method_not_found("session/request_permission")
        if kind == "cancelled":
            return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))
        chosen = next((option.option_id for option in options if kind in (option.kind, option.name)), kind)
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(outcome="selected", option_id=chosen))

    async def create_elicitation(self, message, mode, **_):
        self.forms.append((message, mode.requested_schema.properties))
        return self.filled

    async def new(self, mcp_servers=()):
        async with deadline("a new session"):
            self.opened = await self.agent.new_session(cwd=self.cwd, mcp_servers=list(mcp_servers))
        self.session = self.opened.session_id
        return self.session

    async def load(self, session):
        self.session = session
        async with deadline(f"the session {session} to load"):
            self.opened = await self.agent.load_session(cwd=self.cwd, session_id=session, mcp_servers=[])
        await eventually(lambda: self.of("usage_update"))

    async def prompt(self, *blocks):
        """The stop reason."""
        prompt = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
        async with deadline(lambda: f"the answer to the prompt {blocks}. The last updates were {self.updates[-3:]}"):
            return (await self.agent.prompt(session_id=self.session or await self.new(), prompt=prompt)).stop_reason

    def start(self, *blocks):
        return asyncio.create_task(self.prompt(*blocks))

    def of(self, kind):
        return [update for update in self.updates if update["sessionUpdate"] == kind]

    def messages(self, kind="agent_message_chunk"):
        texts = {}
        for chunk in self.of(kind):
            texts[chunk["messageId"]] = texts.get(chunk["messageId"], "") + chunk["content"]["text"]
        return [text.strip() for text in texts.values()]

    def rows(self, prefix=""):
        """Each tool call whose title starts so, as its updates have left it."""
        rows = {}
        for update in self.updates:
            if update["sessionUpdate"] == "tool_call":
                assert update["toolCallId"] not in rows
                rows[update["toolCallId"]] = dict(update)
            elif update["sessionUpdate"] == "tool_call_update":
                rows[update["toolCallId"]].update(update)
        return [row for row in rows.values() if row["title"].startswith(prefix)]


async def acpx(fleet, *arguments, flags=""):
    """What acpx, a real ACP client, prints when it has run with the bridge as its agent."""
    need("node", "nodejs")
    program = need(str(ACPX), "it with `npm install --prefix tests/interop`")
    process = await asyncio.create_subprocess_exec(
        *[program, "--agent", f"'{BIN / 'fleetctl'}' acp {flags}", *arguments],
        env=fleet.env,
        cwd=fleet.work,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    output = await finished(process)
    assert process.returncode == 0, output
    return output[1]


@asynccontextmanager
async def editing(fleet, *flags, capabilities=None):
    """With the bridge in this event loop, which saves each test the time that importing the ACP package takes."""
    editor, parser, errors = Editor(fleet), Parser("fleetctl acp"), []
    load("acp", parser)
    ours, theirs = [await asyncio.open_unix_connection(sock=end, limit=2**26) for end in socket.socketpair()]
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: errors.append(context))
    with patch.dict(os.environ, fleet.env, clear=True):
        serving = asyncio.create_task(serve(parser.read(list(flags)), *theirs))
        editor.agent = acp.connect_to_agent(editor, ours[1], ours[0], use_unstable_protocol=True)
        try:
            editor.hello = await editor.agent.initialize(protocol_version=1, client_capabilities=capabilities)
            yield editor
        finally:
            await editor.agent.close()
            # As with stdin, only the bridge's input ends. uvloop raises RuntimeError for a write just after a reset.
            ours[1].write_eof()
            async with deadline("the bridge to close"):
                await serving
            ours[1].close()
            theirs[1].close()
    assert errors == []


@asynccontextmanager
async def editing_through_a_process(fleet, *flags, capabilities=None):
    editor = Editor(fleet)
    started = acp.spawn_agent_process(
        editor,
        str(BIN / "fleetctl"),
        "acp",
        *flags,
        env=fleet.env,
        cwd=fleet.root,
        transport_kwargs={"stderr": asyncio.subprocess.PIPE, "shutdown_timeout": 60},
    )
    async with started as (editor.agent, editor.process):
        editor.hello = await editor.agent.initialize(protocol_version=1, client_capabilities=capabilities)
        yield editor
    async with deadline("the bridge to close its stderr"):
        assert (await editor.process.stderr.read()).decode() == ""
    assert editor.process.returncode in (0, -signal.SIGKILL)
