"""One tree in memory: its stored records, and what can be rebuilt from them."""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from msgspec import Struct

from fleetd.fleet.clock import Clock, Day
from fleetd.fleet.costs import Reservation
from fleetd.fleet.records import AgentRecord, Letter
from fleetd.fleet.slots import Slots
from fleetd.fleet.tree_records import TreeRecord
from fleetd.protocol.agents import Effort, Kind, WaitingFor, chosen_effort


class Ask(Struct, frozen=True):
    """A reservation that is wanted, and how far its `max_tokens` may shrink."""

    wanted: Reservation
    modest: int  # it takes this many sooner than wait for the money that others hold
    floor: int  # with fewer than this the response would be of no use, so the tree pauses


class Uncommitted(Struct):
    """What rules have done to a tree since its last commit."""

    tree: bool = False
    mcp_tools: bool = False
    access: bool = False  # an agent's access has changed
    agents: dict[str, AgentRecord] = {}
    configured: dict[str, AgentRecord] = {}
    posted: list[Letter] = []
    taken: list[Letter] = []


class Tree:
    """It holds the live agents, those that are still stopping, and the ancestors of both."""

    def __init__(
        self, record: TreeRecord, clock: Clock, numbers: Iterator[int], day: Day, index: dict[str, AgentRecord]
    ) -> None:
        self.clock, self.numbers, self.day, self._index = clock, numbers, day, index  # all trees share these
        self.record = record
        self.id = record.id
        self.agents: dict[str, AgentRecord] = {}
        self.children: Counter[str | None] = Counter()
        self.workers: dict[str, dict[str, AgentRecord]] = {}  # live workers, by parent
        self.inboxes: dict[str, list[Letter]] = {}

        self.slots = Slots(record.limits.max_concurrent)
        self.asks: OrderedDict[str, Ask] = OrderedDict()
        self.reservations = self.held_tokens = self.held_pico = 0

        self.working: set[str] = set()  # the agents that have a task
        self.stopping: set[str] = set()  # those of them whose task must end
        self.draining: set[str] = set()  # those of the stopping whose response is to be read to its end
        self.in_background: set[str] = set()  # the agents that have requests in the background
        self.hanging_up: set[str] = set()  # those of them whose requests must be closed now
        self.with_shell: set[str] = set()  # the agents that have run commands, and whose sandboxes may be running
        self.ending_processes: set[str] = set()  # those of them whose processes must end now
        self.checking: set[str] = set()  # the agents whose check is running
        self.blocked: dict[str, list[WaitingFor]] = {}  # busy, but waiting without a slot
        self.busy: set[str] = set()
        self.moving: set[str] = set()  # able to go on without the owner
        self.asking: set[str] = set()  # waiting for an approval
        self.actions: dict[str, str] = {}  # what each working agent is doing, in words for people
        self.ticking_since: float | None = None
        self.wrapping_up = False  # it is letting go of what its last turn held, and must stay in memory for that

        self.changes = Uncommitted()
        self.unexamined: OrderedDict[str, AgentRecord] = OrderedDict()

    @property
    def trunk(self) -> AgentRecord:
        return self.agents[self.id]

    @property
    def in_turn(self) -> bool:
        """Whether an agent owes work, or a worker is waited for."""
        return bool(self.busy or self.workers or (self.trunk.kind is Kind.WORKER and self.trunk.live))

    @property
    def at_rest(self) -> bool:
        """Whether the turn is over, and its last task has ended."""
        return not (self.in_turn or self.working)

    def now(self) -> float:
        """The tree's own clock, which ceilings are measured on."""
        if self.ticking_since is not None:
            moment = self.clock.monotonic()
            self.record.clock += moment - self.ticking_since
            self.ticking_since = moment
        return self.record.clock

    def add(self, agent: AgentRecord) -> None:
        self._index[agent.id] = self.agents[agent.id] = agent
        self.children[agent.parent] += 1
        self.update_workers(agent)

    def touch(self, agent: AgentRecord) -> None:
        """Mark an agent as changed, so that the next commit looks at it and stores it."""
        self.changes.agents[agent.id] = self.unexamined[agent.id] = agent

    def take_changes(self) -> Uncommitted:
        changes, self.changes = self.changes, Uncommitted()
        return changes

    def touch_all(self) -> None:
        """For a change to the tree that every agent shows."""
        self.changes.tree = True
        for agent in self.agents.values():
            self.touch(agent)

    def parent_of(self, agent: AgentRecord) -> AgentRecord | None:
        return None if agent.parent is None else self.agents[agent.parent]

    def ancestry(self, agent: AgentRecord) -> Iterator[AgentRecord]:
        """From the trunk down to `agent` itself."""
        return (self.agents[id] for id in agent.lineage_ids)

    def worktree_owner(self, agent: AgentRecord) -> AgentRecord | None:
        """The agent whose worktree this one works in, which is itself or its nearest ancestor that has one."""
        return next((kin for kin in reversed(list(self.ancestry(agent))) if kin.worktree), None)

    def has_model(self, agent: AgentRecord) -> bool:
        return agent.kind is not Kind.GUEST and (agent.parent is not None or self.record.attempts is None)

    def max_steps(self, agent: AgentRecord) -> int:
        return min(self.record.limits.max_steps, agent.max_steps or self.record.limits.max_steps)

    def effort_of(self, agent: AgentRecord) -> Effort | None:
        return agent.effort or chosen_effort(agent.usual_effort, self.record.grants.effort)

    def workers_of(self, agent: AgentRecord) -> list[AgentRecord]:
        return list(self.workers.get(agent.id, {}).values())

    def update_workers(self, agent: AgentRecord) -> None:
        """Keep `workers` true after `agent` was made, loaded, ended or revived."""
        if agent.parent is None or agent.kind is not Kind.WORKER:
            return
        siblings = self.workers.setdefault(agent.parent, {})
        if agent.live:
            siblings[agent.id] = agent
        else:
            siblings.pop(agent.id, None)
        if not siblings:
            del self.workers[agent.parent]
