"""Reading a workspace into a tree of listings, and finding the differences between two such trees."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack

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
_SHARED_BY_WORKTREES = {"objects", "refs", "packed-refs", "reftable", "logs", "lfs", "shallow", "worktrees"}


class Scan:
    """One pass over the folders that may have changed. The others keep the listing that they had.

    The first scan of a turn (`is_first`) decides which folders to leave out, and later scans keep to that decision.
    So a command cannot put a folder beyond undo by making it look like a cache.
    """

    def __init__(self, store: Store, ws: Workspace, watches: Watches, *, is_first: bool, recopied: int = 0) -> None:
        self.saver = ContentSaver(store, is_first=is_first, recopied=recopied)
        self.git_folders: set[str] = set()
        self.gaps: dict[Gap, list[bytes]] = defaultdict(list)
        self._store, self._ws, self._watches, self._is_first = store, ws, watches, is_first
        self._hidden = set(hidden_within(ws))
        self._counts: dict[Zone, int] = defaultdict(int)
        self._shared: str | None = None
        self._linked_file_changed = False

    def run(self, old: dict[bytes, State]) -> dict[bytes, State]:
        """The new entries of the workspace, and of its git folder if that lies outside."""
        root = self._ws.root
        tops = {root: Zone.SOURCE} | dict.fromkeys(() if self._is_first else map(os.fsdecode, old), Zone.GIT)
        if top := project_top(root):
            own, common = git_folders(top)
            self._shared = common if own != common else None
            if self._is_first and not within(common, root) and belongs(top, own, common):
                tops[common] = Zone.GIT
        try:
            os.close(open_folder(root))
        except OSError:
            raise wrong_state(f"{root} is gone or cannot be read. Put the folder back, and try again.") from None
        found = {}
        for path, zone in (tops | {root: Zone.SOURCE}).items():
            rules = rules_above(self._ws.root, root) if path == root else Rules()
            found[os.fsencode(path)] = self._folder(path, old.get(os.fsencode(path)), zone, rules, 0)
        if self._linked_file_changed and self._watches.changed is not None:
            # The kernel reports a write only in the folder that it was made through, and not for the other names.
            self._watches.changed = None
            return self.run(found)
        return found

    def _folder(self, path: str, old: State, zone: Zone, rules: Rules, depth: int) -> State:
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
        with permitted(path), ExitStack() as stack:
            self._watches.add(path)  # Before it is read, so that no change falls between the two.
            try:
                stack.callback(os.close, fd := open_folder(path))
            except OSError:
                return unchanged if known else self._gap(path, Gap.UNREADABLE)
            listing = self._store.listing(known) if known else {}
            if was_replaced:  # Its subfolders are not the ones that are watched either.
                listing = {name: replace(e, version=()) if isinstance(e, Node) else e for name, e in listing.items()}
            return replace(unchanged, digest=self._store.save(self._listing(path, fd, listing, zone, rules, depth)))

    def _listing(self, path: str, fd: int, old: Listing, zone: Zone, rules: Rules, depth: int) -> Listing:
        names, base = set(os.listdir(fd)), path.rstrip("/") + "/"
        if zone is Zone.GIT:
            names = self._names_in_git(path, names)
        elif ".git" in names:
            rules, zone = rules_of_repository(path), Zone.SOURCE
        if zone is Zone.SOURCE and ".gitignore" in names:
            rules = rules.adding(path, small_text(".gitignore", fd))
        usual: Zone = Zone.IN_IGNORED if zone is Zone.IGNORED else zone
        self._counts[usual] += len(names)
        listing: Listing = {}
        for name in sorted(names):
            if name.startswith(STAGED_PREFIX) or base + name in self._hidden:
                continue
            key = os.fsencode(name)
            try:
                status = os.lstat(key, dir_fd=fd)
            except FileNotFoundError:
                continue
            except OSError:
                listing[key] = old.get(key, Gap.UNREADABLE)
                continue
            holds_more, was, own_zone = stat.S_ISDIR(status.st_mode), old.get(key), usual
            if name == ".git":
                own_zone = Zone.GIT
            elif zone is Zone.SOURCE and rules.ignore(base, name, holds_more):
                own_zone = Zone.IGNORED
            if not holds_more:
                state = self.saver.keep(fd, key, status, own_zone, was)
                if status.st_nlink > 1 and own_zone is not Zone.GIT and was and not same(was, state):
                    self._linked_file_changed = True
            elif gap := self._reason_to_skip(base + name, was, own_zone):
                state = self._gap(base + name, gap)
            else:
                state = self._folder(base + name, was, own_zone, rules, depth + 1)
            if state is not None:
                listing[key] = state
        return listing

    def _names_in_git(self, path: str, names: set[str]) -> set[str]:
        """The names to scan in a part of `.git`, without other worktrees' own files. Also fills `git_folders`."""
        root = self._ws.root
        if path == self._shared:
            return names & _SHARED_BY_WORKTREES
        if "HEAD" in names and not names.isdisjoint(("objects", "commondir")):
            self.git_folders.add(path)
        elif path.endswith("/worktrees") and os.path.isdir(f"{path}/../objects"):
            checkouts = {name: checkout_of(f"{path}/{name}") for name in names}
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
        for name in sorted(was.keys() | now.keys()):
            if was.get(name) != now.get(name):
                yield from differences(store, b"%s/%s" % (path.rstrip(b"/"), name), was.get(name), now.get(name))


def _without_listing(entry: Node | None) -> Node | None:
    return Node(entry.mode) if entry and is_folder(entry) else entry
