"""The folders that commands need, and when they are removed."""

import asyncio
import os
import shutil
from contextlib import suppress

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree, Uncommitted
from fleetd.runtime.committer import Committer
from fleetd.runtime.places import Places
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.sandbox import tracked_hooks
from fleetd.workspace.sandbox.scratch import restore_after_crash


class ScratchFolders:
    """The folders that commands need while they run: one for each live agent, and one for each tree's present turn."""

    def __init__(self, committer: Committer, places: Places) -> None:
        self._committer, self._places = committer, places
        self._agents: set[str] = set()
        self._turns: set[str] = set()
        committer.on_change.append(self._changed)

    def of_agent(self, agent: AgentRecord) -> str:
        self._agents.add(agent.id)
        return self._places.state_path("scratch", agent.id)

    def of_turn(self, tree: Tree) -> str:
        """A folder for what a tree's commands note about the present turn. It outlasts a restart."""
        self._turns.add(tree.id)
        return self._places.state_path("turns", tree.id)

    def _changed(self, tree: Tree, changes: Uncommitted) -> None:
        for agent in changes.agents.values():
            if agent.id in self._agents and not agent.live and agent.id not in tree.working:
                self._remove_agents(agent.id)
        if tree.id in self._turns and tree.at_rest:
            self._remove_turns(tree.id)

    def clean_up_after_crash(self) -> None:
        registry = self._committer.registry
        with suppress(FileNotFoundError):
            for id in os.listdir(self._places.state_path("scratch")):
                self._agents.add(id)
                restore_after_crash(self._places.state_path("scratch", id))
                tracked_hooks.settle_after_crash(self._places.state_path("scratch", id))
                if not ((agent := registry.agents.get(id)) and agent.live):
                    self._remove_agents(id)
        with suppress(FileNotFoundError):
            for id in os.listdir(self._places.state_path("turns")):
                self._turns.add(id)
                if id not in registry.trees or registry.trees[id].at_rest:
                    self._remove_turns(id)

    def _remove_turns(self, tree: str) -> None:
        self._turns.discard(tree)
        shutil.rmtree(self._places.state_path("turns", tree), ignore_errors=True)

    def _remove_agents(self, agent: str) -> None:
        """The folder is moved first, so that an agent which is revived at once gets a new one."""
        self._agents.discard(agent)
        with suppress(OSError):
            old = self._places.state_path("scratch", f"old-{os.urandom(8).hex()}")
            os.rename(self._places.state_path("scratch", agent), old)
            self._committer.background.start(asyncio.to_thread(remove_tree, old))
