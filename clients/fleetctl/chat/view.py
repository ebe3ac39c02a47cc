"""One agent as a chat shows it: the rows that each item adds for good, and the rows that keep changing below them."""

import re
from collections import deque

from fleetctl.chat import output_rows, rows
from fleetctl.chat.markdown import MarkdownBlocks
from fleetctl.progress.display import describe
from fleetctl.term import sanitise, wording
from fleetctl.term.changes import losses
from fleetctl.term.layout import cells, clip
from fleetctl.term.screen import CYAN, DIM, RED, STDERR, YELLOW
from fleetctl.term.tree_table import doing, jobs, tree_table
from fleetd.protocol import events
from fleetd.protocol.agents import Access, Agent, Kind, Outcome, Spend, State, WaitingFor
from fleetd.protocol.figures import plural
from fleetd.protocol.results import Changes, Source
from fleetd_client.feed import Event
from fleetd_client.state import TreeState, retry_words

_WORKER_ROWS = 10
_THOUGHT_CHARS = 400
_OPENING_CHARS = 200
_MOST_ITEMS = 30
_STATUS_COLUMNS = 80
_COLOUR = re.compile(r"\x1b\[\d*m")


class Recap:
    """Keeps the end of a replayed conversation, for a person who comes back to it."""

    def __init__(self) -> None:
        self._ended_turns: list[int] = []
        self._items: deque[tuple[int, Event]] = deque(maxlen=_MOST_ITEMS)  # each with the number of earlier turns
        self._count = 0
        self._results: dict[str, events.ToolResultEvent] = {}

    def add(self, item: Event) -> None:
        if isinstance(item, events.TurnEndedEvent):
            self._ended_turns.append(item.turn)
        elif isinstance(item, events.ToolResultEvent):
            # A replay has all the calls of a response before their results, and each result belongs below its call.
            calls = {each.call for _, each in self._items if isinstance(each, events.ToolCallEvent)}
            self._results = {id: each for id, each in (self._results | {item.call: item}).items() if id in calls}
        elif isinstance(item, events.SaidEvent) or rows.of_item(item):  # Markdown is slow, so it is rendered last.
            self._items.append((len(self._ended_turns), item))
            self._count += 1

    def last_turns(self, agent: Agent, turns: int) -> list[str]:
        shown = [(ended, item) for ended, item in self._items if ended > self._items[-1][0] - turns]
        found = rows.remark(f"The earlier part is in `fleetctl log {agent.id}`.") if len(shown) < self._count else []
        for index, (ended, item) in enumerate(shown):
            if index and ended != shown[index - 1][0]:
                found += ["", *rows.turn(self._ended_turns[shown[index - 1][0]])]
            found += rows.of_item(item)
            if isinstance(item, events.ToolCallEvent) and item.call in self._results:
                found += output_rows.of_result(item.name, self._results[item.call])
        return found


class ChatView:
    """`turns` is how many of the earlier turns are shown when the conversation is replayed."""

    def __init__(self, state: TreeState, turns: int) -> None:
        self.state, self._turns = state, turns
        self.openings: dict[int, str] = {}  # the words that began each turn
        self._opening = self._thought = self._last_said = ""
        self._recap: Recap | None = Recap()
        self._replayed_text = ""
        self._response = MarkdownBlocks()
        self._spent_before: Spend | None = None
        self.models: list[str] = []  # those that `/model` offers
        self._last_ending: tuple[int, Outcome | None] | None = None
        self._losses: list[str] = []
        self._tools: dict[str, str] = {}  # of the calls that have no result yet
        self.files_changed = 0  # by the last turn

    @property
    def has_shown_replay(self) -> bool:
        return self._recap is None

    def take(self, item: Event) -> list[str]:
        """Return the rows to print for an item. The item must have been applied to the state already."""
        is_own = item.agent == self.state.root_id
        if is_own:
            self._remember(item)
        if self._recap is not None:
            return self._replayed(self._recap, item) if is_own or isinstance(item, events.CaughtUpEvent) else []
        return self._own(item) if is_own else self._other(item)

    def note_changes(self, changes: Changes) -> None:
        """Call this before the item that ends a turn, so that the ending can begin with what was lost."""
        self.files_changed = len(changes.files)
        self._losses = [row for loss in losses(changes) for row in rows.remark(loss, RED)]

    def footer(self, width: int, height: int, notes: list[str]) -> list[str]:
        """`notes` are rows to put just above the status."""
        workers, tree = self._workers(), []
        if workers:
            room = height - 2 if self.state.root.kind is Kind.GUEST else min(_WORKER_ROWS, height // 2)
            tree = ["", *tree_table(workers, self.state.wallets, STDERR, width, max(room, 3))]
        if running := jobs(self.state.root):
            tree += ["", STDERR.paint(DIM, clip(running, width))]
        tree += notes
        status = self._status_rows(len(workers), width)
        room = max(height - len(tree) - len(status) - 1, 1)
        return [*rows.said(self._response.tail(room))[-room:], *tree, "", *status]

    def _remember(self, item: Event) -> None:
        if isinstance(item, events.MailEvent) and item.mail.source is Source.OWNER:
            self._opening = self._opening or item.mail.text[:_OPENING_CHARS]
        elif isinstance(item, events.TurnEndedEvent):
            self.openings.setdefault(item.turn, self._opening)
            self._opening = ""
        elif isinstance(item, events.SaidEvent):
            self._last_said = item.text
        elif isinstance(item, events.ToolCallEvent):
            self._tools[item.call] = item.name

    def _replayed(self, recap: Recap, item: Event) -> list[str]:
        if not isinstance(item, events.CaughtUpEvent):
            recap.add(item)
            if isinstance(item, events.TextEvent | events.SaidEvent | events.DiscardedEvent):
                self._replayed_text = item.text if isinstance(item, events.TextEvent) else ""
            return []
        agent, self._recap = self.state.root, None
        ending = self._ending() if agent.between_turns and (agent.turns or agent.outcome) else []
        return (recap.last_turns(agent, self._turns) + ending if self._turns else []) + self._text(self._replayed_text)

    def _ending(self) -> list[str]:
        """Return the rows that say how the last turn ended: its result, its losses, its outcome and its cost."""
        agent, before = self.state.root, self._spent_before
        self._last_ending = agent.turns, agent.outcome or agent.turn_outcome
        found, outcome = [""], agent.outcome or agent.turn_outcome
        if agent.outcome is Outcome.DONE and agent.result is not None:
            text = (
                agent.result if isinstance(agent.result, str) else f"```json\n{sanitise.as_json(agent.result, 2)}\n```"
            )
            found = [*(rows.said(text) if text.strip() != self._last_said.strip() else []), ""]
        found += self._take_losses()
        if agent.turn_outcome is Outcome.CANCELLED and agent.outcome is None:
            found += rows.remark("interrupted", YELLOW)
        elif outcome is not None:
            word, colour = wording.label(outcome)
            found += rows.remark(f"{word}: {agent.error}" if agent.error else word, colour)
        if agent.kind is not Kind.CHAT:
            return found
        if before is None or outcome is Outcome.CANCELLED:  # the cost of a cut-off request is not known yet
            return found + rows.turn(agent.turns)
        return found + rows.turn(agent.turns, self._cost_since(before))

    def _take_losses(self) -> list[str]:
        found, self._losses = self._losses, []
        return found

    def _cost_since(self, before: Spend) -> str:
        now = self.state.root.subtree_spent
        return wording.amount(now.usd - before.usd, now.tokens - before.tokens)

    def _own(self, item: Event) -> list[str]:
        match item:
            case events.TextEvent():
                return self._text(item.text)
            case events.ThinkingEvent():
                self._thought = (self._thought + item.text)[-_THOUGHT_CHARS:]
            case events.SaidEvent():
                return rows.said(self._end_response().unfinished)
            case events.DiscardedEvent() if self._end_response().partly_shown:
                return ["", *rows.remark("The answer above was cut off, and does not count.", YELLOW)]
            case events.SpendEvent():
                self._thought = ""
                if item.cost.assumed:
                    charge = wording.amount(item.cost.usd, item.cost.tokens)
                    return rows.remark(
                        f"The request that was cut off counts as {charge}, the most that it can have cost."
                    )
            case events.ToolResultEvent():
                return output_rows.of_result(self._tools.pop(item.call, ""), item)
            case events.RetryEvent():
                return rows.remark(retry_words(item), YELLOW)
            case events.StateEvent() if self.state.before is not None:
                return self._state_changed(self.state.before, item.info)
            case events.TurnEndedEvent():
                return self._turn_ended()
        return rows.of_item(item)

    def _text(self, piece: str) -> list[str]:
        return [row for block in self._response.add(piece) for row in rows.said(block)]

    def _end_response(self) -> MarkdownBlocks:
        response, self._response, self._thought = self._response, MarkdownBlocks(), ""
        return response

    def _state_changed(self, before: Agent, agent: Agent) -> list[str]:
        if before.between_turns and not agent.between_turns:
            self._spent_before = before.subtree_spent
            if agent.turns != before.turns:
                self.files_changed = 0
        # Only a chat has `turn_ended`, and none comes if the chat is stopped between two turns.
        is_stopped = (agent.outcome or agent.turn_outcome) not in (None, before.outcome or before.turn_outcome)
        return self._turn_ended() if is_stopped and (before.between_turns or agent.kind is not Kind.CHAT) else []

    def _turn_ended(self) -> list[str]:
        """Return the turn's ending. Any text that an interrupt cut short comes before it, so that it stays readable."""
        agent, unfinished = self.state.root, rows.said(self._end_response().unfinished)
        if self._last_ending == (agent.turns, agent.outcome or agent.turn_outcome) and self._spent_before:
            # This turn's ending was shown already, so the work was a summary, or a wakeup or a job started it.
            return self._take_losses() + rows.remark(f"That cost {self._cost_since(self._spent_before)}.")
        return unfinished + self._ending()

    def _other(self, item: Event) -> list[str]:
        if (agent := self.state.agents.get(item.agent)) is None:
            return []
        if isinstance(item, events.TurnEndedEvent) and agent.kind is Kind.CHAT and agent.outcome is None:
            return rows.remark(f"{agent.name} has finished its turn: /switch {agent.id}")
        has_ended = isinstance(item, events.StateEvent) and item.state is State.ENDED
        if has_ended and self.state.path_to_worker(agent.id) and (told := describe(item, self.state.before)):
            return [rows.line(f"← {agent.name}: {told[0]}", told[1])]
        return []

    def _workers(self) -> dict[str, Agent]:
        live = (agent for agent in self.state.agents.values() if agent.state is not State.ENDED)
        return {agent.id: agent for agent in live if self.state.path_to_worker(agent.id)}

    def _status_rows(self, workers: int, width: int) -> list[str]:
        """The mode and the model end the row on a wide terminal, and have a row of their own on a narrow one."""
        agent = self.state.root
        if agent.kind is Kind.GUEST:
            return [self._status(workers, width)]
        settings = clip(wording.configuration(agent), width)
        painted, room = STDERR.paint(DIM if agent.access is Access.WRITE else CYAN, settings), width - cells(settings)
        if room < _STATUS_COLUMNS:
            return [self._status(workers, width), painted]
        status = self._status(workers, room - 2)
        return [status + " " * (room - cells(_COLOUR.sub("", status))) + painted]

    def _status(self, workers: int, width: int) -> str:
        agent, spent = self.state.root, self.state.wallet.spent
        word, colour = wording.state(agent)
        money = f"{wording.amount(spent.usd, spent.tokens)}, {self.state.wallet.share:.0%} of wallet"
        name = clip(sanitise.one_line(agent.name), width // 4)
        head, room = f"{name} {STDERR.paint(colour, word)}", width - cells(name) - len(word) - 1
        hint, activity = self._hint(), ""
        if not agent.between_turns and agent.state is not State.PAUSED:
            activity = sanitise.one_line(self._thought).rpartition(". ")[2] or doing(agent, workers)
        money = money if spent.tokens else ""
        parts = [clip(activity, max(room - len(money) - len(hint) - 9, 16)), money, hint]
        if agent.state is State.PAUSED or agent.waiting_for is WaitingFor.APPROVAL:
            parts = [hint, money]
        while len(parts := [part for part in parts if part]) > 1 and cells(" · ".join(parts)) + 3 > room:
            parts.pop()
        return head + STDERR.paint(DIM, clip("".join(f" · {part}" for part in parts), room))

    def _hint(self) -> str:
        agent = self.state.root
        if agent.state is State.PAUSED:
            return "see /cost" if agent.pause and not agent.pause.takes_top_up else "Enter tops up"
        if agent.waiting_for is WaitingFor.APPROVAL:
            return "Enter shows the card"
        if not agent.between_turns:
            return "Esc interrupts" if agent.kind is Kind.CHAT else "Ctrl-D leaves"
        if self.files_changed:
            return f"{plural(self.files_changed, 'file')} changed: /diff"
        if agent.state is not State.ENDED:
            return "/help"
        parent = self.state.agents.get(agent.parent or "")
        return "/branch goes on from here" if parent and parent.state is State.ENDED else "a message revives it"
