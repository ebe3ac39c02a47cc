"""The commands of a chat."""

import os
import re
from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Struct

from fleetctl.branching import turn_and_message
from fleetctl.chat import rows
from fleetctl.chat.view import View
from fleetctl.exits import Failure
from fleetctl.term import changes, layout, wording
from fleetctl.term.parsing import suggestion
from fleetctl.term.screen import PLAIN, STDERR, YELLOW
from fleetctl.term.tree_table import frame, wallet_bar
from fleetd.protocol.agents import Agent, Kind, State
from fleetd.protocol.figures import plural
from fleetd_client.async_client import AsyncClient
from fleetd_client.state import Board

_WORD = re.compile(r"(/[A-Za-z]*)(?:\s+(.*))?", re.DOTALL)
_AGENT_ROWS = 40
_KEYS = (
    ("Enter", "Send; while the agent works, this steers it"),
    ("Alt-Enter", "New line; so does a \\ at the end"),
    ("Up, Ctrl-R", "Earlier messages"),
    ("Ctrl-C", "Interrupt the turn"),
    ("Ctrl-D", "Leave, and let it go on"),
)


class Move(Struct):
    """Go to an agent, show its last `turns`, and send it `message`. With no agent, leave."""

    agent: Agent | None
    turns: int = 1
    message: str = ""


class Context(Struct):
    fleet: AsyncClient
    view: View
    note: Callable[[str], None]

    @property
    def board(self) -> Board:
        return self.view.board

    async def find(self, wanted: str) -> Agent:
        """A name means this tree's agent, whatever other trees call theirs."""
        named = [agent for agent in self.board.agents.values() if agent.name == wanted]
        return named[0] if len(named) == 1 else await self.fleet.wait(wanted, timeout=0)

    def show(self, lines: list[str]) -> None:
        self.note("\n".join(["", *lines]))


class Command(Struct):
    run: Callable[[Context, str], Awaitable[Move | None]]
    summary: str
    arguments: str = ""


def parse(line: str) -> tuple[Command, str] | None:
    """None for a message. `/etc/hosts is wrong` is one, and so is `/tmp is full`."""
    if (found := _WORD.fullmatch(line.rstrip())) is None:
        return None
    word, rest = found[1], found[2] or ""
    name = _ALIASES.get(word.lower(), word.lower())
    if name not in COMMANDS:
        if word != "/" and os.path.lexists(word):
            return None
        hint = suggestion(name, COMMANDS) if word != "/" else ""
        raise Failure(f"There is no command {word}.{hint} To send the line as it is, put a space before it.")
    if rest and not COMMANDS[name].arguments:
        raise Failure(f"{name} takes nothing after it.")
    return COMMANDS[name], rest


async def _branch(context: Context, words: str) -> Move:
    turn, words = turn_and_message(words)
    chats = sum(agent.kind is Kind.CHAT and agent.parent is not None for agent in context.board.agents.values())
    parent = context.board.root
    branch = await context.fleet.branch(parent.id, name=f"branch-{chats + 1}", turn=turn)
    origin = f"turn {turn} of {parent.name}" if turn else parent.name
    context.show(rows.remark(f"Branched from {origin}, on the same wallet and files. `/switch {parent.id}` goes back."))
    return Move(branch, turns=int(turn is not None), message=words)


async def _switch(context: Context, wanted: str) -> Move:
    board = context.board
    if not wanted:
        others = [agent for agent in board.agents.values() if agent.kind is Kind.CHAT and agent.id != board.root_id]
        if len(others) != 1:
            raise Failure("Switch to which agent? /agents lists this tree's, and Tab completes them.")
        return Move(others[0])
    return Move(await context.find(wanted))


async def _agents(context: Context, _: str) -> None:
    context.show(frame(context.board.agents, context.board.wallets, STDERR, rows.width(), _AGENT_ROWS, ids=True))


async def _diff(context: Context, _: str) -> None:
    found = msgspec.to_builtins(await context.fleet.diff(context.board.root_id))
    shown = changes.diff_rows(found, STDERR) if changes.has_changes(found) else [changes.why_empty(found, "/undo")]
    context.show([*changes.warnings(found, STDERR), *shown])
    for note in (*changes.notes(found), *map(STDERR.dim, changes.gaps(found))):
        context.note(note)


async def _undo(context: Context, words: str) -> None:
    found = msgspec.to_builtins(await context.fleet.undo(context.board.root_id, **changes.undo_params(words)))
    context.view.forget_changes()
    context.show([*changes.warnings(found, STDERR), *changes.undo_rows(found, STDERR)])
    for note in (*changes.notes(found, is_undo=True), *map(STDERR.dim, changes.after_undo(found))):
        context.note(note)


async def _cost(context: Context, _: str) -> None:
    agent = await context.fleet.wait(context.board.root_id, timeout=0)
    wallet = context.board.wallets[agent.tree]
    spends = (("this agent", agent.spent), ("with all below it", agent.subtree_spent), ("the tree", wallet.spent))
    lines = [wallet_bar(wallet, STDERR, rows.width())]
    for label, spent in spends:
        lines += rows.remark(f"{label}: {wording.spend(msgspec.to_builtins(spent))}", PLAIN)
    context.show(lines + (rows.remark(f"paused: {wallet.pause.message}.", YELLOW) if wallet.pause else []))


async def _compact(context: Context, _: str) -> None:
    agent = context.board.root
    if not agent.turns:
        raise Failure("There is nothing to summarise yet.")
    await context.fleet.compact(agent.id)
    if agent.state is not State.IDLE:
        context.show(rows.remark("It will summarise the conversation before its next step."))


async def _cancel(context: Context, wanted: str) -> None:
    target = await context.find(wanted) if wanted else context.board.root
    stopped = (await context.fleet.cancel(target.id)).cancelled
    context.show(rows.remark(f"Cancelled {plural(len(stopped), 'agent')}."))


async def _help(context: Context, _: str) -> None:
    entries = [(f"{name} {command.arguments}".strip(), command.summary) for name, command in COMMANDS.items()]
    lines = layout.pairs([*entries, *_KEYS], STDERR).split("\n")
    if max(len(label) for label, _ in entries) + 2 + max(len(text) for _, text in (*entries, *_KEYS)) > rows.width():
        lines = [row for label, text in (*entries, *_KEYS) for row in rows.remark(f"{label}: {text}", PLAIN)]
    context.show(lines)


async def _quit(context: Context, _: str) -> Move:
    return Move(None)


COMMANDS = {
    "/branch": Command(_branch, "Fork this conversation, and go to the fork", "[--turn N] [MESSAGE]"),
    "/switch": Command(_switch, "Go to another agent", "[ID]"),
    "/agents": Command(_agents, "List the agents of this tree"),
    "/diff": Command(_diff, "Show the last turn that changed files"),
    "/undo": Command(_undo, "Put those files back; again to redo", "[PATH...]"),
    "/cost": Command(_cost, "Show what was spent, and what is left"),
    "/compact": Command(_compact, "Replace the conversation by a summary"),
    "/cancel": Command(_cancel, "End this agent or another, and all below it", "[ID]"),
    "/help": Command(_help, "Show the commands and the keys"),
    "/quit": Command(_quit, "Leave, and let it go on"),
}
_ALIASES = {"/exit": "/quit"}
