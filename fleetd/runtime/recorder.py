"""Scanning a workspace before and after each command or write, so that undo knows which changes are the run's."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from fleetd.fleet import holdings
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import Activity
from fleetd.runtime.committer import Committer
from fleetd.runtime.places import Places
from fleetd.workspace.git.surroundings import repository_of
from fleetd.workspace.paths.gitpaths import git_folders, project_top
from fleetd.workspace.paths.names import within
from fleetd.workspace.process.pool import Pool
from fleetd.workspace.snapshots import recording
from fleetd.workspace.snapshots.recording import ScanContext
from fleetd.workspace.snapshots.watching import FolderWatcher

_SECOND = 10**9


class _Pending(Struct):
    """An activity that no scan has accounted for yet, and those of others that overlapped it in time and place."""

    tree: str
    activity: Activity
    overlapping: list[Activity] = []


class Recorder:
    """Callers hold the tree's lock. A turn is first scanned at its first write, so reading costs no scan."""

    def __init__(self, committer: Committer, places: Places, pool: Pool) -> None:
        self._committer, self._places, self._pool = committer, places, pool
        self._store = self._places.state_path("snapshots")
        self._watcher = FolderWatcher()
        self._pending: dict[int, _Pending] = {}
        self._companies: dict[str, list[Activity]] = {}
        self._reaches: dict[tuple[str, str], dict[tuple[str, bool], list[bytes]]] = {}
        if self._watcher.queue is not None:
            self._pool.shared.append(self._watcher.queue)

    def recover(self, tree: Tree) -> None:
        """A command's supervising process outlives the daemon, and notes when the command was gone."""
        for activity in tree.record.activities:
            if activity.end is None:
                end = activity.start + _SECOND
                with suppress(OSError):
                    stopped = os.stat(self._places.state_path("scratch", activity.agent, "stopped")).st_mtime_ns
                    end = stopped if stopped >= activity.start else end
                holdings.end_activity(tree, activity, end)
            holdings.mark_late([activity])
            self._note_overlapping(tree, activity)

    async def begin(self, tree: Tree, activity: Activity) -> None:
        """First record what others have changed. The caller commits, and syncs before the activity has any effect."""
        await self._catch_up(tree, activity.root, os.fsdecode(activity.reach[0]) if activity.command is None else None)
        self._start(tree, activity)

    async def begin_command(self, tree: Tree, agent: AgentRecord, text: str, *, sandboxed: bool) -> None:
        """`begin` for a command, whose reach is worked out again only after something of git's has changed."""
        await self._catch_up(tree, agent.root, None)
        place = (agent.cwd if sandboxed else agent.root, sandboxed)
        known = self._reaches.setdefault((tree.id, agent.root), {})
        if (reach := known.get(place)) is None:
            reach = await asyncio.to_thread(reach_of, place[0], sandboxed=sandboxed)
            await self.scan(tree, agent.root)
            known[place] = reach
        self._start(tree, Activity(agent.id, agent.root, reach, text, 0))

    async def _catch_up(self, tree: Tree, root: str, file: str | None) -> None:
        if root not in tree.record.snapshots:
            await self.scan(tree, root)  # This can take long, so the next scan finds what changed meanwhile.
        await self.scan(tree, root, file)

    def is_local(self, tree: Tree, root: str) -> bool:
        """Whether the workspace is known to be on a disk of this machine's, where to look at a file does not block."""
        return self._watcher.covers((tree.id, root), root)

    def _start(self, tree: Tree, activity: Activity) -> None:
        holdings.begin_activity(tree, activity, time.time_ns())
        self._note_overlapping(tree, activity)
        self.follow_processes(tree)

    def follow_processes(self, tree: Tree) -> None:
        """Keep an activity open in each recorded folder while jobs or leftover processes can change it.

        It needs no lock and no scan, because a file's own time shows whether it changed within the activity.
        """
        agents = () if tree.at_rest else map(tree.agents.__getitem__, tree.with_shell)
        wanted = {
            agent.root: agent.id
            for agent in agents
            if agent.root in tree.record.snapshots
            and (agent.jobs or agent.has_leftovers or agent.id in tree.ending_processes)
        }
        for activity in tree.record.activities:
            if activity.is_background and activity.end is None and not wanted.pop(activity.root, None):
                holdings.end_activity(tree, activity, time.time_ns())
        for root, agent in wanted.items():
            activity = Activity(agent, root, reach_of(root, sandboxed=False), "", 0, is_background=True)
            holdings.begin_activity(tree, activity, time.time_ns())
            self._note_overlapping(tree, activity)

    @contextmanager
    def company_of(self, agent: str) -> Iterator[tuple[Activity | None, list[Activity]]]:
        """The agent's running command, and a list that gathers the commands and writes of other agents meanwhile."""
        running = [each.activity for each in self._pending.values() if each.activity.end is None]
        running = [each for each in running if not each.is_background]
        self._companies[agent] = [each for each in running if each.agent != agent]
        try:
            yield next((each for each in running if each.agent == agent), None), self._companies[agent]
        finally:
            del self._companies[agent]

    def _note_overlapping(self, tree: Tree, activity: Activity) -> None:
        ours = _Pending(tree.id, activity)
        for agent, others in self._companies.items():
            others += [activity] * (activity.agent != agent and not activity.is_background)
        for theirs in self._pending.values():
            if (theirs.tree, theirs.activity.root) != (tree.id, activity.root) and _overlap(activity, theirs.activity):
                ours.overlapping += [] if theirs.activity.is_background else [theirs.activity]
                if not activity.is_background and (theirs.activity.end is None or activity.is_late):
                    theirs.overlapping.append(activity)
        self._pending[id(activity)] = ours

    async def scan(self, tree: Tree, root: str, file: str | None = None) -> None:
        """Bring the recording up to date. If this fails, the activities stay, and a later scan accounts for them."""
        record, key = tree.record, (tree.id, root)
        ours = [activity for activity in record.activities if activity.root == root]
        over = [activity for activity in ours if activity.end is not None]
        holdings.mark_late(activity for activity in over if activity.end and time.time_ns() > activity.end + _SECOND)
        if file and self._watcher.covers(key, os.path.dirname(file)):
            file = None
        watches, added = self._watcher.begin_scan(key), dict[str, int | None]()
        if watches.changed != {} or file:
            if watches.changed is None or any(b".git" in (names or (b".git",)) for names in watches.changed.values()):
                self._reaches.pop(key, None)
            overlapping = {id(other): other for activity in ours for other in self._pending[id(activity)].overlapping}
            arguments = (record.snapshots.get(root), watches, ScanContext(ours, list(overlapping.values()), file))
            try:
                latest, added = await self._pool.call(
                    recording.observe, self._store, self._places.workspace(root), *arguments, timeout=None
                )
            except BaseException:
                holdings.mark_late(over)
                if root not in record.snapshots:
                    self._watcher.forget(key)
                raise
            holdings.set_recording(tree, root, latest)
        self._watcher.end_scan(key, added)
        if watches.changed != {} or file or over:
            self._drop(tree, over)

    def stop(self, tree: Tree, root: str) -> None:
        """The turn is over in this workspace."""
        self._watcher.forget((tree.id, root))
        self._reaches.pop((tree.id, root), None)
        holdings.end_recording(tree, root)
        self._drop(tree, [activity for activity in tree.record.activities if activity.root == root])

    def _drop(self, tree: Tree, over: list[Activity]) -> None:
        holdings.drop_activities(tree, over)
        for activity in over:
            del self._pending[id(activity)]
        self._committer.commit(tree)


def reach_of(folder: str, *, sandboxed: bool) -> list[bytes]:
    """The folder, and its repository's git folder if a command there can commit."""
    top = repository_of(folder) if sandboxed else project_top(folder)
    places = [folder, git_folders(top)[1]] if top else [folder]
    return list(map(os.fsencode, places))


def _overlap(one: Activity, other: Activity) -> bool:
    places = ((os.fsdecode(a), os.fsdecode(b)) for a in one.reach for b in other.reach)
    return any(within(a, b) or within(b, a) for a, b in places)
