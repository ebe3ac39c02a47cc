"""Reading a workspace into a tree of listings, and finding the differences between two such trees."""

import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial

from msgspec.structs import replace

from fleetd.protocol.errors import wrong_state
from fleetd.workspace.paths.atomic import STAGED_PREFIX
from fleetd.workspace.paths.closed_folders import permitted
from fleetd.workspace.paths.confine import Workspace, hidden_within, open_folder
from fleetd.workspace.paths.gitconfig import small_text
from fleetd.workspace.paths.gitpaths import REGENERABLE, belongs, checkout_of, git_folders, has_cache_tag, project_top
from fleetd.workspace.paths.ignore import Rules, rules_of_repository
from fleetd.workspace.paths.names import within
from fleetd.workspace.paths.walk import rules_above
from fleetd.workspace.snapshots.contents import ContentSaver
from fleetd.workspace.snapshots.git_state import tracked_in
from fleetd.workspace.snapshots.records import Change, Gap, Listing, Node, State, Zone, is_folder, same
from fleetd.workspace.snapshots.store import Store
from fleetd.workspace.snapshots.watching import Watches

MOST_FILES = 500_000  # For each of source, ignored files and git's own.
MOST_DEPTH = 200
# The rest of a shared git folder belongs to the main checkout, and a worktree's commands cannot change it.
_SHARED_BY_WORKTREES = {b"objects", b"refs", b"packed-refs", b"reftable", b"logs", b"lfs", b"shallow", b"worktrees"}
_CHANGE_THE_RULES = (b".git", b".gitignore")
_OPEN = nullcontext()


class _LazyRules:
    """A folder's ignore rules. Most scans need none, so they are read when they are first asked for."""

    def __init__(self, read: Callable[[], Rules]) -> None:
        self._read = read
        self._rules: Rules | None = None

    def get(self) -> Rules:
        if self._rules is None:
            self._rules = self._read()
        return self._rules


def _with_ignore_file(above: _LazyRules, folder: str, fd: int) -> Rules:
    return above.get().adding(folder, small_text(".gitignore", fd))


class Scan:
    """One pass over the folders that may have changed. The others keep the listing that they had.

    The first scan of a turn (`is_first`) decides which folders to leave out, and later scans keep to that decision.
    So a command cannot put a folder beyond undo by making it look like a cache. With `keeps_zones`, the ignore rules
    are read only for new names.
    """

    def __init__(
        self, store: Store, ws: Workspace, watches: Watches, saver: ContentSaver, *, keeps_zones: bool = False
    ) -> None:
        self.saver, self._keeps_zones = saver, keeps_zones
        self.git_folders: set[str] = set()
        self.gaps: dict[Gap, list[bytes]] = defaultdict(list)
        self._store, self._ws, self._watches, self._is_first = store, ws, watches, saver.is_first
        self._counts: dict[Zone, int] = defaultdict(int)
        self._linked_file_changed = False

    @cached_property
    def _hidden(self) -> set[str]:
        return set(hidden_within(self._ws))

    @cached_property
    def _shared(self) -> str | None:
        """The git folder that the workspace shares with other worktrees, if it is a linked one."""
        own, common = git_folders(top) if (top := project_top(self._ws.root)) else (None, None)
        return common if own != common else None

    def run(self, old: dict[bytes, State]) -> dict[bytes, State]:
        """The new entries of the workspace, and of its git folder if that lies outside."""
        root = self._ws.root
        tops = {root: Zone.SOURCE} | dict.fromkeys(() if self._is_first else map(os.fsdecode, old), Zone.GIT)
        if self._is_first and (top := project_top(root)):
            own, common = git_folders(top)
            if not within(common, root) and belongs(top, own, common):
                tops[common] = Zone.GIT
        try:
            os.close(open_folder(root))
        except OSError:
            raise wrong_state(f"{root} is gone or cannot be read. Put the folder back, and try again.") from None
        found = {}
        for path, zone in (tops | {root: Zone.SOURCE}).items():
            rules = _LazyRules(partial(rules_above, root, root))
            found[os.fsencode(path)] = self._folder(path, old.get(os.fsencode(path)), zone, rules, 0)
        if self._linked_file_changed and self._watches.changed is not None:
            # The kernel reports a write only in the folder that it was made through, and not for the other names.
            self._watches.changed = None
            return self.run(found)
        return found

    def _folder(self, path: str, old: State, zone: Zone, rules: _LazyRules, depth: int) -> State:
        known = old if isinstance(old, Node) and is_folder(old) else None
        try:
            status = os.lstat(path)
        except OSError:
            return None
        unchanged = Node(status.st_mode, known.digest if known else b"", None, (status.st_ino,), zone)
        was_replaced = known is None or known.version != unchanged.version
        if not was_replaced and not self._watches.may_have_changed(path):
            return unchanged
        if (known is None or self._is_first) and (depth > MOST_DEPTH or self._counts[zone] > MOST_FILES):
            return self._gap(path, Gap.OVER_BUDGET)
        is_alike = known is not None and not was_replaced and known.zone is zone
        names = self._watches.names_in(path) if is_alike else None
        with _OPEN if os.access(path, os.R_OK | os.X_OK) else permitted(path):
            if names is None:
                self._watches.add(path, status.st_dev)  # Before it is read, so that no change falls between the two.
            try:
                fd = open_folder(path)
            except OSError:
                return unchanged if known else self._gap(path, Gap.UNREADABLE)
            try:
                was = listing = self._store.listing(known) if known else {}
                if was_replaced:  # Its subfolders are not the ones that are watched either.
                    listing = {name: replace(e, version=()) if isinstance(e, Node) else e for name, e in was.items()}
                listing = self._listing(path, fd, listing, names, zone, rules, depth)
            finally:
                os.close(fd)
        return unchanged if known and listing == was else replace(unchanged, digest=self._store.save_listing(listing))

    def _listing(
        self, path: str, fd: int, old: Listing, changed: set[bytes] | None, zone: Zone, rules: _LazyRules, depth: int
    ) -> Listing:
        """If `changed` is given, the other names in `old` are taken as they are."""
        if changed is None or zone is Zone.GIT or not changed.isdisjoint(_CHANGE_THE_RULES):
            names = set(os.listdir(b"/proc/self/fd/%d" % fd))
            names = self._names_in_git(path, names) if zone is Zone.GIT else names
            others = old.keys() & names - changed if changed is not None and zone is Zone.GIT else ()
            listing, todo = {name: old[name] for name in sorted(others)}, names.difference(others)
        else:
            names, todo = {name for name in _CHANGE_THE_RULES if name in old}, changed
            listing = {name: state for name, state in old.items() if name not in changed}
        if zone is not Zone.GIT and b".git" in names:
            rules, zone = _LazyRules(partial(rules_of_repository, path)), Zone.SOURCE
        if zone is Zone.SOURCE and b".gitignore" in names:
            rules = _LazyRules(partial(_with_ignore_file, rules, path, fd))
        usual: Zone = Zone.IN_IGNORED if zone is Zone.IGNORED else zone
        self._counts[usual] += len(names)
        base = path.rstrip("/") + "/"
        for key in sorted(todo):
            was = old.get(key)
            try:
                status = os.lstat(key, dir_fd=fd)
            except FileNotFoundError:
                continue
            except OSError:
                listing[key] = was or Gap.UNREADABLE
                continue
            name = os.fsdecode(key)
            holds_more, own_zone = stat.S_ISDIR(status.st_mode), usual
            if self._keeps_zones and isinstance(was, Node) and was.mode == status.st_mode and was.zone is usual:
                pass
            elif name.startswith(STAGED_PREFIX) or base + name in self._hidden:
                continue
            elif name == ".git":
                own_zone = Zone.GIT
            elif zone is Zone.SOURCE and rules.get().ignore(base, name, holds_more):
                own_zone = Zone.IGNORED
            if not holds_more:
                state = self.saver.keep(fd, key, status, own_zone, was)
                if status.st_nlink > 1 and own_zone is not Zone.GIT and not same(was, state):
                    self._linked_file_changed = True
            elif gap := self._reason_to_skip(base + name, was, own_zone):
                state = self._gap(base + name, gap)
            else:
                state = self._folder(base + name, was, own_zone, rules, depth + 1)
            if state is not None:
                listing[key] = state
        return listing

    def _names_in_git(self, path: str, names: set[bytes]) -> set[bytes]:
        """The names to scan in a part of `.git`, without other worktrees' own files. Also fills `git_folders`."""
        root = self._ws.root
        if path == self._shared:
            return names & _SHARED_BY_WORKTREES
        if b"HEAD" in names and not names.isdisjoint((b"objects", b"commondir")):
            self.git_folders.add(path)
        elif path.endswith("/worktrees") and os.path.isdir(f"{path}/../objects"):
            checkouts = {name: checkout_of(f"{path}/{os.fsdecode(name)}") for name in names}
            return {name for name, tree in checkouts.items() if _is_related(tree, root, path)}
        return names

    def _reason_to_skip(self, path: str, old: State, zone: Zone) -> Gap | None:
        if zone is Zone.GIT or (is_folder(old) and not self._is_first):
            return None
        if (old is Gap.REGENERABLE or old is Gap.OVER_BUDGET) and not self._is_first:
            return old
        return Gap.REGENERABLE if _is_regenerable(path, zone) else None

    def _gap(self, path: str, gap: Gap) -> Gap:
        if not path.endswith("/__pycache__"):
            self.gaps[gap].append(os.fsencode(path))
        return gap


def _is_related(checkout: str, root: str, worktrees: str) -> bool:
    """Whether a worktree holds the workspace or is in it. One that git is still making seems to be in `worktrees`."""
    return within(root, checkout) or (within(checkout, root) and not within(checkout, worktrees))


def _is_regenerable(path: str, zone: Zone) -> bool:
    """Whether a tool makes this folder again, and git is told to ignore it."""
    name = os.path.basename(path)
    if name == "__pycache__":
        return True
    if zone is Zone.SOURCE and "*" not in small_text(f"{path}/.gitignore").split("\n"):
        return False
    return (has_cache_tag(path) or name in REGENERABLE or os.path.exists(f"{path}/pyvenv.cfg")) and not tracked_in(path)


def differences(store: Store, path: bytes, old: State, new: State) -> Iterator[Change]:
    """Parents come before what they hold. Of a folder that is not covered, only its removal is a difference."""
    if isinstance(old, Gap) or isinstance(new, Gap):
        if new is None and old is not Gap.SPECIAL and not path.endswith(b"/__pycache__"):
            yield Change(path, old, None)
        if isinstance(old, Gap) and (old is not Gap.SPECIAL or isinstance(new, Gap)):
            return
        old, new = None if isinstance(old, Gap) else old, None if isinstance(new, Gap) else new
    if not same(old, new) and (either := new or old):
        yield Change(path, _without_listing(old), _without_listing(new), zone=either.zone)
    before, after = (folder if folder and is_folder(folder) else Node(0) for folder in (old, new))
    if before.digest != after.digest:
        was, now = store.listing(before), store.listing(after)
        for name in sorted([*(was.keys() - now.keys()), *(name for name in now if was.get(name) != now[name])]):
            yield from differences(store, b"%s/%s" % (path.rstrip(b"/"), name), was.get(name), now.get(name))


def _without_listing(entry: Node | None) -> Node | None:
    return Node(entry.mode) if entry and is_folder(entry) else entry
