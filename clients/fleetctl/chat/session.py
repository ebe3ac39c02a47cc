"""A person at a terminal, talking with one agent at a time."""

import asyncio
import math
import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, ThreadedCompleter, merge_completers
from prompt_toolkit.document import Document

from fleetctl.chat import rows
from fleetctl.chat.input_line import InputLine, Keypress
from fleetctl.chat.path_completer import PathCompleter
from fleetctl.chat.shell_queue import ShellQueue
from fleetctl.chat.view import ChatView
from fleetctl.exits import Exit, UsageError, message_of
from fleetctl.progress.display import client_for
from fleetctl.progress.questions import TerminalAsker
from fleetctl.session import slash
from fleetctl.session.first_of import first_of
from fleetctl.session.lease import leased
from fleetctl.session.prompt_queue import PromptQueue
from fleetctl.session.slash import Destination, SlashContext
from fleetctl.session.tree_flags import EFFORTS
from fleetctl.session.turn_changes import TurnChanges
from fleetctl.term import mentions, sanitise, screen, wording
from fleetctl.term.screen import BOLD, DIM, RED, STDERR, YELLOW
from fleetd.protocol.agents import STOPPED, Agent, Kind, State, WaitingFor
from fleetd.protocol.errors import FleetError
from fleetd.protocol.results import Named
from fleetd_client.state import TreeState

_TURNS_ON_RETURN = 3
_LEAVING_SECONDS = 3.0
_KEYS = (
    ("Enter", "Send; while the agent works, this steers it"),
    ("Alt-Enter", "New line; so does a \\ at the end"),
    ("Up, Ctrl-R", "Earlier messages"),
    ("@path", "Attach a file, an image or a PDF; Tab completes it"),
    ("!command", "Run it yourself; the output goes with your next message"),
    ("Esc, Ctrl-C", "Interrupt the turn"),
    ("Ctrl-D", "Leave, and let it go on"),
)


def converse(id: str, message: str, *, is_new: bool, as_json: bool, draft: str = "") -> Exit:
    """Returns when the person leaves. A new chat is leased, so it is not kept if nothing was said."""

    async def run() -> Agent:
        return await ChatSession(is_new=is_new, draft=draft).run(id, message)

    left = asyncio.run(run())
    if left.state is State.ENDED and not left.turns:
        screen.err(STDERR.dim("Nothing was said, so this chat is not kept."))
    else:
        goes_on = "" if left.state in STOPPED else " and goes on without you"
        screen.err(f"\n{wording.who(left)}: {wording.state(left)[0]}{goes_on}.\nReturn with: fleetctl attach {left.id}")
    if as_json:
        screen.out_json(left)
    return Exit.DONE


class ChatSession:
    def __init__(self, *, is_new: bool, draft: str) -> None:
        self._is_new, self._draft = is_new, draft
        self._shell: ShellQueue | None = None
        self._view: ChatView | None = None
        self._saved: dict[str, Named] = {}
        completers = [SlashCompleter(lambda: self._view, self._saved), ThreadedCompleter(PathCompleter(self._folder))]
        self._line = InputLine(self._footer, merge_completers(completers), self._is_busy, self._interrupt_shell)
        self._fleet = client_for(self._line, patience=math.inf)
        self._is_sending = False

    async def run(self, id: str, message: str) -> Agent:
        """Returns the agent that the person was with when they left."""
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        async with self._fleet:
            agent = await self._fleet.get(id)
            async with leased(id) if self._is_new else nullcontext():
                try:
                    await first_of(self._read_input(), self._visit_all(agent, message), terminated.wait())
                finally:
                    if self._is_sending:
                        self._remark(
                            "The daemon did not confirm your last message. Up brings it back next time.", YELLOW
                        )
                    if self._shell is not None:
                        self._shell.leave(None)
                    self._line.flush()
            agent = self._view.state.root if self._view else agent
            with suppress(TimeoutError, FleetError):
                async with asyncio.timeout(0 if self._is_sending else _LEAVING_SECONDS):
                    return await self._fleet.get(agent.id)
            return agent

    async def _read_input(self) -> None:
        await self._line.run(self._draft)
        with suppress(TimeoutError):  # Lines that were typed just before Ctrl-D are still sent.
            async with asyncio.timeout(_LEAVING_SECONDS):
                await self._line.typed.join()

    async def _visit_all(self, agent: Agent, message: str) -> None:
        move: Destination | None = Destination(agent, _TURNS_ON_RETURN, message)
        while move is not None:
            if self._view is not None or not self._is_new:
                kind = "" if move.agent.kind is Kind.CHAT else f", a {move.agent.kind}"
                self._remark(f"── {move.agent.name} ({move.agent.id}){kind}", BOLD)
            self._saved.clear()
            self._saved.update(await slash.saved_commands(self._fleet, move.agent.id))
            self._view = view = ChatView(TreeState(move.agent), move.turns)
            view.models = [each.name for each in (await self._fleet.models(move.agent.id)).models]
            prompts = PromptQueue(self._fleet, view.state, TerminalAsker(view.state, self._line))
            earlier, shell = self._shell, ShellQueue(view.state, self._print)
            self._shell = shell
            if earlier is not None:
                earlier.leave(shell)
            handling = self._handle_input(view, prompts, move.message)
            move = await first_of(handling, self._show(view), prompts.run(), shell.run())

    async def _show(self, view: ChatView) -> None:
        """Print the items as they come.

        The stream covers the whole tree, whose cards and wallet concern every agent.
        """
        state, changes = view.state, TurnChanges(self._fleet, view.state)
        async with self._fleet.stream(state.root.tree, conversation=state.root_id, ended=True) as stream:
            async for item in state.follow(stream):
                changes.note(item)
                if state.caught_up and state.root.between_turns:
                    try:
                        if found := await changes.take():
                            view.note_changes(found)
                    except FleetError as error:
                        self._remark(f"The changed files are not known: {error.message}", YELLOW)
                self._print(view.take(item))

    async def _handle_input(self, view: ChatView, prompts: PromptQueue, first: str) -> Destination | None:
        """Returns where to go next, or None to leave."""
        await view.state.until(lambda: view.has_shown_replay)
        if first:
            await self._handle(view, prompts, first if slash.is_saved(first, self._saved) else f" {first}")
        while True:
            typed = await self._line.typed.get()
            try:
                if (result := await self._handle(view, prompts, typed)) and (result.move or result.leave):
                    return result.move
            finally:
                self._line.typed.task_done()

    async def _handle(self, view: ChatView, prompts: PromptQueue, typed: str | Keypress) -> slash.SlashResult | None:
        try:
            if typed is Keypress.INTERRUPT:
                await self._interrupt(view.state.root_id)
            elif not typed.strip():
                prompts.ask_again()
            elif command := slash.parse(typed, self._saved):
                return await self._run_command(view, prompts, *command)
            elif typed.startswith("!"):
                self._run_in_shell(typed[1:].strip())
            else:
                await self._send(view.state, slash.as_message(typed, self._saved))
        except (FleetError, UsageError, ConnectionError) as error:
            self._remark(message_of(error), RED)
            if isinstance(typed, str) and not (typed.startswith("/") and self._is_command(typed)):
                self._line.give_back(typed)
        self._is_sending = False
        return None

    def _is_command(self, typed: str) -> bool:
        """A mistyped command counts as one. A saved command, or a line that starts with a path, is a message."""
        try:
            return slash.parse(typed, self._saved) is not None
        except FleetError:
            return True

    def _run_in_shell(self, command: str) -> None:
        if not command:
            self._remark("Write a command after the !, as in `!git status`.")
        elif self._shell is not None:
            self._shell.add(command)

    async def _send(self, state: TreeState, text: str) -> Agent:
        assert self._shell is not None
        self._is_sending = True
        outputs = await self._shell.finished()
        files = mentions.mentioned(text, [self._folder()], dragged=True) if state.root.kind is not Kind.GUEST else []
        agent = await self._fleet.message(state.root_id, text, attachments=[*outputs, *files])
        self._shell.sent(len(outputs), agent)
        self._is_sending = False
        self._line.refresh()
        return agent

    def _folder(self) -> str:
        """Where a relative path starts. A worktree is not made before the first message."""
        if self._view is None:
            return "."
        agent = self._view.state.root
        return agent.cwd if os.path.isdir(agent.cwd) else agent.folder

    async def _run_command(self, view: ChatView, prompts: PromptQueue, name: str, words: str) -> slash.SlashResult:
        if self._shell is not None:
            await self._shell.finished()  # so that /undo, /diff or /switch comes after a command that was typed first
        context = SlashContext(
            self._fleet, view.state, STDERR, rows.width(), _KEYS, send=partial(self._send, view.state)
        )
        result = await slash.COMMANDS[name].run(context, words)
        if name == "/undo":
            view.files_changed = 0
        if result.work is not None:
            await result.work()
            prompts.ask_again()
        self._print(["", *result.rows] if result.rows else [])
        return result

    async def _interrupt(self, id: str) -> None:
        agent = await self._fleet.get(id)
        if agent.between_turns:
            is_sleeping = agent.waiting_for is WaitingFor.WAKEUP
            running = "Only jobs are running: ask the agent to stop them." if agent.jobs else "Nothing is running."
            self._remark(f"{running} Ctrl-D leaves." + f" `fleetctl interrupt {id}` drops its wakeups." * is_sleeping)
        elif agent.kind is Kind.CHAT:
            await self._fleet.interrupt(id)
        else:
            self._remark(f"A {agent.kind} has no turn to interrupt. /cancel ends it, and Ctrl-D leaves it running.")

    def _is_busy(self) -> bool:
        if self._shell is not None and self._shell.is_running:
            return True
        root = self._view.state.root if self._view else None
        return root is not None and root.kind is Kind.CHAT and (self._is_sending or not root.between_turns)

    def _footer(self, width: int, height: int) -> list[str]:
        if self._view is None or self._shell is None or not self._view.has_shown_replay:
            return []
        return self._view.footer(width, height, self._shell.footer(width, height))

    def _interrupt_shell(self) -> bool:
        return self._shell is not None and self._shell.interrupt()

    def _remark(self, text: str, colour: str = DIM) -> None:
        self._print(["", *rows.remark(text, colour)])

    def _print(self, lines: list[str]) -> None:
        if lines:
            self._line.note("\n".join(lines))
        self._line.refresh()


class SlashCompleter(Completer):
    """Completes the slash commands, and the agents and turns that they take."""

    def __init__(self, view: Callable[[], ChatView | None], saved: dict[str, Named]) -> None:
        self._view, self._saved = view, saved

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        if not document.text.startswith("/"):
            return
        before, _, word = document.text_before_cursor.rpartition(" ")
        for text, label, meaning in self._choices(before):
            if text.startswith(word) or label.startswith(word):
                yield Completion(text, -len(word), sanitise.one_line(label), sanitise.one_line(meaning))

    def _choices(self, before: str) -> list[tuple[str, str, str]]:
        """Each choice is the text to insert, its label in the menu, and the explanation beside that label."""
        if not before:
            own = [(name, name, command.description) for name, command in self._saved.items()]
            return [(name, name, command.summary) for name, command in slash.COMMANDS.items()] + own
        if (view := self._view()) is None:
            return []
        if before in ("/switch", "/cancel"):
            others = (agent for agent in view.state.agents.values() if agent.id != view.state.root_id)
            listed = sorted(others, key=lambda agent: (agent.ended_at is not None, agent.kind))
            return [(agent.id, agent.name, f"{agent.id} {wording.state(agent)[0]}") for agent in listed]
        if before in ("/model", "/effort"):
            return [(each, each, "") for each in (view.models if before == "/model" else EFFORTS)]
        if before == "/branch":
            return [("--turn", "--turn", "Keep the conversation up to the end of a turn")]
        if re.fullmatch("/branch +--turn", before):
            return [(str(turn), str(turn), text) for turn, text in sorted(view.openings.items(), reverse=True)]
        return []
