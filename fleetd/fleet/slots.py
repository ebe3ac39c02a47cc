"""A tree's pool of slots, and the queue for them."""

from collections import OrderedDict

from fleetd.fleet.records import AgentRecord


class Slots:
    """First in, first out, except that turns which a person started go before the rest."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: set[str] = set()
        self._urgent: OrderedDict[str, AgentRecord] = OrderedDict()
        self._ordinary: OrderedDict[str, AgentRecord] = OrderedDict()
        self._last_ticket = 0

    @property
    def free(self) -> bool:
        return len(self.holders) < self.size

    def want(self, agent: AgentRecord) -> None:
        queue = self._urgent if agent.urgent else self._ordinary
        if agent.id not in self.holders and agent.id not in queue:
            self._last_ticket = agent.ticket = max(self._last_ticket + 1, agent.ticket)
            queue[agent.id] = agent

    def next(self) -> AgentRecord | None:
        """The agent to serve now, if there is one and a slot is free."""
        queue = self._urgent or self._ordinary
        return next(iter(queue.values())) if queue and self.free else None

    def take(self, agent: AgentRecord) -> None:
        self.leave(agent)
        self.holders.add(agent.id)
        agent.urgent = False

    def leave(self, agent: AgentRecord) -> None:
        """Give back its slot, or its place in the queue."""
        self.holders.discard(agent.id)
        self._urgent.pop(agent.id, None)
        self._ordinary.pop(agent.id, None)
