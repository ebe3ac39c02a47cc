"""A worktree's submodules. Each is a repository of its own that borrows the objects of the checkout's."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fleetd.protocol.errors import FleetError
from fleetd.protocol.toolchain import without_credentials
from fleetd.workspace.git.runner import CHECKOUT_SECONDS, Git
from fleetd.workspace.paths.gitconfig import small_text
from fleetd.workspace.paths.gitpaths import belongs, git_folders
from fleetd.workspace.paths.names import within


def listed(git: Git, top: str) -> dict[str, str]:
    """The commit of each submodule that the index names, by its path in the working tree."""
    if not os.path.lexists(f"{top}/.gitmodules"):
        return {}
    entries = (line.split("\t", 1) for line in git("ls-files", "--stage", "-z").split("\0") if line)
    return {path: about.split()[1] for about, path in entries if about.startswith("160000") and about.endswith(" 0")}


def opened(top: str) -> Git | None:
    """Git in this working tree, if it has a repository that leads back to it."""
    own, common = git_folders(top)
    return Git(own, top) if os.path.realpath(top) == top and belongs(top, own, common) else None


def working_trees(git: Git, top: str) -> Iterator[tuple[Git, str]]:
    """This working tree, and then those of its submodules that are checked out, at any depth."""
    yield git, top
    for path in listed(git, top):
        if inner := opened(f"{top}/{path}"):
            yield from working_trees(inner, f"{top}/{path}")


def check_out(git: Git, top: str, source: str, shared: str) -> None:
    """Check out each submodule that `source` has. `shared` is the git folder that the worktree's sandboxes see."""
    for path, commit in listed(git, top).items():
        place, theirs = f"{top}/{path}", opened(f"{source}/{path}")
        if theirs is None or os.path.realpath(place) != place or not os.path.isdir(place) or os.listdir(place):
            continue
        if not theirs("rev-list", "--max-count=1", "--ignore-missing", commit, "--"):
            continue
        own = f"{git_folders(top)[0]}/modules/{path}"
        os.makedirs(own)
        Git(own)("init", "--quiet", "--template=", f"--object-format={'sha1' if len(commit) == 40 else 'sha256'}")
        _borrow(git_folders(f"{source}/{path}")[1], own, shared)
        ours = Git(own, place)
        ours("config", "core.bare", "false")
        ours("config", "core.worktree", place)
        ours("config", "submodule.active", ".")
        with suppress(FleetError):
            ours("config", "remote.origin.url", without_credentials(theirs("config", "remote.origin.url")))
            ours("config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*")
        with suppress(FleetError):
            for setting in filter(None, theirs("config", "--local", "-z", "--get-regexp", r"^filter\.").split("\0")):
                ours("config", "--", *setting.split("\n", 1))
        Path(place, ".git").write_bytes(os.fsencode(f"gitdir: {own}\n"))
        ours = Git(own, place)  # Only a new one knows of the filters, and so switches them off.
        ours("update-ref", "--no-deref", "HEAD", commit)
        ours("reset", "--hard", "--quiet", timeout=CHECKOUT_SECONDS)
        check_out(ours, place, f"{source}/{path}", shared)


def _borrow(theirs: str, own: str, shared: str) -> None:
    """Objects that a sandbox cannot see, or that may go with another worktree, are copied instead."""
    for name in ("objects", "lfs", "git-crypt"):
        if name == "objects" and within(theirs, f"{shared}/modules"):
            Path(own, "objects/info/alternates").write_bytes(os.fsencode(f"{theirs}/objects\n"))
        elif os.path.isdir(folder := f"{theirs}/{name}") and not os.path.islink(folder):
            shutil.copytree(folder, f"{own}/{name}", symlinks=True, dirs_exist_ok=True)
    if not os.path.islink(f"{theirs}/shallow") and (shallow := small_text(f"{theirs}/shallow")):
        Path(own, "shallow").write_text(shallow)


def history(git: Git) -> str:
    """A submodule's refs and every commit that its HEAD has been at, all of which go when its worktree does."""
    return git("for-each-ref") + "\n".join(sorted(set(git("rev-list", "--no-walk", "--reflog", "HEAD", "--").split())))
