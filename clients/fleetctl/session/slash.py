"""The slash commands, which are the same in a chat and in an editor."""

import os
import re
import shlex
from collections.abc import Awaitable, Callable, Collection, Sequence

from msgspec import Struct

from fleetctl.session.tree_flags import EFFORTS
from fleetctl.term import changes, layout, sanitise, wording
from fleetctl.term.models import model_rows
from fleetctl.term.parsing import suggestion
from fleetctl.term.screen import DIM, PLAIN, YELLOW, Screen
from fleetctl.term.tree_table import tree_table, wallet_bar
from fleetd.protocol.agents import Access, Agent, Kind
from fleetd.protocol.errors import invalid
from fleetd.protocol.figures import plural
from fleetd.protocol.results import Named
from fleetd_client.async_client import AsyncClient
from fleetd_client.state import TreeState

_COMMAND = re.compile(r"(/[A-Za-z]*)(?:\s+(.*))?", re.DOTALL)
_FROM_TURN = re.compile(r"(?:--turn(?:[ =]+|$)(\S*)|(\d+)$)\s*(.*)", re.DOTALL)
_BRANCH_OPTIONS = re.compile(r"(?:\d+\s+(?=--))?(?:(?:--files|--keep-later|--turn[ =]+\S+)(?:\s+|$))+")
_FILE_FLAG = re.compile(r"--files|--keep-later")
_AGENT_ROWS = 40


class SlashContext(Struct):
    """What a command is given. `keys` are listed by /help, and /diff shows no patch longer than `patch_chars`."""

    fleet: AsyncClient
    state: TreeState
    screen: Screen
    width: int
    keys: Sequence[tuple[str, str]] = ()
    patch_chars: int | None = None
    send: Callable[[str], Awaitable[Agent]] | None = None  # for a view that adds attachments to a message

    def say(self, text: str, colour: str = DIM) -> list[str]:
        return [self.screen.paint(colour, row) for row in layout.wrap(sanitise.one_line(text), self.width)]

    @property
    def chats(self) -> list[Agent]:
        return [agent for agent in self.state.agents.values() if agent.kind is Kind.CHAT]

    async def find(self, wanted: str) -> Agent:
        """Find an agent by id or name. A name is looked for in this tree first, because other trees may use it too."""
        named = [agent for agent in self.state.agents.values() if agent.name == wanted]
        return named[0] if len(named) == 1 else await self.fleet.get(wanted)


class Destination(Struct):
    """The agent that the client switches to. The client shows its last `turns` turns, and then sends it `message`."""

    agent: Agent
    turns: int = 1
    message: str = ""


class SlashResult(Struct):
    """What the client does after a command.

    It shows the `rows`. Then it switches to the agent in `move`, or starts `work` and follows it, or leaves.
    """

    rows: list[str] = []
    move: Destination | None = None
    work: Callable[[], Awaitable[Agent]] | None = None
    leave: bool = False


class SlashCommand(Struct):
    run: Callable[[SlashContext, str], Awaitable[SlashResult]]
    summary: str
    arguments: str = ""


async def saved_commands(fleet: AsyncClient, agent: str) -> dict[str, Named]:
    """The person's own commands and skills, by what is typed. The daemon runs them, and fleetd's own names win."""
    typed = {f"/{each.name}": each for each in (await fleet.setup(agent)).commands}
    return {name: each for name, each in typed.items() if name.lower() not in (*COMMANDS, *_ALIASES)}


def is_saved(line: str, saved: Collection[str]) -> bool:
    return line.startswith("/") and line.split(maxsplit=1)[0] in saved


def parse(line: str, saved: Collection[str] = ()) -> tuple[str, str] | None:
    """A command's name and what follows it, or None for a message, such as `/etc/hosts is wrong` or `/tmp is full`."""
    if is_saved(line, saved) or (found := _COMMAND.fullmatch(line.rstrip())) is None:
        return None
    word, rest = found[1], found[2] or ""
    name = _ALIASES.get(word.lower(), word.lower())
    if name not in COMMANDS:
        if word != "/" and os.path.lexists(word):
            return None
        hint = suggestion(name, [*COMMANDS, *saved]) if word != "/" else ""
        raise invalid(f"There is no command {word}.{hint} To send it as a message, put a space or a word before it.")
    if rest and not COMMANDS[name].arguments:
        raise invalid(f"{name} takes nothing after it.")
    return name, rest


def as_message(line: str, saved: Collection[str] = ()) -> str:
    """A single leading space only says that the line is not a command, so it is sent only if the daemon needs it."""
    return line if is_saved(line[1:], saved) else re.sub(r"\A (?! )", "", line)


def file_flags(words: str) -> tuple[list[str], str]:
    """Take `--files` and `--keep-later` out of the options that the words after `/branch` begin with."""
    options = _BRANCH_OPTIONS.match(words)
    start, message = (options[0], words[options.end() :]) if options else ("", words)
    flags = _FILE_FLAG.findall(start)
    start = re.sub(r"\A(\d+)", r"--turn \1", _FILE_FLAG.sub("", start).lstrip())
    return (flags, (start + message).strip()) if flags else ([], words)


def turn_and_message(words: str) -> tuple[int | None, str]:
    """Split the words after `/branch` into a turn and a message. A number alone is read as a turn."""
    if not (found := _FROM_TURN.match(words)):
        return None, words
    number = found[1] or found[2] or ""
    if not re.fullmatch(r"[1-9][0-9]{0,8}", number):
        raise invalid("a turn is a number from 1 up, as in `/branch --turn 2`")
    return int(number), found[3]


async def _branch(context: SlashContext, words: str) -> SlashResult:
    flags, words = file_flags(words)
    (turn, message), parent = turn_and_message(words), context.state.root
    number = 1 + sum(chat.parent is not None for chat in context.chats)
    branch = await context.fleet.branch(
        parent.id, name=f"branch-{number}", turn=turn, files="--files" in flags, keep_later="--keep-later" in flags
    )
    origin = f"turn {turn} of {parent.name}" if turn else parent.name
    rows = context.say(f"Branched from {origin}, on the same wallet and files. `/switch {parent.id}` goes back.")
    rows += changes.rewind_rows(branch.undo, context.screen, "/undo") if branch.undo else []
    return SlashResult(rows, Destination(branch, int(turn is not None), message))


async def _switch(context: SlashContext, wanted: str) -> SlashResult:
    others = [chat for chat in context.chats if chat.id != context.state.root_id]
    if wanted or len(others) == 1:
        return SlashResult(move=Destination(await context.find(wanted) if wanted else others[0]))
    choices = [row for chat in others for row in context.say(f"{wording.who(chat)}, {plural(chat.turns, 'turn')}")]
    return SlashResult(
        context.say("Switch to which agent? Send `/switch ID`. /agents lists them all.", PLAIN) + choices
    )


async def _agents(context: SlashContext, _: str) -> SlashResult:
    state = context.state
    return SlashResult(tree_table(state.agents, state.wallets, context.screen, context.width, _AGENT_ROWS, ids=True))


def _split(words: str, example: str) -> list[str]:
    try:
        return shlex.split(words)
    except ValueError:
        raise invalid(f"a quote is not closed: write {example} 'a file.txt'") from None


async def _diff(context: SlashContext, words: str) -> SlashResult:
    given = _split(words, "/diff")
    paths, whole = [word for word in given if word not in ("--all", "--stat")], "--all" in given
    if unknown := [word for word in paths if word.startswith("--")]:
        raise invalid(f"/diff has no option {unknown[0]}: it takes --all, --stat and paths")
    found, on = await context.fleet.diff(context.state.root_id, all=whole, paths=paths), context.screen
    notes = changes.diff_notes(found, on)
    if "--stat" in given and found.files:
        return SlashResult([*changes.warnings(found, on), *changes.stat_rows(found, on, context.width), *notes])
    if context.patch_chars is not None and len(found.patch or "") > context.patch_chars:
        found.patch = None
        notes += context.say(f"`fleetctl diff {context.state.root_id}{' --all' * whole}` shows the patch.")
    rows = changes.diff_rows(found, on) if changes.has_changes(found) else [changes.why_empty(found, "/undo")]
    return SlashResult([*changes.warnings(found, on), *rows, *notes])


async def _undo(context: SlashContext, words: str) -> SlashResult:
    given = _split(words, "/undo")
    paths, on = [word for word in given if word != "--keep-later"], context.screen
    found = await context.fleet.undo(context.state.root_id, paths=paths, keep_later="--keep-later" in given)
    return SlashResult([*changes.warnings(found, on), *changes.undo_rows(found, on), *changes.undo_notes(found, on)])


async def _cost(context: SlashContext, _: str) -> SlashResult:
    agent, wallet = await context.fleet.get(context.state.root_id), context.state.wallet
    spends = (("this agent", agent.spent), ("with all below it", agent.subtree_spent), ("the tree", wallet.spent))
    rows = [wallet_bar(wallet, context.screen, context.width)]
    rows += [row for label, spent in spends for row in context.say(f"{label}: {wording.spend(spent)}", PLAIN)]
    rows += context.say((await context.fleet.limits(agent.id)).summary)
    return SlashResult(rows + (context.say(f"paused: {wallet.pause.message}.", YELLOW) if wallet.pause else []))


async def _compact(context: SlashContext, _: str) -> SlashResult:
    agent = context.state.root
    if not agent.turns:
        raise invalid("There is nothing to summarise yet.")
    rows = [] if agent.between_turns else context.say("It will summarise the conversation before its next step.")
    return SlashResult(rows, work=lambda: context.fleet.compact(agent.id))


async def _resume(context: SlashContext, _: str) -> SlashResult:
    async def join() -> Agent:
        agent = await context.fleet.get(context.state.root_id)
        # No top-up ends a pause at the daily limit, but the person may have raised that limit.
        return await context.fleet.resume(agent.id) if agent.pause and not agent.pause.takes_top_up else agent

    return SlashResult(work=join)


async def _model(context: SlashContext, wanted: str) -> SlashResult:
    id = context.state.root_id
    if wanted:
        return _configured(context, await context.fleet.configure(id, model=wanted))
    agent, offered = await context.fleet.get(id), (await context.fleet.models(id)).models
    rows = context.say(f"The model is {agent.model}. `/model NAME` changes it.", PLAIN)
    return SlashResult([*rows, *model_rows(offered, agent.model, context.screen, context.width)])


async def _effort(context: SlashContext, wanted: str) -> SlashResult:
    id, levels = context.state.root_id, ", ".join(EFFORTS)
    if wanted and wanted.lower() not in EFFORTS:
        raise invalid(f"There is no effort {wanted[:40]!r}. Choose from {levels}.")
    agent = await (context.fleet.configure(id, effort=wanted.lower()) if wanted else context.fleet.get(id))
    taken = next((each.efforts for each in (await context.fleet.models(id)).models if each.name == agent.model), [])
    if wanted:
        rows = _configured(context, agent).rows
    else:
        now = agent.effort or "the model's default"
        rows = context.say(f"The effort is {now}. `/effort LEVEL` changes it: {levels}.", PLAIN)
    if not taken and wanted.lower() != "default":
        rows += context.say(f"{agent.model} is not known to take an effort, so it may have no effect.", YELLOW)
    elif agent.effort and agent.effort not in taken:
        rows += context.say(f"{agent.model} takes {', '.join(taken)}, so the nearest of those is used.", YELLOW)
    return SlashResult(rows)


async def _plan(context: SlashContext, task: str) -> SlashResult:
    agent = await context.fleet.configure(context.state.root_id, plan=True)
    if task:
        send = context.send or (lambda text: context.fleet.message(agent.id, text))
        return SlashResult(_configured(context, agent).rows, work=lambda: send(task))
    return _configured(context, agent, "Its next answer is a plan for you to approve. /write or /read ends planning.")


async def _write(context: SlashContext, _: str) -> SlashResult:
    agent = await context.fleet.configure(context.state.root_id, access=Access.WRITE)
    return _configured(context, agent, "/read or /plan takes it back.")


async def _read(context: SlashContext, _: str) -> SlashResult:
    agent = await context.fleet.configure(context.state.root_id, access=Access.READ)
    return _configured(context, agent, "/write lets it change files.")


def _configured(context: SlashContext, agent: Agent, advice: str = "") -> SlashResult:
    return SlashResult(context.say(f"Now: {wording.configuration(agent)}. {advice}"))


async def _cancel(context: SlashContext, wanted: str) -> SlashResult:
    target = await context.find(wanted) if wanted else context.state.root
    stopped = (await context.fleet.cancel(target.id)).cancelled
    return SlashResult(context.say(f"Cancelled {plural(len(stopped), 'agent')}."))


async def _help(context: SlashContext, _: str) -> SlashResult:
    entries = [(f"{name} {command.arguments}".strip(), command.summary) for name, command in COMMANDS.items()]
    entries += context.keys
    saved = await saved_commands(context.fleet, context.state.root_id)
    own = context.say(f"Your own: {' '.join(saved)}", PLAIN) if saved else []
    if max(len(label) for label, _ in entries) + 2 + max(len(text) for _, text in entries) <= context.width:
        return SlashResult(layout.pairs(entries, context.screen).split("\n") + own)
    return SlashResult([row for label, text in entries for row in context.say(f"{label}: {text}", PLAIN)] + own)


async def _quit(context: SlashContext, _: str) -> SlashResult:
    return SlashResult(leave=True)


COMMANDS = {
    "/branch": SlashCommand(_branch, "Fork this conversation, and go to the fork", "[--turn N] [--files] [MESSAGE]"),
    "/switch": SlashCommand(_switch, "Go to another agent", "[ID]"),
    "/agents": SlashCommand(_agents, "List the agents of this tree"),
    "/diff": SlashCommand(_diff, "Show the last turn that changed files", "[--all] [--stat] [PATH...]"),
    "/undo": SlashCommand(_undo, "Put those files back; again to redo", "[PATH...]"),
    "/cost": SlashCommand(_cost, "Show what was spent, and what is left"),
    "/plan": SlashCommand(_plan, "Be read-only until you approve a plan", "[TASK]"),
    "/write": SlashCommand(_write, "Let the agent change files"),
    "/read": SlashCommand(_read, "Make the agent read-only"),
    "/model": SlashCommand(_model, "Show the models, or change to one", "[NAME]"),
    "/effort": SlashCommand(_effort, "Show or change how hard the model thinks", "[LEVEL]"),
    "/compact": SlashCommand(_compact, "Replace the conversation by a summary"),
    "/resume": SlashCommand(_resume, "Go on after a pause, or follow running work"),
    "/cancel": SlashCommand(_cancel, "End this agent or another, and all below it", "[ID]"),
    "/help": SlashCommand(_help, "List the commands"),
    "/quit": SlashCommand(_quit, "Leave, and let it go on"),
}
_ALIASES = {"/exit": "/quit"}
