"""Builds the long-lived parts of the daemon, and hands each the others that it needs."""

import asyncio
from collections.abc import Callable

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import Grants
from fleetd.model.catalog import Catalog
from fleetd.model.credentials import Credentials
from fleetd.model.endpoints import Routes
from fleetd.model.transport import Transport
from fleetd.runtime.agent_processes import AgentProcesses
from fleetd.runtime.attachments import Attachments
from fleetd.runtime.checks import Checks
from fleetd.runtime.commands import Commands
from fleetd.runtime.committer import Committer
from fleetd.runtime.finisher import Finisher
from fleetd.runtime.history import History
from fleetd.runtime.leases import Leases
from fleetd.runtime.merge_queue import MergeQueue
from fleetd.runtime.places import Places
from fleetd.runtime.pruning import Pruner
from fleetd.runtime.secrets import AgentSecrets
from fleetd.runtime.settings import LiveSettings, Settings
from fleetd.runtime.setups import Setups
from fleetd.runtime.threads import Threads
from fleetd.runtime.tree_resources import TreeResources
from fleetd.workspace.process.pool import Pool
from fleetd.workspace.results import ToolResult

_LAST_WORK_SECONDS = 5.0


class Runtime:
    """Only the table of operations and the daemon's start-up get the whole of this."""

    def __init__(
        self, places: Places, committer: Committer, credentials: Credentials, read: Callable[[], Settings]
    ) -> None:
        self.places, self.committer, self.credentials = places, committer, credentials
        asyncio.get_running_loop().set_default_executor(Threads())
        self.pool = Pool()
        self.history = History(committer.journal, committer.history_rows, committer.clock)
        self.attachments = Attachments(places)
        self.setups = Setups(committer.journal, committer.history_rows)
        self.transport = Transport(credentials, Routes(), 0)
        self.catalog = Catalog(self.transport, committer.clock)
        self.settings = LiveSettings(places.config, read, self._apply)
        self.resources = TreeResources(committer, places, self.pool, self._run_setup)
        self.processes = AgentProcesses(committer, places, self.resources.checkpoints.recorder)
        self.commands = Commands(places, self.resources.folders, self.settings)
        checks = Checks(committer, self.commands, self.secrets_of)
        self.merges = MergeQueue(committer, places, self.resources, self.commands, checks)
        self.finisher = Finisher(committer, self.resources, self.processes, checks, self.merges)
        self.pruner = Pruner(committer, places, self.settings, self.resources.checkpoints, self.attachments)
        self.leases = Leases(committer)

    def _apply(self, settings: Settings) -> None:
        self.committer.registry.day.limit = settings.daily_usd
        self.transport.configure(settings.routes(), settings.stall_timeout)

    def secrets_of(self, tree: Tree, agent: AgentRecord) -> AgentSecrets:
        """A child can be shown what its ancestors have, and a worktree what the checkout that it came from has."""
        family = list(tree.ancestry(agent))
        workspaces = [*(kin.cwd for kin in family), *(kin.worktree.repository for kin in family if kin.worktree)]
        return self.secrets_for(tree.record.grants, *workspaces)

    def secrets_for(self, grants: Grants, *workspaces: str) -> AgentSecrets:
        return AgentSecrets(self.places, self.settings, self.credentials, grants, list(workspaces))

    async def _run_setup(self, tree: Tree, agent: AgentRecord, text: str, timeout: float) -> ToolResult:
        secrets = self.secrets_of(tree, agent)
        return await self.commands.run_apart(tree, agent, text, timeout, lambda _: secrets.refresh(scan=True))

    def recover(self) -> None:
        """Call this when the stored trees are in memory, to deal with what a crash has left outside the journal."""
        self.leases.recover()
        self.merges.recover()
        self.resources.clean_up_after_crash()
        self.pruner.apply_retention()

    async def close(self) -> None:
        await self.committer.background.close(grace=_LAST_WORK_SECONDS)
        await asyncio.gather(self.resources.close(), self.transport.close(), self.pool.close())
        self.committer.syncer.sync()
        self.committer.syncer.close()
