"""Hooks and config files that a repository tracks, which git must change when it changes branches.

A command gets a private copy of a tracked hooks folder, so its git works as usual. A single protected file cannot be
swapped like that: it stays read-only, and the index shows what git meant to put there. Afterwards fleetd carries a
change over to the real file if it comes from a commit that is older than the turn, and reports any other.
"""

import os
import shutil
import tempfile
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct

from fleetd.protocol.errors import FleetError
from fleetd.workspace.git import hook_versions as versions
from fleetd.workspace.git.runner import Git
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.atomic import closing_descriptor, fill, staging
from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.paths.confine import open_folder
from fleetd.workspace.paths.gitpaths import belongs, git_folders, in_dot_git, repositories_above
from fleetd.workspace.paths.locks import lock_for
from fleetd.workspace.paths.names import prefix_of, some, within
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.mounts import MountKind, Mounts

_PREFIX, _PLAN = "hooks-", "plan"
_MOST_FILES, _MOST_BYTES = 500, 16 << 20
_NEW = (
    "commands may not change git's hooks or configuration, and this version of {} is in no commit from before this "
    "turn. The owner's checkout keeps what it had. Tell the owner"
)
_EDITED = "the owner has an uncommitted change to {}, so their checkout keeps it. Tell the owner"
_AHEAD = "; until they run `git restore` on it, their `git commit -a` would revert what git now has"
_REVERTED = (
    "git could not change the read-only {}, and a commit of this command then reverted it on this branch. "
    "Drop that commit, and change branches in a command of its own"
)


class _Kept(Struct, frozen=True):
    """A hook that stayed at `version` while git's index moved on. Commands see the index's, so none commits this."""

    version: str
    is_edited: bool


class _Plan(Struct, kw_only=True):
    """One working tree's protected `paths` as a command began. `copies` maps folders among them to their copies."""

    top: str
    paths: list[str]
    turn: str
    kept_file: str
    runs_git: bool
    head: str
    committed: dict[str, str]
    staged: dict[str, str]
    real: dict[str, str] = {}
    shown: dict[str, str] = {}
    copies: dict[str, str] = {}

    def copy_of(self, path: str) -> str | None:
        return next((copy + path.removeprefix(name) for name, copy in self.copies.items() if within(path, name)), None)


def runs_git(command: Command) -> bool:
    return "git" in command.text


def prepare(mounts: Mounts, command: Command, protected: list[str]) -> list[str]:
    """Mount the copies for these real paths. Returns a folder for each working tree, to pass to `settle`. Blocks."""
    by_top = defaultdict(list)
    for real in sorted(real for real in protected if not in_dot_git(real) and versions.is_text(real)):
        if top := next(repositories_above(os.path.dirname(real)), None):
            by_top[top].append(real)
    folders = []
    for top, reals in by_top.items():
        own, common = git_folders(top)
        if command.turn is None or not mounts.can_change(own) or not belongs(top, own, common):
            continue
        reals = [real for real in dict.fromkeys(reals) if mounts.can_change(real) and real != command.workspace.root]
        outermost = [real for real in reals if not any(within(real, other) for other in reals if other != real)]
        paths = [prefix_of(real, top).rstrip("/") for real in outermost]
        kept_file = os.path.join(os.path.dirname(command.caches), "hooks", versions.name_for(top))
        if paths:
            _depend_on_all(kept_file, f"{own}/HEAD", f"{own}/index", *outermost)
            for folder in (own, f"{own}/reftable"):  # Git makes a lock file there before it moves HEAD.
                lookups.depend_on_names(folder)
        with suppress(FleetError):  # In a repository that git cannot read, the paths are simply read-only.
            git = Git(own, top)
            old = versions.past(git, common, command.turn, paths).versions["\0".join(paths)]
            if paths and (head := versions.head(git)):
                committed, staged = versions.in_commit(git, head, paths), versions.in_index(git, paths)
                plan = _Plan(
                    top=top, paths=paths, turn=command.turn, kept_file=kept_file, head=head, committed=committed,
                    staged=staged, runs_git=runs_git(command),
                )  # fmt: skip
                if tracked := {*staged, *(entry.split(" ", 2)[2] for entry in old)}:
                    folders.append(tempfile.mkdtemp(prefix=_PREFIX, dir=lookups.realpath(command.scratch)))
                    _mount(mounts, git, plan, tracked, folders[-1])
                    lookups.catch_up()
                    _depend_on_all(folders[-1])
    return folders


def _depend_on_all(*paths: str) -> None:
    ahead = list(paths)
    for path in islice(ahead, 2 * _MOST_FILES):
        lookups.depend_on_content(path)
        ahead += (entry.path for entry in lookups.entries(path))
    if len(ahead) > 2 * _MOST_FILES:
        lookups.depend_on_unknown()


def _mount(mounts: Mounts, git: Git, plan: _Plan, tracked: set[str], folder: str) -> None:
    for name in plan.paths:
        real, copy = f"{plan.top}/{name}", f"{folder}/tree/{name}"
        if any(path.startswith(f"{name}/") for path in tracked) and not mounts.has_mounts_below(real):
            try:
                os.close(open_folder(real, create=True))
                if _is_small(real):
                    plan.copies[name] = shutil.copytree(real, copy, symlinks=True)
                    mounts.pin_folders_above(real)
                    mounts.put(real, MountKind.OWN_WRITE, copy)
            except OSError:
                pass  # It stays read-only.
        if name in plan.copies or any(within(path, name) for path in tracked):
            plan.real |= versions.on_disk(plan.copies.get(name, real), name, plan.head)
    plan.shown = dict(plan.real)
    for number, path in enumerate(_still_kept(plan, plan.real, plan.staged)):
        version, place = plan.staged.get(path, ""), plan.copy_of(path)
        if place and not version:
            os.unlink(place)
        elif version.startswith("100") and (place or path in plan.real):
            _write(place or f"{folder}/kept-{number}", version, versions.content(git, version))
            if not place:
                mounts.pin_folders_above(f"{plan.top}/{path}")
                mounts.put(f"{plan.top}/{path}", MountKind.OWN_READ, f"{folder}/kept-{number}")
        else:
            continue
        plan.shown[path] = version
    Path(folder, _PLAN).write_bytes(msgspec.json.encode(plan))
    _refresh_index(plan, f"{folder}/tree", plan.staged)


def _refresh_index(plan: _Plan, tree: str, staged: dict[str, str]) -> None:
    """The index holds each file's inode, and commands such as `git merge --abort` take a new one for an edit."""
    if plan.runs_git and (copied := [path for path in staged if plan.copy_of(path)]):
        with suppress(FleetError):
            Git(git_folders(plan.top)[0], tree)("add", "--refresh", "--", *copied)


def _is_small(folder: str) -> bool:
    found = list(islice(Path(folder).rglob("*"), _MOST_FILES + 1))
    return len(found) <= _MOST_FILES and sum(path.lstat().st_size for path in found) <= _MOST_BYTES


def _all_kept(plan: _Plan) -> dict[str, _Kept]:
    try:
        return msgspec.json.decode(Path(plan.kept_file).read_bytes(), type=dict[str, _Kept])
    except (OSError, msgspec.DecodeError):
        return {}


def _save_kept(file: Path, kept: dict[str, _Kept]) -> None:
    if kept:
        file.parent.mkdir(0o700, exist_ok=True)
        file.write_bytes(msgspec.json.encode(kept))
    else:
        file.unlink()


def _still_kept(plan: _Plan, real: dict[str, str], staged: dict[str, str]) -> dict[str, _Kept]:
    """The kept hooks that the person has not changed since, and that still differ from git's index."""
    return {
        path: kept
        for path, kept in _all_kept(plan).items()
        if real.get(path, "") == kept.version != staged.get(path, "")
    }


def settle(folder: str) -> list[str]:
    """Call this once the command's processes are gone. Returns what the model must be told. Blocks."""
    try:
        plan = msgspec.json.decode(Path(folder, _PLAN).read_bytes(), type=_Plan)
        own, common = git_folders(plan.top)
        if not belongs(plan.top, own, common):
            return []
        with lock_for("settle hooks", common):
            return _Settlement(plan, Git(own, plan.top), common).run()
    except (FleetError, OSError, msgspec.DecodeError) as error:
        return [f"git's tracked hooks may not match the branch ({error}). Check `git status` before you commit"]
    finally:
        with suppress(OSError):
            remove_tree(folder)


def settle_after_crash(scratch: str) -> None:
    for folder in Path(scratch).glob(f"{_PREFIX}*"):
        settle(str(folder))


class _Settlement:
    def __init__(self, plan: _Plan, git: Git, common: str) -> None:
        self._plan, self._git = plan, git
        self._past = versions.past(git, common, plan.turn, plan.paths)
        self._old = self._past.versions["\0".join(plan.paths)]
        self._head, self._staged = versions.head(git), versions.in_index(git, plan.paths)

    def run(self) -> list[str]:
        plan, problems = self._plan, defaultdict(list)
        before, kept = _still_kept(plan, plan.real, plan.staged), _still_kept(plan, plan.real, self._staged)
        for path, wanted in sorted(self._wanted().items()):
            now = versions.read(f"{plan.top}/{path}", plan.head)[0]
            kept.pop(path, None)
            if wanted == now:
                continue
            is_edited = now != plan.real.get(path, "") or (
                before[path].is_edited if path in before else self._is_edit(path)
            )
            if not is_edited and self._carry_over(path, wanted):
                continue
            if self._staged.get(path, "") == wanted != versions.UNKNOWN:
                kept[path] = _Kept(now, is_edited)
            is_theirs = is_edited and bool(now) and (path in plan.staged or path in self._staged)
            problems[(_EDITED if is_theirs else _NEW) + _AHEAD * (path in kept)].append(path)
        _refresh_index(plan, plan.top, self._staged)
        if reverted := self._reverted():
            problems[_REVERTED] = reverted
        if kept != _all_kept(plan):
            _save_kept(Path(plan.kept_file), kept)
        return [text.format(some(paths)) for text, paths in problems.items()]

    def _wanted(self) -> dict[str, str]:
        """The version that the command gave each file that it changed, or tried to."""
        plan, copied = self._plan, dict[str, str]()
        for name, copy in plan.copies.items():
            copied |= versions.on_disk(copy, name, plan.head)
        wanted = {}
        for path in {*plan.shown, *copied, *plan.staged, *self._staged}:
            if plan.copy_of(path):
                if (version := copied.get(path, "")) != plan.shown.get(path, ""):
                    wanted[path] = version
            elif (version := self._staged.get(path, "")) != plan.staged.get(path, "") and self._is_checkout(
                path, version
            ):
                wanted[path] = version
        return wanted

    def _is_checkout(self, path: str, version: str) -> bool:
        """`git reset`, `git restore --staged` and `git rm --cached` change the index and mean to leave the file."""
        if self._head == self._plan.head:
            return version not in ("", self._plan.committed.get(path))
        last = self._git("log", "--walk-reflogs", "-1", "--no-show-signature", "--format=%gs", "HEAD", "--")
        return not last.startswith("reset:")

    def _is_edit(self, path: str) -> bool:
        """Whether the real file held something of the person's that git could not bring back."""
        plan, version = self._plan, self._plan.real.get(path, "")
        if version == plan.committed.get(path, ""):
            return False
        return version != plan.staged.get(path, "") or (bool(version) and f"{version} {path}" not in self._old)

    def _carry_over(self, path: str, wanted: str) -> bool:
        """A link is never carried over, since it could lead to a file that this turn wrote."""
        plan, real = self._plan, f"{self._plan.top}/{path}"
        if not wanted and path not in self._staged and self._was_absent(path):
            with closing_descriptor(open_folder(os.path.dirname(real))) as folder:
                os.unlink(os.path.basename(real), dir_fd=folder)
            return True
        if not wanted.startswith("100") or f"{wanted} {path}" not in self._old:
            return False
        copy = plan.copy_of(path)
        data = versions.read(copy, plan.head)[1] if copy else versions.content(self._git, wanted)
        if versions.version_of(wanted.split()[0], data, plan.head) != wanted:
            return False
        _write(real, wanted, data)
        return True

    def _was_absent(self, path: str) -> bool:
        """Whether a hook is missing from one of the last commits that led to HEAD before this turn."""
        ends = [commit for commit in (self._head, versions.head(self._git, "MERGE_HEAD")) if commit]
        listed = self._new_commits(ends, "--boundary")
        bases = {commit[1:] for commit in listed if commit.startswith("-")} | {*ends} - {*listed}
        return any(not versions.in_commit(self._git, base, [path]) for base in bases)

    def _reverted(self) -> list[str]:
        """The read-only files that a switch failed to change, and that the same command went on to commit."""
        plan = self._plan
        if self._head in ("", plan.head):
            return []
        same = (path for path, was in plan.committed.items() if was == plan.shown.get(path) == self._staged.get(path))
        return [
            path
            for path in same
            if not plan.copy_of(path) and self._new_commits([self._head], f"^{plan.head}", "--", path)
        ]

    def _new_commits(self, ends: list[str], *options: str) -> list[str]:
        asked = versions.revisions(ends, but=self._past.tips)
        return self._git("rev-list", "--ignore-missing", "--stdin", *options, stdin=asked).split()


def _write(real: str, version: str, data: bytes) -> None:
    parent, name = os.path.split(real)
    with closing_descriptor(open_folder(parent, create=True)) as folder, staging(folder) as staged:
        fill(folder, staged, data, 0o755 if version.startswith("100755") else 0o644)
        os.rename(staged, name, src_dir_fd=folder, dst_dir_fd=folder)
