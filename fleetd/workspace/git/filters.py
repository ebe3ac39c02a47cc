"""Git's filters (git-crypt, LFS and the like) in a worktree.

fleetd's own git checks every file out as it is stored, because a filter is a program that a workspace can influence.
The filtered files are then checked out again by a git in the sandbox. A file whose filter does not work there stays as
it is stored, and git is told to pass over it, so that no commit encodes it a second time.
"""

import os
import stat
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from fleetd.workspace.git.runner import CHECKOUT_SECONDS, Git, nul_terminated
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import open_folder
from fleetd.workspace.paths.gitpaths import git_folders
from fleetd.workspace.process.programs import finish_in_thread

InSandbox = Callable[[str, str], Awaitable[bool]]
"""Runs a script in a sandbox whose workspace is the given folder, and says whether it succeeded."""

_GIT = "git -c core.hooksPath=/dev/null -c core.fsmonitor=false"
# An LFS object that was never fetched stays a pointer, which its filter knows not to encode again.
_SMUDGE = f"""set -e
list() {{ printf '%s\\0' "${{files[@]}}"; }}
list | xargs -0 rm -f --
list | {_GIT} -c lfs.skipDownloadErrors=true -c lfs.transfer.maxRetries=1 checkout-index --force --index -z --stdin
{_GIT} hash-object -- "${{files[0]}}"
"""


async def no_sandbox(_folder: str, _script: str) -> bool:
    return False


async def smudge(git: Git, top: str, progress: Path, in_sandbox: InSandbox) -> None:
    """Decode the files that are still as they are stored.

    `progress` lists them while this goes on, so that it can be done again after a crash. It is empty afterwards.
    """
    by_filter = await finish_in_thread(_begin, git, top, progress)
    for paths in by_filter.values():
        if not await in_sandbox(top, f"files=({' '.join(map(for_bash, paths))})\n{_SMUDGE}"):
            await finish_in_thread(_keep_stored, git, top, paths)
    await finish_in_thread(_record, progress, [])


async def matches_index(top: str, in_sandbox: InSandbox) -> bool:
    """Whether no tracked file has changed, for a git that runs the filters."""
    return await in_sandbox(top, f"{_GIT} diff --quiet --no-ext-diff --no-textconv --ignore-submodules")


def filtered_files(git: Git) -> dict[str, tuple[str, str]]:
    """The filter and the blob of each tracked file that has a filter which is configured."""
    names = git.filters()
    if not names:
        return {}
    entries = (line.split("\t", 1) for line in git("ls-files", "--stage", "-z").split("\0") if line)
    blobs = {path: about.split()[1] for about, path in entries if about.startswith("100") and about.endswith(" 0")}
    fields = git("check-attr", "-z", "--stdin", "filter", stdin=nul_terminated(list(blobs))).split("\0")
    return {path: (name, blobs[path]) for path, name in zip(fields[::3], fields[2::3], strict=False) if name in names}


def still_stored(git: Git, top: str, files: dict[str, tuple[str, str]]) -> set[str]:
    """Those of these filtered files that hold just what the repository stores."""
    paths = [path for path in files if os.path.isfile(real := f"{top}/{path}") and os.path.realpath(real) == real]
    if not paths:
        return set()
    quoted = (path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") for path in paths)
    lines = "".join(f'"{path}"\n' for path in quoted)
    hashes = git("hash-object", "--stdin-paths", stdin=lines, timeout=CHECKOUT_SECONDS).split()
    return {path for path, blob in zip(paths, hashes, strict=True) if blob == files[path][1]}


def _begin(git: Git, top: str, progress: Path) -> dict[str, list[str]]:
    own, common = git_folders(top)
    # git-crypt looks for its key in each worktree's own git folder.
    if os.path.isdir(f"{common}/git-crypt") and not os.path.lexists(f"{own}/git-crypt"):
        os.symlink("../../git-crypt", f"{own}/git-crypt")
    files = filtered_files(git)
    if progress.exists():
        paths = set(os.fsdecode(progress.read_bytes()).split("\0")) & files.keys()
        Path(own, "index.lock").unlink(missing_ok=True)
    elif paths := still_stored(git, top, files):
        _record(progress, list(paths))
    by_filter: dict[str, list[str]] = {}
    for path in sorted(paths):
        by_filter.setdefault(files[path][0], []).append(path)
    return by_filter


def _record(progress: Path, paths: list[str]) -> None:
    """It must be on the disk before an agent works: a list that came back would have its edits checked out over."""
    draft = Path(f"{progress}.new")
    draft.write_bytes(os.fsencode(nul_terminated(paths)))
    draft.rename(progress)
    with closing_descriptor(os.open(progress.parent, os.O_RDONLY)) as folder:
        os.fsync(folder)


def _keep_stored(git: Git, top: str, paths: list[str]) -> None:
    """They become read-only, because git would not notice an edit."""
    Path(git_folders(top)[0], "index.lock").unlink(missing_ok=True)
    git("update-index", "--no-skip-worktree", "-z", "--stdin", stdin=nul_terminated(paths))
    _for_each(top, paths, lambda folder, name: os.unlink(name, dir_fd=folder))
    git("checkout-index", "--force", "--index", "-z", "--stdin", stdin=nul_terminated(paths), timeout=CHECKOUT_SECONDS)
    git("update-index", "--skip-worktree", "-z", "--stdin", stdin=nul_terminated(paths))
    _for_each(top, paths, _make_read_only)


def _make_read_only(folder: int, name: str) -> None:
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
        os.fchmod(file.fileno(), stat.S_IMODE(os.fstat(file.fileno()).st_mode) & ~0o222)


def _for_each(top: str, paths: list[str], act: Callable[[int, str], None]) -> None:
    for path in paths:
        parent, name = os.path.split(f"{top}/{path}")
        with suppress(OSError), closing_descriptor(open_folder(parent)) as folder:
            act(folder, name)


def for_bash(path: str) -> str:
    """A script is Unicode text, and a file's name may be any bytes."""
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(path)) + "'"
