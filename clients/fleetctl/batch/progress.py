"""A batch's output: a JSON line for each result on stdout, and its progress on stderr."""

from fleetctl.batch.record import Item, Row
from fleetctl.progress.display import PinnedDisplay, setup_problem
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.layout import clip
from fleetctl.term.screen import CYAN, RED, STDERR, STDOUT
from fleetd.protocol.agents import Agent, Outcome, Spend, State, WaitingFor
from fleetd.protocol.events import MailEvent, RetryEvent, StateEvent
from fleetd.protocol.figures import dollars
from fleetd_client.feed import Event
from fleetd_client.state import TreeState

_BAR = 30


class BatchProgress(PinnedDisplay):
    """On a terminal the last row is a bar. Elsewhere each result is one plain line."""

    def __init__(self, total: int) -> None:
        super().__init__(STDERR, self._bar)
        self._total = total
        self._guest = ""
        self._over: set[str] = set()
        self._spent = Spend()
        self._has_bar = False
        self.waiting: dict[str, Item] = {}
        self.done: dict[str, Row] = {}
        self.failed: list[Row] = []

    def expect(self, guest: str, items: list[Item], over: set[str]) -> None:
        self._guest, self._over, self._has_bar = guest, over, STDERR.can_redraw
        self.waiting = {item.worker_name: item for item in items}
        self.region.refresh()

    def show(self, event: Event, state: TreeState) -> None:
        self._spent = state.wallet.spent
        if isinstance(event, StateEvent) and event.state is State.ENDED:
            self.finished(event.info)
        elif (
            (isinstance(event, MailEvent) and setup_problem(event.mail))
            or isinstance(event, RetryEvent)
            or (isinstance(event, StateEvent) and event.info.waiting_for is WaitingFor.NETWORK)
        ):
            super().show(event, state)
        self.region.refresh()

    def finished(self, worker: Agent) -> None:
        if worker.parent != self._guest or worker.id in self._over or worker.name not in self.waiting:
            return
        item = self.waiting.pop(worker.name)
        row = Row.of(item, worker)
        self.emit(item, row)
        count = f"[{len(self.done) + len(self.failed):,}/{self._total:,}]"
        label = f"{count} {clip(sanitise.one_line(item.text), 60)}"
        if row.outcome is not Outcome.DONE:
            self.note(f"{label}: {STDERR.paint(RED, str(row.outcome))}: {sanitise.one_line(row.error or '')}")
        elif not self._has_bar:
            self.note(f"{label}: done")

    def emit(self, item: Item, row: Row) -> None:
        if row.outcome is Outcome.DONE:
            self.done[item.key] = row
        else:
            self.failed.append(row)
        # On a terminal, a result must make way for the bar and for a question, just as a note does.
        if STDOUT.is_terminal:
            self.note(sanitise.as_json(row), on=STDOUT)
        else:
            screen.out(sanitise.as_json(row))

    def close(self) -> None:
        self._has_bar = False
        super().close()

    def _bar(self, width: int, height: int) -> list[str]:
        finished = len(self.done) + len(self.failed)
        words = f" {finished:,}/{self._total:,}" + (f", {len(self.failed):,} failed" if self.failed else "")
        words += f", {dollars(self._spent.usd)}" if self._spent.usd else ""
        words += f", {self._spent.tokens:,} tokens"
        length = min(max(width - len(words), 5), _BAR)
        return [layout.bar(finished / self._total, length, STDERR, CYAN) + clip(words, width - length)] * self._has_bar
