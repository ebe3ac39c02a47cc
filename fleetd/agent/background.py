"""Paid requests that no agent waits for. Each keeps its reservation until it ends, or until a cancel hangs up on it."""

import asyncio
from functools import partial

from fleetd.agent import billing
from fleetd.agent.billing import PaidRequest
from fleetd.agent.session import Collaborators
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.model.entries import Entry, Role


class BackgroundRequests:
    def __init__(self, uses: Collaborators) -> None:
        self._uses = uses
        self._tasks: dict[int | None, asyncio.Task[None]] = {}  # by the key of the reservation
        uses.committer.on_change.append(self._hang_up)

    def adopt(self, request: PaidRequest, sending: asyncio.Task[None], label: str) -> None:
        """Settle the request when `sending` ends. `label` says in the agent's log what was paid for."""
        self._tasks[request.key] = sending
        sending.add_done_callback(partial(self._settle, request, label))
        self._uses.committer.background.adopt(sending)

    def _settle(self, request: PaidRequest, label: str, sending: asyncio.Task[None]) -> None:
        del self._tasks[request.key]
        if cost := billing.settle(self._uses, request):
            self._uses.history.add(request.agent, Entry(Role.DROPPED, text=label, cost=cost))
        self._uses.committer.commit(request.tree)
        self._uses.committer.wake(request.tree.id)

    def _hang_up(self, tree: Tree, changes: Uncommitted) -> None:
        for id in tree.hanging_up:
            for task in map(self._tasks.__getitem__, tree.agents[id].background):
                if not task.cancelling():
                    task.cancel()
