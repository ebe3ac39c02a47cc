"""Messaging, stopping and resuming agents, and the `reply` with which a worker ends."""

from typing import Annotated, Any

from msgspec import Meta

from fleetd.fleet import finishing, lifecycle, mail, wallet
from fleetd.fleet.findings import as_text
from fleetd.fleet.gates import Gate
from fleetd.ops import attaching, json_schemas
from fleetd.ops.operation import OnStall, Operation, Request, Via
from fleetd.protocol.agents import Agent, Kind
from fleetd.protocol.errors import invalid, wrong_state
from fleetd.protocol.params import Message, Params, Resume, Target
from fleetd.protocol.results import Attached, Cancelled, Inbox


async def message(request: Request, params: Message) -> Agent:
    tree, agent = request.find(params.id)
    text, attached = request.runtime.credentials.scrub(params.text), tuple[Attached, ...]()
    if params.attachments:
        if agent.kind is Kind.GUEST:
            raise invalid(f"attachments: {agent.id} is a guest, and has no model to show them to")
        attached = await attaching.capture(request, attaching.Recipient.of(request, tree, agent), params.attachments)
        tree, agent = request.find(agent.id)
    if request.caller.id is None:
        lifecycle.tell(tree, agent, text, attached)
    elif not agent.live and agent.kind is Kind.WORKER and agent.parent == request.caller.id:
        lifecycle.send_back_to_work(tree, request.me()[1], agent, text, attached)
    else:
        mail.send(tree, request.me()[1], agent, text, attached)
    return request.committed(tree, agent)


async def agent_cancel(request: Request, params: Target) -> Cancelled:
    tree, agent = request.find(params.id)
    cancelled = lifecycle.cancel(tree, agent, request.me()[1] if request.caller.id else None)
    request.committer.commit(tree)
    if request.call is None:  # a tool's result is stored first, and then the loop waits
        await request.stopped(agent)
    return Cancelled(cancelled)


async def interrupt(request: Request, params: Target) -> Agent:
    tree, agent = request.find(params.id)
    lifecycle.interrupt(tree, agent)
    request.committer.commit(tree)
    await request.stopped(agent)
    return request.describe(agent.id)


async def compact(request: Request, params: Target) -> Agent:
    tree, agent = request.find(params.id)
    lifecycle.ask_to_compact(tree, agent)
    return request.committed(tree, agent)


async def resume(request: Request, params: Resume) -> Agent:
    request.runtime.settings.reload()
    tree, agent = request.find(params.id)
    if not (params.add_tokens or params.add_usd or params.add_spawns or tree.record.pause):
        raise wrong_state(f"the tree of {agent.id} is not paused, and nothing was added to it")
    wallet.resume(tree, params.add_tokens, params.add_usd, params.add_spawns)
    return request.committed(tree, agent)


async def inbox(request: Request, params: Params) -> Inbox:
    tree, agent = request.me()
    taken = mail.take(tree, agent, request.committer.rows.oldest_mail(agent))
    request.committer.commit(tree)
    return Inbox(taken)


class ReplyParams(Params, kw_only=True):
    result: Annotated[Any, Meta(description="Text, or the JSON value that your schema asks for.")]
    unfinished: Annotated[bool, Meta(description="You could not finish; `result` says how far you got.")] = False


async def reply(request: Request, params: ReplyParams) -> str:
    tree, agent = request.me()
    if agent.schema is not None and not (params.unfinished or agent.planning):
        result = await json_schemas.check_result(request.runtime.pool, agent.schema, params.result)
    elif params.result is None or not (result := as_text(params.result)).strip():
        raise invalid("result: it is empty, so say what you found or did")
    if not finishing.has_unread(tree, agent):
        await request.runtime.processes.end(agent)
    finishing.reply(tree, agent, result, unfinished=params.unfinished)
    return "Delivered."


_MESSAGE = (
    "Send text to an agent, which reads it before its next step. It wakes one that is waiting. "
    "It sends a worker of yours that has ended back to work, for one spawn."
)
_CANCEL = (
    "Stop an agent and the workers below it. Its findings so far go to its parent. "
    "An agent may cancel any worker of its tree but itself and its ancestors."
)
_INTERRUPT = "Stop a chat's turn, its workers and its wakeups, and leave it idle."
_COMPACT = "Replace an agent's conversation by a summary before its next step. It answers at once."
_RESUME = "Raise the limits of an agent's tree, and go on from the step where it paused."
_INBOX = "Take the guest's oldest mail: messages, and the outcomes of its workers. Ask until it is empty."
_REPLY = (
    "Return your result and end now, cancelling any workers of yours that are still live. Plain text without a tool "
    "call does the same once nothing is pending, so you need this only if you have a schema, want to stop early, or "
    "could not finish."
)
OPERATIONS = [
    Operation("message", Gate.ALWAYS, Via.BOTH, Message, message, _MESSAGE, Agent, lambda to: f"Sent to {to.id}."),
    Operation("agent_cancel", Gate.ALWAYS, Via.BOTH, Target, agent_cancel, _CANCEL, Cancelled, on_stall=OnStall.ACT),
    Operation("interrupt", Gate.OWNER, Via.METHOD, Target, interrupt, _INTERRUPT, Agent, on_stall=OnStall.ACT),
    Operation("compact", Gate.OWNER, Via.METHOD, Target, compact, _COMPACT, Agent),
    Operation("resume", Gate.OWNER, Via.METHOD, Resume, resume, _RESUME, Agent),
    Operation("inbox", Gate.GUEST, Via.METHOD, Params, inbox, _INBOX, Inbox),
    Operation("reply", Gate.RETURNS, Via.TOOL, ReplyParams, reply, _REPLY),
]
