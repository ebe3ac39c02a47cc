"""One agent as a chat shows it: the rows that each event adds for good, and the rows that keep changing below them."""

from fleetctl.chat import rows
from fleetctl.chat.answer import Answer
from fleetctl.chat.recap import OPENING_CHARS, Recap
from fleetctl.progress.display import describe
from fleetctl.term import sanitise, wording
from fleetctl.term.layout import cells, clip
from fleetctl.term.screen import DIM, STDERR, YELLOW
from fleetctl.term.tree_table import doing, frame
from fleetd.protocol import events
from fleetd.protocol.agents import Agent, Kind, Outcome, Spend, State, WaitingFor
from fleetd.protocol.figures import plural
from fleetd.protocol.results import LineType, Source
from fleetd_client.feed import Event
from fleetd_client.state import Board, retry_words, state_of

AT_REST = (State.IDLE, State.ENDED)
_WORKER_ROWS = 10
_THOUGHT_CHARS = 400


class View:
    def __init__(self, board: Board, recap: Recap) -> None:
        self.board, self.openings = board, recap.openings
        self._answer = Answer(from_start=board.root.state is not State.RUNNING)
        self._settled = False
        self._thought = ""
        self._spent_before: Spend | None = None
        self._ended = (board.root.turns, board.root.turn_outcome) if board.root.state in AT_REST else None
        self._changed: set[str] | None = set()
        # The watch began before the log was read, so the first events may repeat its last lines.
        self._recapped = {line.call for line in recap.lines}
        self._last_said = next((line.text for line in reversed(recap.lines) if line.type is LineType.SAID), "")
        self._recapped_said: str | None = self._last_said.strip()

    def take(self, event: Event) -> list[str]:
        """The board already includes the event."""
        if isinstance(event, events.FileChangedEvent) and self._changed is not None:
            self._changed.add(event.path)
        if event.agent == self.board.root_id:
            return self._own(event)
        return self._other(event) if isinstance(event, events.StateEvent) else []

    def forget_changes(self) -> None:
        """The files that an undo touches are not the turn's."""
        self._changed = None

    def foot(self, width: int, height: int) -> list[str]:
        workers, tree = self._workers(), []
        if workers:
            room = height - 2 if self.board.root.kind is Kind.GUEST else min(_WORKER_ROWS, height // 2)
            tree = ["", *frame(workers, self.board.wallets, STDERR, width, max(room, 3))]
        room = max(height - len(tree) - 2, 1)
        return [*rows.said(self._answer.tail(room))[-room:], *tree, "", self._status(len(workers), width)]

    def ending(self) -> list[str]:
        """How the last turn ended."""
        agent, before = self.board.root, self._spent_before
        if agent.state not in AT_REST or (agent.state is State.IDLE and not agent.turns):
            return []
        found, outcome = [""], agent.outcome or agent.turn_outcome
        if agent.outcome is Outcome.DONE and agent.result is not None:
            text = (
                agent.result if isinstance(agent.result, str) else f"```json\n{sanitise.as_json(agent.result, 2)}\n```"
            )
            found = [*(rows.said(text) if text.strip() != self._last_said.strip() else []), ""]
        if agent.turn_outcome is Outcome.CANCELLED and agent.outcome is None:
            found += rows.remark("interrupted", YELLOW)
        elif outcome is not None:
            word, colour = wording.state({"outcome": outcome})
            found += rows.remark(f"{word}: {agent.error}" if agent.error else word, colour)
        if agent.kind is not Kind.CHAT:
            return found
        if before is None or outcome is Outcome.CANCELLED:  # what was cut off is settled later
            return found + rows.turn(agent.turns)
        return found + rows.turn(agent.turns, self._cost_since(before))

    def _cost_since(self, before: Spend) -> str:
        now = self.board.root.subtree_spent
        return rows.amount(now.usd - before.usd, now.tokens - before.tokens)

    def _own(self, event: Event) -> list[str]:
        match event:
            case events.TextEvent():
                # A daemon that crashed sends no `retry`, but the next one settles the attempt before it asks again.
                found = self._void() if self._settled else []
                return found + [row for block in self._answer.add(event.text) for row in rows.said(block)]
            case events.ThinkingEvent():
                self._thought = (self._thought + event.text)[-_THOUGHT_CHARS:]
            case events.SpendEvent():
                self._settled, self._thought = True, ""
                if event.cost.assumed:
                    charge = rows.amount(event.cost.usd, event.cost.tokens)
                    return rows.remark(
                        f"The request that was cut off counts as {charge}, the most that it can have cost."
                    )
            case events.SaidEvent():
                return self._said(event.text)
            case events.RetryEvent():
                return self._void() + rows.remark(retry_words(event), YELLOW)
            case events.ToolCallEvent() if event.call not in self._recapped:
                self._void()
                return rows.tool_call(event.title)
            case events.ToolResultEvent(is_error=True):
                return rows.tool_error(event.text)
            case events.MailEvent(mail=mail):
                if mail.source is Source.OWNER:
                    self.openings.setdefault(self.board.root.turns, mail.text[:OPENING_CHARS])
                return rows.mail(mail.source, mail.sender_name, mail.text)
            case events.CompactedEvent():
                self._answer = Answer()
                return rows.compacted()
            case events.StateEvent() if self.board.before is not None:
                return self._moved(self.board.before, event.info)
        return []

    def _said(self, text: str) -> list[str]:
        rest, repeated = self._answer.rest_of(text), text.strip() == self._recapped_said
        voided = self._void()
        self._last_said, self._recapped_said = text, None
        if repeated:
            return []
        return voided + rows.said(text) if rest is None else rows.said(rest)

    def _void(self) -> list[str]:
        """Start the next response afresh."""
        shown = self._answer.partly_shown
        self._answer, self._settled = Answer(), False
        return ["", *rows.remark("The answer above was cut off, and does not count.", YELLOW)] if shown else []

    def _moved(self, before: Agent, agent: Agent) -> list[str]:
        if before.state in AT_REST and agent.state not in AT_REST:
            self._spent_before, self._recapped_said = before.subtree_spent, None
            if agent.turns != before.turns:
                self._changed = set()
        if agent.state not in AT_REST or (before.state, before.turn_outcome) == (agent.state, agent.turn_outcome):
            return []
        # What an interrupt cut short stays readable.
        unfinished, self._thought = rows.said(self._answer.unfinished), ""
        self._void()
        if agent.state is State.IDLE and self._ended == (agent.turns, agent.turn_outcome) and self._spent_before:
            return rows.remark(f"That cost {self._cost_since(self._spent_before)}.")  # a summary between two turns
        self._ended = agent.turns, agent.turn_outcome
        return unfinished + self.ending()

    def _other(self, event: events.StateEvent) -> list[str]:
        agent, before = event.info, self.board.before
        if agent.kind is Kind.CHAT and agent.state is State.IDLE and before and before.state is not State.IDLE:
            return rows.remark(f"{agent.name} has finished its turn: /switch {agent.id}")
        if agent.state is State.ENDED and self._is_mine(agent) and (told := describe(event, before)):
            return [rows.line(f"← {agent.name}: {told[0]}", told[1])]
        return []

    def _is_mine(self, agent: Agent | None) -> bool:
        """A worker below this agent, and not below one of its branches."""
        while agent is not None and agent.kind is Kind.WORKER:
            if agent.parent == self.board.root_id:
                return True
            agent = self.board.agents.get(agent.parent or "")
        return False

    def _workers(self) -> dict[str, Agent]:
        agents = self.board.agents.values()
        return {agent.id: agent for agent in agents if agent.state is not State.ENDED and self._is_mine(agent)}

    def _status(self, workers: int, width: int) -> str:
        agent, spent = self.board.root, self.board.tree_spent
        word, colour = state_of(agent)
        money = f"{rows.amount(spent.usd, spent.tokens)}, {self.board.wallets[agent.tree].share:.0%} of wallet"
        name = clip(sanitise.one_line(agent.name), width // 4)
        head, room = f"{name} {STDERR.paint(colour, word)}", width - cells(name) - len(word) - 1
        hint, activity = self._hint(), ""
        if agent.state not in (*AT_REST, State.PAUSED):
            activity = sanitise.one_line(self._thought).rpartition(". ")[2] or doing(agent, workers)
        money = money if spent.tokens else ""
        parts = [clip(activity, max(room - len(money) - len(hint) - 9, 16)), money, hint]
        if agent.state is State.PAUSED or agent.waiting_for is WaitingFor.APPROVAL:
            parts = [hint, money]
        while len(parts := [part for part in parts if part]) > 1 and cells(" · ".join(parts)) + 3 > room:
            parts.pop()
        return head + STDERR.paint(DIM, clip("".join(f" · {part}" for part in parts), room))

    def _hint(self) -> str:
        agent = self.board.root
        if agent.state is State.PAUSED:
            return "see /cost" if agent.pause and not agent.pause.takes_top_up else "Enter tops up"
        if agent.waiting_for is WaitingFor.APPROVAL:
            return "Enter shows the card"
        if agent.state not in AT_REST:
            return "Ctrl-C interrupts" if agent.kind is Kind.CHAT else "Ctrl-D leaves"
        if self._changed:
            return f"{plural(len(self._changed), 'file')} changed: /diff"
        if agent.state is not State.ENDED:
            return "/help"
        parent = self.board.agents.get(agent.parent or "")
        return "/branch goes on from here" if parent and parent.state is State.ENDED else "a message revives it"
