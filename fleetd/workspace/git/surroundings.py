"""What an agent in a subfolder may read of the rest of its repository: tracked files and dependency folders."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from fleetd.protocol.errors import FleetError
from fleetd.workspace.git import filters, submodules
from fleetd.workspace.git.runner import Git, configuration
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.atomic import version
from fleetd.workspace.paths.dependency_folders import holds_dependencies
from fleetd.workspace.paths.gitconfig import personal_file
from fleetd.workspace.paths.gitpaths import belongs, git_folders, git_protected, project_top
from fleetd.workspace.paths.ignore import is_ignored
from fleetd.workspace.paths.names import folders_above, folders_holding, within


def repository_of(folder: str) -> str | None:
    """The top of the working tree that a real folder belongs to.

    None if that tracks nothing in the folder: the repository is then no business of an agent that works there.
    """
    top = project_top(folder)
    if top is None or not belongs(top, *(folders := git_folders(top))):
        return None
    if top == folder:
        return top
    lookups.depend_on_content(f"{folders[0]}/index")
    with suppress(FleetError, OSError):
        if _tracks(folders[0], top, folder, version(os.stat(f"{folders[0]}/index"))):
            return top
    return None


@lru_cache(maxsize=256)
def _tracks(own: str, top: str, folder: str, _index: object) -> bool:
    return bool(Git(own, top)("ls-files", "-z", "--", folder))


def withheld(top: str, allowed: Collection[str]) -> list[str]:
    """The untracked files and folders of a working tree, other than dependencies, hooks and what is `allowed`.

    Links are not among them, since a link gives away nothing of what it leads to. Git is asked again only when
    something that its answer follows from has changed.
    """
    return list(_last_withheld(top, tuple(allowed)).get(lambda: _find_withheld(top, allowed)))


_last_withheld = lookups.RememberedByKey[list[str]]()


def _find_withheld(top: str, allowed: Collection[str]) -> list[str]:
    needed = [path for path in git_protected([top]) if lookups.lexists(path)]
    trees = list(_watched_trees(Git(git_folders(top)[0], top), top, allowed))
    needed += (tree for _, tree in trees[1:])
    return sorted({path for git, tree in trees for path in _withheld_in(git, tree, allowed, needed)})


def _watched_trees(git: Git, top: str, allowed: Collection[str]) -> Iterator[tuple[Git, str]]:
    """The working tree and its submodules. Before git looks at one, the result comes to depend on what git will read.

    An untracked folder is withheld or shown as a whole, so only the names in tracked folders matter.
    """
    own, common = git_folders(top)
    config = configuration(own)
    rules = [f"{common}/info/exclude", personal_file("ignore"), *config.paths("core.excludesfile", top)]
    rules += [f"{common}/info/attributes", personal_file("attributes"), *config.paths("core.attributesfile", top)]
    for file in (f"{own}/index", *rules):
        lookups.depend_on_content(file)
    for folder in (top, *(f"{top}/{name}" for name in folders_holding(git("ls-files", "-z").split("\0")))):
        if not any(within(folder, each) for each in allowed):
            lookups.depend_on_names(folder)
            lookups.depend_on_content(f"{folder}/.gitignore")
    yield git, top
    for path in submodules.listed(git, top):
        if inner := submodules.opened(f"{top}/{path}"):
            yield from _watched_trees(inner, f"{top}/{path}", allowed)


def _withheld_in(git: Git, top: str, allowed: Collection[str], needed: list[str]) -> Iterator[str]:
    """An agent can put any name in the index. So an ignored file counts as tracked only if git has its very content."""
    own, others = git_folders(top)[0], ("ls-files", "--others", "--directory", "-z")
    with tempfile.TemporaryDirectory() as empty:
        status = ("status", "--porcelain", "-z", "--ignored=matching", "--untracked-files=normal", "--no-renames")
        lines = Git(own, top, index=f"{empty}/index")(*status).split("\0")
    ignored = [line[3:] for line in lines if line.startswith("!! ")]
    names = {name.rstrip("/") for name in (*git(*others).split("\0"), *ignored) if name}
    ahead = [f"{top}/{name}" for name in names if names.isdisjoint(folders_above(name))]
    entries = git("ls-files", "--stage", "--ignored", "--exclude-standard", "--cached", "-z") if ignored else ""
    blobs = {name: ("", about.split()[1]) for about, name in (x.split("\t", 1) for x in entries.split("\0") if x)}
    blobs = {name: blob for name, blob in blobs.items() if not any(within(f"{top}/{name}", each) for each in allowed)}
    attributes = (f"{folder}/.gitattributes" for folder in (".", *folders_holding(blobs)))
    for name in (*blobs, *attributes):
        lookups.depend_on_content(f"{top}/{name}")
    kept = {*needed, *(f"{top}/{name}" for name in filters.still_stored(git, top, blobs))}
    above_kept = {str(folder) for path in (*allowed, *kept) for folder in Path(path).parents}
    while ahead:
        path = ahead.pop()
        if lookups.islink(path) or path in kept or any(within(path, folder) for folder in allowed):
            continue
        if os.path.basename(path).startswith(".pnp.") or _is_dependency(top, path):
            continue
        if path in above_kept:
            lookups.depend_on_names(path)
            ahead += (f"{path}/{name}" for name in os.listdir(path))
        else:
            yield path


def _is_dependency(top: str, path: str) -> bool:
    if not lookups.isdir(path) or not holds_dependencies(path, ignored=True):
        return False
    return holds_dependencies(path, ignored=is_ignored(top, path, is_folder=True))
