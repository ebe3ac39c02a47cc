"""What a client knows of a subtree, kept current by its events."""

from msgspec.structs import replace

from fleetd.protocol.agents import Agent
from fleetd.protocol.events import SpendEvent, StateEvent, ToolCallEvent
from fleetd_client.feed import Event


class Board:
    def __init__(self, root: Agent) -> None:
        self.root_id = root.id
        self.agents = {root.id: root}
        self.tree_spent = root.subtree_spent
        # The agent as it was before the latest `state` event, or None if that event announced it.
        self.before: Agent | None = None

    @property
    def root(self) -> Agent:
        return self.agents[self.root_id]

    def apply(self, event: Event) -> None:
        if isinstance(event, StateEvent):
            self.before = self.agents.get(event.agent)
            self.agents[event.agent] = event.info
        elif (agent := self.agents.get(event.agent)) is None:
            return
        elif isinstance(event, SpendEvent):
            self.agents[agent.id] = replace(agent, steps=event.steps, spent=event.spent)
            self.tree_spent = event.tree_spent
        elif isinstance(event, ToolCallEvent):
            self.agents[agent.id] = replace(agent, action=event.title)
