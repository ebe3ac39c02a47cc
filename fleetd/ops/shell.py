"""`bash`, and the approval that a command needs to reach past the sandbox."""

import asyncio
import re
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from fleetd.agent import prompts
from fleetd.fleet import hosts, processes
from fleetd.fleet.gates import Gate
from fleetd.ops import asking, jobs
from fleetd.ops.effects import begin_effects
from fleetd.ops.operation import Operation, Request, Via
from fleetd.ops.own_changes import own_changes
from fleetd.protocol.agents import Need
from fleetd.protocol.params import Params
from fleetd.workspace.results import ToolResult
from fleetd.workspace.sandbox import hard_links
from fleetd.workspace.sandbox.bubblewrap import sandbox_problem
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.secrets.masking import Secrets
from fleetd.workspace.secrets.values import in_printed_env_file

_MOST_SECONDS = 3_600
_HOSTS = (
    "More hosts, once for the tree: `packages` (the owner's registries), api.example.com, *.example.org, "
    "or localhost:5432 (their own server). {network_approval}"
)


class Bash(Params, kw_only=True):
    command: Annotated[str, Meta(pattern=r"\S")]
    description: Annotated[str, Meta(description="What it does, in a few words, for the owner.")] | None = None
    timeout: Annotated[float, Meta(gt=0, description="Seconds, or milliseconds if over 3600. Default: 300.")] = 300.0
    run_in_background: Annotated[bool, Meta(description="Start a job, with no timeout. It reports by mail.")] = False
    hosts: Annotated[tuple[str, ...], Meta(max_length=20, description=_HOSTS)] = ()
    network: Annotated[bool, Meta(description="All of it, if `hosts` fails. {network_approval}")] = False
    unsandboxed: Annotated[bool, Meta(description="A last resort: no sandbox. {approval}")] = False
    reason: Annotated[str, Meta(max_length=2_000, description="Why it needs that, for the owner.")] | None = None


async def bash(request: Request, params: Bash) -> ToolResult:
    runtime, session = request.runtime, request.session
    agent, reason, note = session.agent, params.reason or params.description or "No reason was given.", None
    session.secrets.now.refuse_placeholders(params.command)
    if params.run_in_background:
        processes.check_room(agent)
    wanted = hosts.checked(params.hosts, "hosts")
    if not params.unsandboxed and (problem := await sandbox_problem()):
        params.unsandboxed, reason = True, f"There is no working sandbox, so every command asks. {problem}"
    if hosts.missing(session.tree, wanted) and asking.has_rule(request, params.command, Need.NETWORK):
        params.network = True  # The owner has already allowed this command more than it asks for.
    if params.unsandboxed or params.network:
        need, advice = Need.UNSANDBOXED if params.unsandboxed else Need.NETWORK, await sandbox_problem()
        note = await asking.for_command(request, params.command, need, reason, advice or asking.DO_WITHOUT)
    elif wanted:
        note = await asking.for_hosts(request, params.command, wanted, reason)
    if params.unsandboxed or params.network or wanted:
        await session.secrets.refresh()  # The owner may have taken hours to answer.

    async def secrets_in(output: str) -> Secrets:
        # The command may have shown a .env file that no scan finds: one that it has removed again, or one in a commit.
        printed = in_printed_env_file(output) if re.search(r"\.env(?:rc)?\b", params.command) else []
        return await session.secrets.refresh(scan=True, printed=printed)

    sandboxed = not params.unsandboxed
    tree = session.tree
    command = runtime.commands.of_agent(tree, agent, params.command, _seconds(params.timeout))
    command.network, command.sandboxed, command.secrets = params.network, sandboxed, secrets_in
    finished = await (jobs.start if params.run_in_background else _run)(request, command)
    said = f"[The owner allowed this, and said: {session.secrets.now.mask_known(note)}]\n" if note else ""
    was_refused = sandboxed and not command.writable and "Read-only file system" in finished.text
    advice = f"\n[Your workspace is read-only. {prompts.about_read_access(agent)}]" if was_refused else ""
    return ToolResult(said + finished.text + advice, is_error=finished.is_error, masked=True, changed=finished.changed)


async def _run(request: Request, command: Command) -> ToolResult:
    session, held, writes = request.session, request.runtime.processes, command.writable or not command.sandboxed
    assert request.sockets is not None
    shell = held.shell(session.tree, session.agent, request.sockets)
    if writes and command.sandboxed and session.agent.root not in session.tree.record.snapshots:
        shell.get_ready(command)
        request.committer.background.start(asyncio.to_thread(hard_links.look_ahead, command))
    await begin_effects(request, writes=writes, command=command.text, sandboxed=command.sandboxed)
    try:
        async with own_changes(request) as changed:
            finished = await shell.run(command, session.time_on_hold)
        return replace(finished, changed=changed)
    finally:
        held.note_activity(session.tree, session.agent)


def _seconds(timeout: float) -> float:
    """Claude is used to milliseconds, and seldom means more than an hour."""
    return min(timeout / 1000 if timeout > _MOST_SECONDS else timeout, 86_400)


_BASH = (
    "Run a bash command in the workspace, in a sandbox with the owner's toolchains. It can write only to "
    "{writable}. It reaches only allowed hosts. Each command is a "
    "new shell with no stdin, but processes last between commands and share a loopback. Long output keeps "
    "its head and tail. "
    "Prefer `read`, `glob`, `grep` and `edit` for files."
)
OPERATIONS = [Operation("bash", Gate.ALWAYS, Via.TOOL, Bash, bash, _BASH)]
