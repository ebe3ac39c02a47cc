"""The `wait` tool. On the socket a guest's `wait` sleeps through whatever needs the owner, and has no end."""

from collections.abc import Awaitable, Callable

import msgspec

from fleetctl.session.racing import first_of
from fleetctl.term import wording
from fleetd.protocol.agents import Agent, State, WaitingFor
from fleetd.protocol.events import ApprovalEvent, StateEvent, ToolCallEvent
from fleetd.protocol.params import Wait
from fleetd.protocol.validation import checked
from fleetd_client.async_client import AsyncClient
from fleetd_client.wire import Json

LONGEST_WAIT = 45.0
"""Many clients give up on a tool call after a minute."""

_WORKING = "It has not ended, and `result` is only its findings so far. Call `wait` again, or do other work first."
_PAUSED = (
    "All workers are paused: {why}. Nothing is lost, and `result` has the findings so far. Only the user can let them "
    "go on. Tell the user, who can run `{command}`, and then call `wait` again."
)
_ASKING = (
    "Worker {id} needs the user's approval for a command, and does nothing until then. Tell the user, who can see and "
    "answer it with `fleetctl approvals`, and then call `wait` again."
)

Progress = Callable[[str], Awaitable[None]]


class Waiting:
    """What needs the user ends one wait early. Later waits sit it out, so that a model cannot spin on it."""

    def __init__(self, guest: AsyncClient) -> None:
        self._guest = guest
        self._told: set[object] = set()

    async def wait(self, arguments: Json, progress: Progress) -> Json:
        params = checked(arguments, Wait)
        timeout = LONGEST_WAIT if params.timeout is None else min(params.timeout, LONGEST_WAIT)
        agent = await self._guest.wait(params.id, timeout=0)
        if timeout and agent.state is not State.ENDED:
            await first_of(self._guest.wait(agent.id, timeout=timeout), self._news(agent.id, progress))
            agent = await self._guest.wait(agent.id, timeout=0)
        result: Json = msgspec.to_builtins(agent)
        if agent.state is State.ENDED:
            return result
        needs = await self._needs(agent.id)
        self._told.update(needs)
        return {"note": " ".join(needs.values()) or _WORKING} | result

    async def _news(self, id: str, progress: Progress) -> Agent | None:
        """Returns when the user is needed for something new."""
        async with self._guest.watch(id, text=False) as events:
            while (await self._needs(id)).keys() <= self._told:
                async for event in events:
                    if isinstance(event, ToolCallEvent):
                        await progress(f"{event.agent}: {event.title}")
                    elif isinstance(event, ApprovalEvent) or (isinstance(event, StateEvent) and event.info.pause):
                        break
        return None

    async def _needs(self, id: str) -> dict[object, str]:
        """Each note, under what tells its occasion from an earlier one."""
        needs: dict[object, str] = {}
        for agent in await self._guest.all_agents(id):
            if agent.pause is not None:
                command = wording.resume_command(msgspec.to_builtins(agent))
                needs[agent.limits, agent.pause] = _PAUSED.format(why=agent.pause.message, command=command)
            elif agent.waiting_for is WaitingFor.APPROVAL:
                needs[agent.id, agent.steps, agent.action] = _ASKING.format(id=agent.id)
        return needs
