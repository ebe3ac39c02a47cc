"""A recorded turn without a daemon, and pictures of a repository to compare before and after an undo."""

import os
import subprocess
import time
from contextlib import contextmanager

from fleetd.fleet.tree_records import Activity
from fleetd.workspace.snapshots import recording, report, undo
from fleetd.workspace.snapshots.watching import FolderWatcher
from tests.support.folders import git, picture
from tests.support.waiting import SECONDS


class Turn:
    """What changes inside `command` or `tool` is the run's."""

    def __init__(self, store, ws):
        self.store, self.ws, self.id = store, ws, None
        self._watcher = FolderWatcher()
        self.scan()

    def scan(self, ours=(), theirs=(), file=None):
        watches, context = self._watcher.begin_scan("key"), recording.ScanContext(list(ours), list(theirs), file)
        self.id, added = recording.observe(self.store, self.ws, self.id, watches, context)
        self._watcher.end_scan("key", added)
        return added

    def activity(self, command, path=""):
        place = os.path.join(self.ws.root, path).rstrip("/")
        return Activity("a1", self.ws.root, [os.fsencode(place)], command, time.time_ns())

    @contextmanager
    def command(self, text="", theirs=()):
        self.scan()
        activity = self.activity(text)
        yield
        activity.end = time.time_ns()
        self.scan([activity], theirs)

    @contextmanager
    def tool(self, path):
        self.scan(file=os.path.join(self.ws.root, path))
        activity = self.activity(None, path)
        yield
        self.scan([activity])

    def shell(self, text):
        with self.command(text):
            shell(self.ws.root, text)
        return self

    def finish(self):
        self.scan()
        self.id, self.has_changes = recording.finish(self.store, self.id)
        self.close()
        return self

    def close(self):
        if self._watcher.queue is not None:
            os.close(self._watcher.queue)
            self._watcher.queue = None

    def diff(self):
        return report.diff(self.store, self.id, True)

    def undo(self, *paths, **choices):
        if paths:
            self.id = undo.save_named(self.store, self.id, list(paths))
        self.id, changes = undo.undo(self.store, self.id, undo.Choice(list(paths), **choices))
        return changes


IDENTITY = {
    f"GIT_{role}_{part}": "test@example.invalid" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")
}


def shell(root, text, check=True):
    done = subprocess.run(
        ["bash", "-ec", text], cwd=root, env=os.environ | IDENTITY, capture_output=True, text=True, timeout=SECONDS
    )
    assert done.returncode == 0 or not check, done.stderr
    return done.stdout.strip()


def kinds(listed):
    return {change.path: change.kind for change in listed}


def reasons(changes):
    return {item.path: item.reason for item in changes.left_alone}


def files_of(root):
    """The picture of a working tree, without git's own files."""
    return {path: state for path, state in picture(root).items() if ".git" not in path.split("/")}


def git_picture(root):
    """HEAD, each ref, the stash and each entry of the index."""
    found = dict(line.split() for line in git(root, "for-each-ref", "--format=%(refname) %(objectname)").splitlines())
    found.pop("refs/stash", None)
    found["stash"] = git(root, "stash", "list", "--format=%H %gs")
    found["HEAD"] = git(root, "branch", "--show-current") or git(root, "rev-parse", "HEAD")
    for line in git(root, "ls-files", "--stage", "-v").splitlines():
        about, _, path = line.partition("\t")
        found[f"index/{path}"] = found.get(f"index/{path}", "") + about
    return found
