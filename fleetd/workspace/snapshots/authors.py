"""Who made a change: the run, someone else, or one of the two. And what a series of changes to one path adds up to."""

import os
import re
from contextlib import suppress
from functools import cached_property
from itertools import groupby

from msgspec.structs import replace

from fleetd.fleet.tree_records import Activity
from fleetd.protocol.errors import FleetError
from fleetd.workspace.git.runner import Git
from fleetd.workspace.paths.names import within
from fleetd.workspace.snapshots.git_state import checkouts
from fleetd.workspace.snapshots.records import INDEX, STASH, Author, Change, Zone, same

# A file's times come from a clock that lags the real one by up to a tick of the kernel's timer.
_TICK = 10_000_000
_FLEETD_BRANCHES = (b"refs/heads/fleetd/", b"refs/heads/fleetd-agents/")


class _Candidate:
    """An activity that may have made a change."""

    def __init__(self, activity: Activity) -> None:
        self.activity = activity
        self.is_tool = activity.command is None
        self._reach = list(map(os.fsdecode, activity.reach))

    def reaches(self, path: str) -> bool:
        """A file tool changes its file, and makes the folders above it."""
        return any(within(place, path) if self.is_tool else within(path, place) for place in self._reach)

    def ran_between(self, earliest: int, latest: int) -> bool:
        return self.activity.start - _TICK <= latest and (self.activity.end is None or earliest <= self.activity.end)

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"[\w.@+-]+", self.activity.command or ""))

    def mention_depth(self, parts: list[str]) -> int:
        """The depth of the last of a path's parts that is a word of the command, or 0 if none is."""
        return max((depth for depth, part in enumerate(parts, 1) if part in self._words), default=0)


class Attribution:
    """Decides who made each of the changes that one scan found.

    `ours` is what the run has been doing since the scan before. `theirs` is what other trees, and this tree's agents in
    other worktrees, have been doing meanwhile.
    """

    def __init__(self, root: str, ours: list[Activity], theirs: list[Activity]) -> None:
        self._background = [_Candidate(activity) for activity in ours if activity.is_background]
        ours = [activity for activity in ours if not activity.is_background]
        self._root, self._since = root, min((activity.start for activity in ours), default=0)
        self._ours, self._theirs = list(map(_Candidate, ours)), list(map(_Candidate, theirs))
        self._checkouts: dict[bytes, dict[bytes, str]] = {}

    def set_author(self, change: Change) -> None:
        path = os.fsdecode(change.path)
        ours = [each for each in self._ours if each.reaches(path)]
        if any(each.is_tool for each in ours) and change.zone is not Zone.GIT:
            change.zone = Zone.SOURCE  # What a file tool writes is shown, even if git ignores it.
        change.author = self._author(change, path, ours) if ours else self._author_meanwhile(change, path)

    def _author_meanwhile(self, change: Change, path: str) -> Author:
        """No command or tool of the run's could have made the change, but a job or a leftover process may have."""
        running = [each for each in self._background if each.reaches(path)]
        checkout = self._checkout_of(change) if running else None
        if not running or (checkout and not (within(checkout, self._root) or within(self._root, checkout))):
            return Author.OTHER
        if change.name.startswith(_FLEETD_BRANCHES) and not checkout:
            return Author.OTHER
        if change.after is None:
            return Author.UNCERTAIN
        moment = _time_of(change, 0)
        if any(each.is_tool and each.reaches(path) and each.ran_between(moment, moment) for each in self._theirs):
            return Author.OTHER
        return Author.UNCERTAIN if any(each.ran_between(moment, moment) for each in running) else Author.OTHER

    def _author(self, change: Change, path: str, ours: list[_Candidate]) -> Author:
        checkout = self._checkout_of(change)
        if checkout and not (within(checkout, self._root) or within(self._root, checkout)):
            return Author.OTHER
        theirs = [each for each in self._theirs if each.reaches(path)]
        if checkout:  # Git lets no other worktree move the branch that is checked out in this one.
            theirs = [each for each in theirs if within(each.activity.root, checkout)]
        parts = os.fsdecode(change.name).split("/") if change.name else os.path.relpath(path, self._root).split("/")
        if change.name.startswith(STASH):
            parts = ["stash"]
        our_depth = max(each.mention_depth(parts) for each in ours)
        if change.name.startswith(_FLEETD_BRANCHES) and not checkout and not our_depth:
            return Author.OTHER  # fleetd makes and tidies away these branches itself.
        is_late = all(each.activity.is_late for each in ours)
        if not theirs and not is_late:
            return Author.RUN

        # The time of a removal is not kept. Bringing a file back destroys nothing, so in doubt it is the run's.
        latest = _time_of(change, self._since)
        earliest = self._since if change.after is None else latest
        if is_late and change.after is not None and not any(each.ran_between(latest, latest) for each in ours):
            return Author.UNCERTAIN
        if any(each.is_tool for each in ours):
            return Author.RUN
        if tools := [each for each in theirs if each.is_tool and each.ran_between(self._since, latest)]:
            is_as_written = change.after is not None and any(tool.ran_between(latest, latest) for tool in tools)
            return Author.OTHER if is_as_written else Author.UNCERTAIN
        commands = [each for each in theirs if not each.is_tool and each.ran_between(earliest, latest)]
        their_depth = max((each.mention_depth(parts) for each in commands), default=-1)
        if our_depth == their_depth:
            return Author.UNCERTAIN
        return Author.RUN if our_depth > their_depth else Author.OTHER

    def _checkout_of(self, change: Change) -> str | None:
        """The working tree that a change to HEAD, the index or a checked-out branch belongs to."""
        if change.name and not change.name.startswith((b"refs/", STASH)):
            return self._root
        if not change.name.startswith(b"refs/heads/") or not os.path.isdir(change.path + b"/worktrees"):
            return None
        if change.path not in self._checkouts:
            self._checkouts[change.path] = {}
            with suppress(FleetError):
                self._checkouts[change.path] = checkouts(Git(os.fsdecode(change.path)))
        return self._checkouts[change.path].get(change.name)


def is_only_author(ours: Activity, others: list[Activity], path: str) -> bool:
    """Whether a file's change is this command's, and not that of other agents who were at work during it.

    As for undo, of two commands that ran at the time it is the one that names the file.
    """
    parts, moment = os.path.relpath(path, ours.root).split("/"), ours.start
    with suppress(OSError):
        moment = os.lstat(path).st_ctime_ns
    rivals = [each for each in map(_Candidate, others) if each.reaches(path)]
    if any(each.is_tool or each.mention_depth(parts) == len(parts) for each in rivals):
        return False
    depth = _Candidate(ours).mention_depth(parts)
    return all(each.mention_depth(parts) < depth for each in rivals if each.ran_between(moment, moment))


def _time_of(change: Change, since: int) -> int:
    """When it last changed. For what is gone, when the nearest folder above it last gained or lost a name.

    A file that has not changed since then has come with a folder that was moved, and so it has that folder's time.
    """
    file = b"refs/stash" if change.name.startswith(STASH) else change.name
    file = b"index" if file.startswith(INDEX) else file
    if file and file != b"index" and os.path.isdir(change.path + b"/reftable"):
        file = b"reftable/tables.list"
    path = os.path.join(change.path, file) if file else change.path
    is_gone = not os.path.lexists(path)
    while path != b"/":
        with suppress(OSError):
            status = os.lstat(path)
            if is_gone or status.st_ctime_ns >= since - _TICK:
                return status.st_mtime_ns if is_gone else status.st_ctime_ns
        path = os.path.dirname(path)
    return since


def net_change(series: list[Change]) -> Change | None:
    """What the changes to one path or name, oldest first, come to. None if they cancel out.

    Undo takes back only the run's last unbroken stretch of them, so what someone else did before that stays. A change
    that is uncertain is a stretch of its own.
    """
    if len(series) == 1:
        return series[0]
    stretches = [_joined(list(group)) for _, group in groupby(series, lambda change: change.author)]
    # Someone who switched branch and came back, or stashed and popped, has not interrupted the run's changes.
    lasting = [change for change in stretches if change.author is Author.RUN or not _is_nothing(change)]
    stretches = [_joined(list(group)) for _, group in groupby(lasting, lambda change: change.author)]
    ours = [change for change in stretches if change.author is not Author.OTHER and not _is_nothing(change)]
    if not ours:
        others = [change for change in stretches if change.author is Author.OTHER]
        return _joined(others) if others else None
    changed_again = not same(ours[-1].after, series[-1].after)
    return replace(ours[-1], changed_again=changed_again, earliest=[ours[0].before] * (len(ours) > 1))


def _joined(changes: list[Change]) -> Change:
    author = max(change.author for change in changes)
    zone, is_damage = min(change.zone for change in changes), any(change.is_damage for change in changes)
    return replace(changes[0], after=changes[-1].after, author=author, zone=zone, is_damage=is_damage)


def _is_nothing(change: Change) -> bool:
    return same(change.before, change.after)
