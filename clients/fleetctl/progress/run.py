"""An attached `spawn`."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

import msgspec

from fleetctl.exits import Exit, status_of_agent
from fleetctl.progress.display import Display, Lines, Notes
from fleetctl.progress.follower import Attendant
from fleetctl.progress.live_tree import LiveTree
from fleetctl.progress.stopping import Stop
from fleetctl.session.racing import first_of
from fleetctl.term import report, screen
from fleetctl.term.screen import STDERR, YELLOW
from fleetd.protocol.agents import Agent
from fleetd.protocol.durations import format_duration
from fleetd.protocol.figures import plural
from fleetd_client.async_client import AsyncClient
from fleetd_client.endpoint import PATIENCE
from fleetd_client.link import Link
from fleetd_client.wire import Json


def choose_display() -> Display:
    return LiveTree(STDERR) if STDERR.can_redraw and STDERR.in_foreground else Lines()


def client_for(display: Notes, patience: float = PATIENCE) -> AsyncClient:
    """A client that tells the person when the daemon goes away."""
    notes = {False: "the daemon went away; waiting for it to come back", True: "the daemon is back"}
    return AsyncClient(patience=patience, on_link=lambda up: display.note(STDERR.paint(YELLOW, notes[up])))


async def until_stopped(fleet: AsyncClient, id: str, stop: Stop, work: Coroutine[Any, Any, Agent]) -> Agent:
    """What the work returns. If a stop comes first, the agent is cancelled, and returned as it then is."""
    if (agent := await first_of(work, stop.asked())) is not None:
        stop.status = None
        return agent
    if stop.status is Exit.INTERRUPTED and STDERR.is_terminal:
        screen.err("")
    await fleet.cancel(id)
    return await fleet.wait(id, timeout=0)


def spawn_attached(link: Link, params: Json, *, timeout: float | None, as_json: bool) -> Exit:
    began = time.monotonic()
    ended, agents, stopped = asyncio.run(_spawn(params, timeout))
    agent = msgspec.to_builtins(ended)
    report.result(agent, as_json=as_json, has_schema="schema" in params)
    if stopped is Exit.TIMED_OUT and agent["outcome"] == "cancelled":
        screen.err(f"{STDERR.paint(YELLOW, 'timed out:')} cancelled after {format_duration(timeout or 0)} (--timeout)")
    else:
        report.cause(agent)
    report.changes(link, agent)
    report.bill(agent, plural(agents, "agent"), format_duration(time.monotonic() - began))
    return stopped if stopped is not None and agent["outcome"] == "cancelled" else status_of_agent(agent)


async def _spawn(params: Json, timeout: float | None) -> tuple[Agent, int, Exit | None]:
    stop, display = Stop(timeout), choose_display()
    try:
        async with client_for(display) as fleet:
            agent = await fleet.call("spawn", Agent, params)
            display.note(report.opening(agent.id, (await fleet.limits(agent.id)).summary))
            attendant = Attendant(fleet, agent, display)
            agent = await until_stopped(fleet, agent.id, stop, attendant.attend())
            if stop.status is not None:  # The events of the cancel were not waited for.
                await attendant.board.survey(fleet, agent.id, ended=True)
    finally:
        display.close()
    return agent, len(attendant.board.agents), stop.status
