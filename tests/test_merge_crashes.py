"""kill -9 at each point of a check and a merge: around every commit of the journal, run of git and written file."""

import asyncio
import inspect
import os
import threading
from functools import partial
from pathlib import Path

import pytest

from fleetd.runtime.committer import Committer
from fleetd.store.journal import Journal
from fleetd.workspace.git.runner import Git
from tests.support.backlog import Backlog, despite_kills
from tests.support.commands import need_sandbox
from tests.support.forked import Forked, kill

MERGING = (
    "finisher", "checks", "merge_queue", "landing", "worktree_versions", "applying", "committing", "archive",
    "unmerged",
)  # fmt: skip


def place():
    """The lines of the merging code that led to this call."""
    frame, lines = inspect.currentframe(), []
    while frame := frame.f_back:
        if (name := Path(frame.f_code.co_filename).stem) in MERGING:
            lines.append(f"{name}:{frame.f_lineno}")
    return "<".join(lines[:2])


def die_at_each_new_point(kinds, record):
    """This runs in the daemon. `record` lists the points at which an earlier daemon died."""
    known, unsaved, lock = set(record.read_text().splitlines()), [], threading.Lock()

    def reach(moment, places):
        with lock:
            for point in (f"{moment} {each}" for each in places if each):
                if moment in kinds and point not in known:
                    with record.open("a") as file:
                        print(point, file=file)
                    kill(os.getpid(), with_children=True)

    def watch(owner, name, label, places):
        original = getattr(owner, name)

        def watched(*args, **kwargs):
            reach(f"before {label}", here := places())
            result = original(*args, **kwargs)
            reach(f"after {label}", here)
            return result

        setattr(owner, name, watched)

    def take_unsaved():
        taken, unsaved[:] = unsaved[:], []
        return taken

    commit = Committer.commit
    Committer.commit = lambda self, tree: (unsaved.append(place()), commit(self, tree))
    watch(Journal, "commit", "commit", take_unsaved)
    watch(Git, "__call__", "git", lambda: [place()])
    watch(os, "rename", "write", lambda: [place()])


@pytest.fixture
async def forked(tmp_path, model):
    await need_sandbox()
    fleet = Forked(tmp_path, model)
    yield fleet
    fleet.kill(with_children=True)


@pytest.mark.timeout(720)  # It takes 40 seconds on a busy machine, which is too near to the usual limit.
@pytest.mark.parametrize("kinds", ["before commit", "after commit", "after git", "before write, after write"])
async def test_no_merge_is_lost_doubled_or_half_applied(forked, kinds):
    (record := forked.root / "points").touch()

    async def restart_for_ever():
        while True:
            forked.start(partial(die_at_each_new_point, kinds, record))
            while forked.process.is_alive():
                await asyncio.sleep(0.01)
            assert forked.process.exitcode == -9, forked.log

    async with asyncio.TaskGroup() as group:
        restarting = group.create_task(restart_for_ever())
        backlog = Backlog(forked, "project", commits=True)
        await despite_kills(backlog.finish)
        await despite_kills(backlog.audit)
        restarting.cancel()
    assert backlog.sent_back == {"conflicts", "check failed"}
    assert ("landing" if "commit" in kinds else "applying") in record.read_text()
    assert "Traceback" not in forked.log


def die_with_git_holding(lock, arguments):
    """As if git had been killed with the daemon, after it had taken the lock."""
    call = Git.__call__

    def dying(self, *given, **more):
        if given[: len(arguments)] == arguments:
            lock.touch()
            kill(os.getpid(), with_children=True)
        return call(self, *given, **more)

    Git.__call__ = dying


@pytest.mark.parametrize(
    ("lock", "command"),
    [
        ("refs/heads/main.lock", "update-ref -m"),
        ("index.lock", "reset --quiet"),
        ("packed-refs.lock", "branch --delete"),
    ],
)
async def test_a_lock_that_fleetds_own_git_left_is_removed(forked, lock, command):
    backlog = Backlog(forked, "project", commits=True)
    forked.start(partial(die_with_git_holding, backlog.folder / ".git" / lock, tuple(command.split())))
    async with asyncio.TaskGroup() as group:
        group.create_task(despite_kills(backlog.finish))
        await asyncio.to_thread(forked.process.join, 60)
        assert forked.process.exitcode == -9
        forked.start()
    await backlog.audit()
