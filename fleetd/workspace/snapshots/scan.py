"""Reading a workspace into a tree of listings."""

import os
import stat
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial

from msgspec import Struct
from msgspec.structs import replace

from fleetd.protocol.errors import wrong_state
from fleetd.workspace.paths.atomic import STAGED_PREFIX
from fleetd.workspace.paths.closed_folders import permitted
from fleetd.workspace.paths.confine import Workspace, hidden_within, open_folder
from fleetd.workspace.paths.gitconfig import small_text
from fleetd.workspace.paths.gitpaths import REGENERABLE, belongs, checkout_of, git_folders, has_cache_tag, project_top
from fleetd.workspace.paths.ignore import Rules, rules_of_repository
from fleetd.workspace.paths.names import names_in, within
from fleetd.workspace.paths.undo_links import holds_objects
from fleetd.workspace.paths.walk import rules_above
from fleetd.workspace.snapshots.contents import ContentSaver, is_mirrored
from fleetd.workspace.snapshots.git_state import tracked_in
from fleetd.workspace.snapshots.records import Gap, Listing, Node, State, Zone, folder_version, is_folder, same
from fleetd.workspace.snapshots.store import Store
from fleetd.workspace.snapshots.watching import Watches

MOST_FILES = 500_000  # For each of source, ignored files and git's own.
MOST_DEPTH = 200
# The rest of a shared git folder belongs to the main checkout, and a worktree's commands cannot change it.
_SHARED_BY_WORKTREES = {b"objects", b"refs", b"packed-refs", b"reftable", b"logs", b"lfs", b"shallow", b"worktrees"}
_CHANGE_THE_RULES = (b".git", b".gitignore")
_MANY_OBJECTS = 16
_STAGED = STAGED_PREFIX.encode()
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAY_ENTER = stat.S_IRUSR | stat.S_IXUSR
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


class _Place(Struct):
    """A folder that is being scanned. `rules` are those from above it."""

    path: str
    zone: Zone
    rules: _LazyRules
    depth: int
    left_out: set[bytes] = set()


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
    def _hidden(self) -> dict[str, set[bytes]]:
        """The names to leave out in each folder that has any."""
        hidden: dict[str, set[bytes]] = {}
        for folder, name in map(os.path.split, hidden_within(self._ws)):
            hidden.setdefault(folder, set()).add(os.fsencode(name))
        return hidden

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
            found[os.fsencode(path)] = self._top(path, old.get(os.fsencode(path)), zone)
        if self._linked_file_changed and self._watches.changed is not None:
            # The kernel reports a write only in the folder that it was made through, and not for the other names.
            self._watches.changed = None
            return self.run(found)
        return found

    def _top(self, path: str, old: State, zone: Zone) -> State:
        try:
            status = os.lstat(path)
        except OSError:
            return None
        return self._folder(_Place(path, zone, _LazyRules(partial(rules_above, path, path)), 0), None, status, old)

    def _folder(self, place: _Place, parent: int | None, status: os.stat_result, old: State) -> State:
        path, zone = place.path, place.zone
        old = old or (self.saver.held.folders.get(path) if self.saver.held else None)
        known = old if isinstance(old, Node) and is_folder(old) else None
        is_same = known is not None and known.version[:1] == (status.st_ino,)
        entry = Node(status.st_mode, known.digest if known else b"", None, (status.st_ino,), zone)
        if known and is_same and not self._watches.may_have_changed(path):
            return replace(entry, version=known.version)
        if (known is None or self._is_first) and (place.depth > MOST_DEPTH or self._counts[zone] > MOST_FILES):
            return self._gap(path, Gap.OVER_BUDGET)
        changed = self._watches.names_in(path) if known and is_same and known.zone is zone else None
        with _OPEN if status.st_mode & _MAY_ENTER == _MAY_ENTER else permitted(path):
            if changed is None:
                self._watches.add(path, status.st_dev)  # Before it is read, so that no change falls between the two.
            try:
                fd = open_folder(path) if parent is None else os.open(path.rpartition("/")[2], _FOLDER, dir_fd=parent)
            except OSError:
                return entry if known else self._gap(path, Gap.UNREADABLE)
            try:
                version = folder_version(os.fstat(fd)) if self._is_first else entry.version
                has_same_names = known is not None and len(version) > 1 and known.version == version
                if has_same_names and zone is Zone.GIT:  # Only a folder of loose objects, which never change.
                    return replace(entry, version=version)
                was = self._store.listing(known) if known else {}
                # The subfolders of a folder that was replaced are not the ones that are watched either.
                usable = was if is_same else {name: _without_folder_version(state) for name, state in was.items()}
                names = self._names(place, fd, usable, changed, has_same_names)
                listing = self._listing(place, fd, usable, names, is_whole=changed is None)
            finally:
                os.close(fd)
        if zone is Zone.GIT and not _are_lasting_objects(path, listing):
            version = entry.version
        digest = entry.digest if known and listing == was else self._store.save_listing(listing)
        return Node(status.st_mode, digest, None, version, zone)

    def _names(self, place: _Place, fd: int, old: Listing, changed: set[bytes] | None, are_same: bool) -> set[bytes]:
        """The names to look at. The folder's other names are as they were."""
        if changed is not None and place.zone is not Zone.GIT and changed.isdisjoint(_CHANGE_THE_RULES):
            return changed
        names = set(old if are_same else names_in(fd))
        if place.zone is Zone.GIT:
            wanted = self._names_in_git(place.path, names)
            place.left_out = names - wanted
            if changed is not None:
                return changed | (wanted ^ old.keys())
        return names.union(old)

    def _listing(self, place: _Place, fd: int, old: Listing, names: set[bytes], *, is_whole: bool) -> Listing:
        path, zone, rules = place.path, place.zone, place.rules
        if zone is not Zone.GIT and (b".git" in names or b".git" in old) and os.path.lexists(f"{path}/.git"):
            rules, zone = _LazyRules(partial(rules_of_repository, path)), Zone.SOURCE
        if zone is Zone.SOURCE and (b".gitignore" in names or b".gitignore" in old):
            rules = _LazyRules(partial(_with_ignore_file, rules, path, fd))
        usual: Zone = Zone.IN_IGNORED if zone is Zone.IGNORED else zone
        self._counts[usual] += len(names)
        listing = {} if is_whole else {name: state for name, state in old.items() if name not in names}
        if is_whole or any(name not in old and not name.startswith(_STAGED) for name in names):
            names = names.difference(self._hidden.get(path, ()))
        base, unread, lstat = path.rstrip("/") + "/", self.saver.unread, os.lstat
        for key in sorted(names - place.left_out):
            was = old.get(key)
            try:
                status = lstat(key, dir_fd=fd)
            except FileNotFoundError:
                continue
            except OSError:
                listing[key] = was or Gap.UNREADABLE
                continue
            if is_whole and (entry := unread(status, usual, was)):
                listing[key] = entry
                continue
            name, holds_more, own_zone = os.fsdecode(key), stat.S_ISDIR(status.st_mode), usual
            if key.startswith(_STAGED):
                continue
            keeps_zone = self._keeps_zones and isinstance(was, Node) and (was.mode, was.zone) == (status.st_mode, usual)
            if name == ".git":
                own_zone = Zone.GIT
            elif zone is Zone.SOURCE and not keeps_zone and rules.get().ignore(base, name, holds_more):
                own_zone = Zone.IGNORED
            if not holds_more:
                state = self.saver.keep(fd, key, status, own_zone, was)
                if status.st_nlink > 1 and own_zone is not Zone.GIT and not same(was, state):
                    self._linked_file_changed = True
            elif gap := self._reason_to_skip(base + name, was, own_zone):
                state = self._gap(base + name, gap)
            else:
                state = self._folder(_Place(base + name, own_zone, rules, place.depth + 1), fd, status, was)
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


def _without_folder_version(state: Node | Gap) -> Node | Gap:
    return replace(state, version=()) if isinstance(state, Node) and is_folder(state) else state


def _are_lasting_objects(folder: str, listing: Listing) -> bool:
    """Whether it is a large folder of loose objects, none of which is kept by a link that goes when the turn ends."""
    if len(listing) < _MANY_OBJECTS or not holds_objects(folder) or folder.endswith("/pack"):
        return False
    return all(isinstance(e, Node) and not is_folder(e) and (not e.stamp or is_mirrored(e)) for e in listing.values())


def _is_related(checkout: str, root: str, worktrees: str) -> bool:
    """Whether a worktree holds the workspace or is in it. One that git is still making seems to be in `worktrees`."""
    return within(root, checkout) or (within(checkout, root) and not within(checkout, worktrees))


def _is_regenerable(path: str, zone: Zone) -> bool:
    """Whether a tool makes this folder again, and git is told to ignore it."""
    name = os.path.basename(path)
    if name == "__pycache__":
        return True
    own_rules = f"{path}/.gitignore"
    if zone is Zone.SOURCE and not (os.access(own_rules, os.R_OK) and "*" in small_text(own_rules).split("\n")):
        return False
    return (has_cache_tag(path) or name in REGENERABLE or os.path.exists(f"{path}/pyvenv.cfg")) and not tracked_in(path)
