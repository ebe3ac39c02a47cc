"""Keeping commands from the files that would act outside the sandbox: git's hooks and config, and fleetd's own."""

import os
from contextlib import suppress

from msgspec import Struct

from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import open_folder
from fleetd.workspace.paths.gitpaths import checkout_of, git_folders, git_protected, repositories
from fleetd.workspace.paths.names import within
from fleetd.workspace.process.protected_paths import identity
from fleetd.workspace.sandbox import tracked_hooks
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.mounts import Mounts, follow

# bubblewrap's time grows with the square of its mounts. A repository that takes commits needs four, and another one.
OPEN_REPOSITORIES = 25


def reserve_config(mounts: Mounts, config: str) -> None:
    """Only what exists can be hidden, and the daemon may read its config at any moment. So create an empty one."""
    real = follow(config)[0]
    if mounts.can_change(real) and not lookups.lexists(real):
        with closing_descriptor(open_folder(os.path.dirname(real), create=True)) as folder:
            os.close(os.open(os.path.basename(real), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder))


class Protection(Struct, frozen=True):
    watched: dict[bytes, bytes] = {}  # the paths that no mount can guard, for `restore_protected_paths`
    needed: frozenset[str] = frozenset()  # those that a command must not make anew if someone outside removes them
    hooks: list[str] = []  # the folders for `tracked_hooks.settle`

    def has_changed(self) -> bool:
        return any(identity(path) != was or os.path.islink(os.path.dirname(path)) for path, was in self.watched.items())


def protect(mounts: Mounts, command: Command) -> Protection:
    """Make git's hooks and config, the owner's `protect` and the links to fleetd's own files read-only."""
    root = command.workspace.root
    tops = repositories(root)
    watched = _seal_all_but_a_few(mounts, [top for top in tops if not within(root, top)], command.text)
    needed = {follow(command.config)[0]}
    _freeze_unseen_worktrees(mounts, tops, of_git := git_protected(tops))
    followed = [follow(path) for path in of_git]
    # Other agents' worktrees come and go.
    needed.update(real for real, _ in followed if "/.git/worktrees/" not in real and lookups.exists(real))
    hooks = tracked_hooks.prepare(mounts, command, [real for real, _ in followed])
    # A child may work in a folder that lies within a protected one.
    owners = [(root if within(root, real) else real, links) for real, links in map(follow, command.workspace.protected)]
    needed.update(real for real, _ in owners if lookups.exists(real))
    for real, links in (*followed, *owners):
        for link in links:
            if mounts.can_change(os.path.dirname(link)):
                mounts.pin_folders_above(link)
                watched.append(link)
        if not mounts.can_change(real):
            continue
        if os.path.basename(real) == "hooks" and (real, links) in followed:
            with suppress(OSError):
                os.mkdir(real)
        if lookups.exists(real):
            mounts.freeze(real)
        else:
            mounts.pin_folders_above(real)
            watched.append(real)
    for path in command.workspace.hidden:
        for link in follow(path)[1]:
            mounts.freeze_names_in(os.path.dirname(link))
    return Protection({path: identity(path) for path in map(os.fsencode, watched)}, frozenset(needed), hooks)


def _seal_all_but_a_few(mounts: Mounts, nested: list[str], text: str) -> list[str]:
    """Make `.git` read-only in all but `OPEN_REPOSITORIES` nested repositories, and return those `.git` paths.

    Repositories that the command mentions are the first to stay writable.
    """
    if len(nested) > OPEN_REPOSITORIES:
        lookups.depend_on_unknown()
    named_first = sorted(nested, key=lambda top: -len(name) if (name := os.path.basename(top)) in text else 0)
    sealed = []
    for top in named_first[OPEN_REPOSITORIES:]:
        own, dot_git = git_folders(top)[0], f"{top}/.git"
        if mounts.can_change(dot_git) and not lookups.islink(dot_git):
            mounts.bind(dot_git, writable=False)
            mounts.freeze(own)
            sealed.append(dot_git)
    return sealed


def _freeze_unseen_worktrees(mounts: Mounts, tops: list[str], protected: list[str]) -> None:
    """To git in the sandbox these look deleted, so `git worktree prune` would drop their HEAD and their index.

    One that names no working tree yet is still being made. It is frozen too, or the files that git goes on to write
    there would be taken for the command's. They are found through `protected`, since a second look could find others.
    """
    holders = {f"{git_folders(top)[1]}/worktrees" for top in tops}
    for own in dict.fromkeys(map(os.path.dirname, protected)):
        if os.path.dirname(own) in holders and not lookups.islink(own):
            checkout = checkout_of(own)
            if checkout == lookups.realpath(own) or not mounts.shows(checkout):
                mounts.freeze(own)
