"""An attached `spawn`: following a run until it stops, showing its items and asking its questions."""

import asyncio
import signal
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from fleetctl.exits import Exit, status_of_agent
from fleetctl.progress.display import Display, LiveTree, client_for
from fleetctl.progress.questions import TerminalAsker
from fleetctl.session.first_of import first_of
from fleetctl.session.prompt_queue import PromptQueue
from fleetctl.term import report, screen
from fleetctl.term.parsing import Args
from fleetctl.term.screen import STDERR, YELLOW
from fleetd.protocol.agents import Agent, State
from fleetd.protocol.figures import format_duration, plural
from fleetd_client.async_client import AsyncClient
from fleetd_client.feed import stop_key
from fleetd_client.link import Link
from fleetd_client.state import TopUp, TreeState
from fleetd_client.wire import Json

_SIGNALS = {signal.SIGINT: Exit.INTERRUPTED, signal.SIGTERM: Exit.CANCELLED}
_CATCH_UP_SECONDS = 10.0


class StopRequest:
    """What ends a run early: Ctrl-C, SIGTERM or `--timeout`. SIGHUP only ends this process, and the tree goes on.

    A signal that comes just after the spawn must still cancel the tree. So make this first, or pass on what was `held`.
    """

    def __init__(self, timeout: float | None, held: Sequence[int] = ()) -> None:
        self.status: Exit | None = None
        self._asked = asyncio.Event()
        loop = asyncio.get_running_loop()
        # A Ctrl-C in the middle of the change of handlers would reach both of them, and count as two.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        for number, status in _SIGNALS.items():
            loop.add_signal_handler(number, self._ask, status)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if held:
            self._ask(_SIGNALS[signal.Signals(held[0])])
        if timeout is not None:
            loop.call_later(timeout, self._ask, Exit.TIMED_OUT)

    def _ask(self, status: Exit) -> None:
        if self.status is None:
            self.status = status
            self._asked.set()
        elif status is Exit.INTERRUPTED:
            # A second Ctrl-C stops waiting for the daemon to confirm.
            raise KeyboardInterrupt

    async def asked(self) -> None:
        await self._asked.wait()


async def until_stopped(fleet: AsyncClient, id: str, stop: StopRequest, work: Coroutine[Any, Any, Agent]) -> Agent:
    """Return the result of `work`. If a stop is requested first, cancel the agent and return its final state."""
    if (agent := await first_of(work, stop.asked())) is not None:
        stop.status = None
        return agent
    if stop.status is Exit.INTERRUPTED and STDERR.is_terminal:
        screen.err("")
    await fleet.cancel(id)
    return await fleet.get(id)


class RunFollower:
    def __init__(self, fleet: AsyncClient, agent: Agent, display: Display) -> None:
        self._fleet, self._display = fleet, display
        self.state = TreeState(agent)
        self._prompts = PromptQueue(fleet, self.state, TerminalAsker(self.state, display))

    async def follow(self) -> Agent:
        """Return the agent once it has ended, is idle, or is paused and gets no top-up."""
        is_owner = await self._fleet.is_owner()
        cards = self._prompts.run(lambda question: is_owner and not isinstance(question, TopUp))
        return await first_of(self._until_stopped(is_owner), self._show(), cards)

    async def _show(self) -> Agent:
        async with self._fleet.stream(self.state.root_id, text=False, cursor="0") as stream:
            async for item in self.state.follow(stream):
                self._display.show(item, self.state)
        raise AssertionError("a stream has no end")

    async def _until_stopped(self, is_owner: bool) -> Agent:
        while True:
            agent = await self._wait()
            if agent.state is not State.PAUSED or not is_owner:
                return agent
            if (top_up := self.state.questions.get(agent.tree)) and not await self._prompts.put(top_up):
                return agent

    async def _wait(self) -> Agent:
        """Wait for the agent to stop, and then for the stream, whose last items may arrive later.

        The stream alone would not do: when the caller is an agent, it is `wait` that frees its slot for its workers.
        """
        agent, state = await self._fleet.wait(self.state.root_id), self.state
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                await state.until(lambda: state.caught_up and stop_key(state.root) == stop_key(agent))
        return agent


def follow_spawned(link: Link, spawned: Json, args: Args, began: float, signals: list[int]) -> Exit:
    timeout = args.timeout
    agent, agents, stopped = asyncio.run(_follow(msgspec.convert(spawned, Agent), timeout, signals))
    report.result(agent, as_json=args.json, has_schema=args.schema is not None)
    if stopped is Exit.TIMED_OUT and agent.outcome == "cancelled":
        screen.err(f"{STDERR.paint(YELLOW, 'timed out:')} cancelled after {format_duration(timeout or 0)} (--timeout)")
    else:
        report.cause(agent)
    report.verdict(link, agent)
    report.changes(link, agent)
    report.bill(agent, plural(agents, "agent"), format_duration(time.monotonic() - began))
    return stopped if stopped is not None and agent.outcome == "cancelled" else status_of_agent(agent)


async def _follow(agent: Agent, timeout: float | None, signals: list[int]) -> tuple[Agent, int, Exit | None]:
    stop = StopRequest(timeout, signals)
    display = LiveTree(STDERR) if STDERR.can_redraw and STDERR.in_foreground else Display()
    try:
        async with client_for(display) as fleet:
            display.note(report.opening(agent.id, await fleet.limits(agent.id)))
            follower = RunFollower(fleet, agent, display)
            agent = await until_stopped(fleet, agent.id, stop, follower.follow())
            if stop.status is not None:  # The stream was closed before the items about the cancel arrived.
                follower.state.update(await fleet.all_agents(agent.id, ended=True))
    finally:
        display.close()
    return agent, len(follower.state.agents), stop.status
