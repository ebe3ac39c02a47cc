"""The commands that a prompt can start with."""

from collections.abc import Awaitable, Callable

import msgspec
from acp import schema

from fleetctl.branching import turn_and_message
from fleetctl.bridges.acp import bookmarks, calls, markdown
from fleetctl.bridges.acp.session import Session
from fleetctl.term import sanitise, wording
from fleetctl.term.changes import after_undo, gaps, has_changes, losses, notes, undo_params, why_empty
from fleetd.protocol.agents import Agent, Kind
from fleetd.protocol.errors import invalid
from fleetd.protocol.figures import plural
from fleetd_client.wire import Json

_PATCH_CHARS = 200_000


class Command(msgspec.Struct, frozen=True):
    run: Callable[[Session, str], Awaitable[schema.StopReason | None]]
    description: str
    hint: str | None = None


def _named(chat: Agent) -> str:
    return markdown.code(wording.who(msgspec.to_builtins(chat)))


async def _move(session: Session, chat: Agent) -> None:
    left = session.chat
    bookmarks.keep(session.thread.id, chat)
    await session.move_to(chat)
    await session.thread.note(f"This thread is now on {_named(chat)}. `/switch {left.id}` goes back.")


async def _branch(session: Session, words: str) -> schema.StopReason | None:
    turn, words = turn_and_message(words)
    await _move(session, await session.fleet.branch(session.chat.id, turn=turn))
    return await session.say(words) if words else None


async def _switch(session: Session, words: str) -> None:
    chats = [
        agent for agent in await session.fleet.all_agents(session.chat.tree, ended=True) if agent.kind is Kind.CHAT
    ]
    chosen = [chat for chat in chats if words in (chat.id, chat.name)]
    if len(chosen) == 1:
        await _move(session, chosen[0])
        return
    rows = [f"- {_named(c)}, {plural(c.turns, 'turn')}{' (this one)' * (c.id == session.chat.id)}" for c in chats]
    await session.thread.note("\n".join(["Choose one of these by its id, with `/switch ID`:", *rows]))


async def _diff(session: Session, words: str) -> None:
    changes = await session.fleet.diff(session.chat.id)
    found = msgspec.to_builtins(changes)
    if not changes.files:
        shown = "" if has_changes(found) else why_empty(found, "/undo")
    elif changes.patch and len(changes.patch) <= _PATCH_CHARS:
        shown = markdown.block(changes.patch, "diff")
    else:
        shown = f"{calls.file_list(changes)}\n`fleetctl diff {session.chat.id}` shows the patch."
    await _tell(session, found, shown, [*notes(found), *gaps(found)])


async def _undo(session: Session, words: str) -> None:
    changes = await session.fleet.undo(session.chat.id, **undo_params(words))
    found, verb = msgspec.to_builtins(changes), "Put back" if changes.undone else "Redid"
    shown = f"{verb} {plural(len(changes.files), 'file')}.\n{calls.file_list(changes)}" if changes.files else ""
    await _tell(session, found, shown, [*notes(found, is_undo=True), *after_undo(found)])


async def _tell(session: Session, changes: Json, shown: str, remarks: list[str]) -> None:
    parts = [*map(markdown.code, losses(changes)), shown, *map(markdown.code, remarks)]
    await session.thread.note("\n\n".join(filter(None, parts)))


async def _cost(session: Session, words: str) -> None:
    trunk = await session.fleet.wait(session.chat.tree, timeout=0)
    spent, limits = wording.spend(msgspec.to_builtins(trunk.subtree_spent)), await session.fleet.limits(trunk.id)
    await session.thread.note(markdown.block(f"spent {spent}\n{sanitise.one_line(limits.summary)}"))


async def _compact(session: Session, words: str) -> schema.StopReason:
    return await session.turn(lambda: session.fleet.compact(session.chat.id))


async def _resume(session: Session, words: str) -> schema.StopReason:
    async def join() -> Agent:
        chat = await session.fleet.wait(session.chat.id, timeout=0)
        # The person may have raised the daily limit.
        if chat.pause is not None and not chat.pause.takes_top_up:
            return await session.fleet.resume(chat.id)
        return chat

    return await session.turn(join)


COMMANDS = {
    "branch": Command(_branch, "Go on in a copy of this conversation", "[--turn N] [message]"),
    "switch": Command(_switch, "Move to another branch, or list them", "[id]"),
    "diff": Command(_diff, "Show what the last turn changed"),
    "undo": Command(_undo, "Put back the files that the last turn changed"),
    "cost": Command(_cost, "Show what was spent, and the limits"),
    "compact": Command(_compact, "Replace the conversation by a summary of it"),
    "resume": Command(_resume, "Go on after a pause, or stay with work that is running"),
}


def advertised() -> schema.AvailableCommandsUpdate:
    listed = []
    for name, command in COMMANDS.items():
        input = (
            schema.AvailableCommandInput(schema.UnstructuredCommandInput(hint=command.hint)) if command.hint else None
        )
        listed.append(schema.AvailableCommand(name=name, description=command.description, input=input))
    return schema.AvailableCommandsUpdate(available_commands=listed)


async def answer(session: Session, text: str) -> schema.StopReason:
    """Anything but a command goes to the chat, since a message may well start with a path."""
    if not text.strip():
        raise invalid("the prompt is empty")
    first, *rest = text.split(maxsplit=1)
    if not first.startswith("/") or (command := COMMANDS.get(first[1:])) is None:
        return await session.say(text)
    if rest and command.hint is None:
        raise invalid(f"{first} takes nothing after it. Send it alone")
    return await command.run(session, "".join(rest).strip()) or "end_turn"
