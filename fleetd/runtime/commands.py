"""The one place where a command gets what its agent and its tree are granted."""

import os
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol.agents import Access
from fleetd.runtime.allow_lists import allow_list
from fleetd.runtime.own_commands import run_and_discard
from fleetd.runtime.places import Places
from fleetd.runtime.scratch_folders import ScratchFolders
from fleetd.runtime.settings import LiveSettings
from fleetd.runtime.workspaces import workspace_of
from fleetd.workspace.network.routes import AllowList
from fleetd.workspace.process import cgroups
from fleetd.workspace.process.cgroups import Cgroup
from fleetd.workspace.ready.layers import supplies_of
from fleetd.workspace.results import ToolResult
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.machine_limits import MachineLimits
from fleetd.workspace.secrets.masking import Secrets


class Commands:
    def __init__(self, places: Places, folders: ScratchFolders, settings: LiveSettings) -> None:
        self._places, self._folders, self._settings = places, folders, settings
        self._cgroup = cgroups.take_over()
        self._limits: WeakValueDictionary[str, MachineLimits] = WeakValueDictionary()

    def of_agent(self, tree: Tree, agent: AgentRecord, text: str, timeout: float) -> Command:
        """A sandboxed command in the agent's workspace, with its /tmp, its home and its socket."""
        command = self._places.command(agent.id, agent.cwd, text, tree.record.grants.env, timeout)
        command.passed = tree.record.grants.passed
        command.scratch, command.turn = self._folders.of_agent(agent), self._folders.of_turn(tree)
        command.writable = agent.access is Access.WRITE
        command.workspace = workspace_of(self._places, tree, agent)
        command.env = command.env | supplies_of(command.workspace).env
        command.more_caches = tuple(self._settings.now.caches)
        command.hosts = allow_list(tree)
        command.limits = self._limits_of(tree)
        return command

    def _limits_of(self, tree: Tree) -> MachineLimits:
        """They last for as long as a command or a sandbox of the tree refers to them."""
        cgroup = Cgroup(self._cgroup / f"tree-{tree.id}") if self._cgroup else None
        return self._limits.setdefault(tree.id, MachineLimits(tree.record.limits, cgroup))

    def apart(self, tree: Tree, agent: AgentRecord, text: str, timeout: float) -> Command:
        """A command with the agent's grants and no socket. The caller must remove its scratch folder."""
        command, name = self.of_agent(tree, agent, text, timeout), f"fleetd-{os.urandom(8).hex()}"
        command.scratch, command.socket = self._places.state_path("scratch", name), self._places.socket_of(name)
        return command

    async def run_apart(
        self,
        tree: Tree,
        agent: AgentRecord,
        text: str,
        timeout: float,
        secrets: Callable[[str], Awaitable[Secrets]] | None = None,
        *,
        is_trial: bool = False,
    ) -> ToolResult:
        """Run a command with the agent's grants, but in a sandbox of its own: a fresh home and /tmp, and no socket.

        `is_error` is false only if it exited with 0, and the text ends with its exit status. No process is left.
        A trial can change nothing, and reaches no host.
        """
        command = self.apart(tree, agent, text, timeout)
        command.secrets = secrets
        if is_trial:
            command.writable, command.hosts = False, AllowList(list, {}, [])
        return await run_and_discard(command)
