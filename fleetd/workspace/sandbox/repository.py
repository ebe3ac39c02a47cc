"""Showing a sandbox the repository that its workspace belongs to, and the settings that git needs there."""

import os
import re
from pathlib import Path

from fleetd.protocol.errors import FleetError
from fleetd.workspace.git.surroundings import repository_of, withheld
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.confine import added_folders, hidden_within
from fleetd.workspace.paths.gitconfig import small_text
from fleetd.workspace.paths.gitpaths import git_folders, project_top
from fleetd.workspace.paths.names import some, within
from fleetd.workspace.ready.layers import supplies_of
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.mounts import Mounts
from fleetd.workspace.sandbox.scratch import shared_folder, write_shared
from fleetd.workspace.sandbox.tool_settings import required_filters

_MOST_COVERS = 400
# No signing key is in a sandbox. Nor can git record an upstream there, though it would say that it had.
_SETTINGS = """[commit]
gpgSign = false
[tag]
gpgSign = false
forceSignAnnotated = false
[branch]
autoSetupMerge = false
"""
_NO_UPSTREAM = "git could not record the upstream, because its config is read-only here. Name the remote branch instead"


def mount_repository(
    mounts: Mounts, command: Command, hidden: list[str], shared: str
) -> tuple[dict[str, str], list[str]]:
    """Returns git's variables, and notes for the model. `shared` is where commands find the scratch's shared folder."""
    ws, settings, notes = command.workspace, _SETTINGS, list[str]()
    for alias in ws.aliases:
        mounts.trace(alias)
    top = repository_of(ws.root)
    own, common = git_folders(top or ws.root)
    if top and not within(common, ws.root) and not any(within(common, path) for path in hidden):
        if top != ws.root:
            notes = _show_surroundings(mounts, command, top)
            settings += f"[core]\nexcludesFile = {shared}/withheld\n"
        if (pointer := small_text(f"{top}/.git")).startswith("gitdir:"):
            mounts.trace(os.path.join(top, pointer.removeprefix("gitdir:").strip()))
        _mount_for_commits(mounts, own, common, command.writable)
        if (
            top != ws.root
            and lookups.realpath(exclude := f"{common}/info/exclude") == exclude
            and lookups.exists(exclude)
        ):
            mounts.freeze(exclude)  # It is one of the files that say what is withheld.
    write_shared(command, "repository-config", settings)
    # Repositories that a command makes elsewhere, as a project's tests do in /tmp, keep git's usual behaviour.
    places = (_literal(common), f"{_literal(common)}/", f"{_literal(ws.root)}/")
    config = {f"includeIf.gitdir:{place}.path": f"{shared}/repository-config" for place in places}
    env = _as_variables(config | required_filters(command), command.env)
    # Git stops looking for .git at a mount point, which the workspace is.
    return env | ({} if project_top(ws.root) in (None, ws.root) else {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}), notes


def notes_on(output: str) -> list[str]:
    """When it is told to track a branch, git says that it has, even after it failed to."""
    return [_NO_UPSTREAM] * ("set up to track" in output and "could not write config file" in output)


def _show_surroundings(mounts: Mounts, command: Command, top: str) -> list[str]:
    ws, ignored = command.workspace, small_text(f"{shared_folder(command)}/gitignore")
    try:
        untracked = withheld(top, [ws.root, *added_folders(ws), *supplies_of(ws).folders])
    except (FleetError, OSError) as error:
        lookups.depend_on_unknown()
        write_shared(command, "withheld", ignored)
        return [f"the rest of the repository is not shown, because git cannot list it: {error}"]
    # Git would otherwise try to add the covers of the files that are not ignored.
    listed = "".join(f"/{_literal(os.path.relpath(path, top))}\n" for path in untracked)
    write_shared(command, "withheld", f"{ignored}\n{listed}")
    return _show_all_but(mounts, top, ws.root, [*hidden_within(ws, top), *untracked])


def _show_all_but(mounts: Mounts, top: str, root: str, paths: list[str]) -> list[str]:
    """Each cover slows the sandbox's start, so when there are many, the deepest give way to their folders."""
    covers = set(paths)
    if len(covers) > _MOST_COVERS:
        with_source = {os.path.dirname(path) for path in covers if path.endswith(".py")}
        covers = {path for path in covers if Path(path).name != "__pycache__" or os.path.dirname(path) in with_source}
    whole: set[str] = set()
    while len(covers) > _MOST_COVERS:
        by_folder: dict[str, list[str]] = {}
        for path in covers:
            if not within(root, folder := os.path.dirname(path)):
                by_folder.setdefault(folder, []).append(path)
        if not by_folder:
            return ["the rest of the repository is not shown, because it holds too many untracked files"]
        fullest = max(by_folder, key=lambda folder: (len(by_folder[folder]), folder))
        covers = {path for path in covers if not within(path, fullest)} | {fullest}
        whole.add(fullest)
    mounts.show(top)
    for path in sorted(covers):
        mounts.hide(path)
    names = sorted(os.path.relpath(path, root) for path in whole & covers)
    return [f"not shown, because of their many untracked files: {some(names)}. The owner can use --add-dir"] * bool(
        names
    )


def _mount_for_commits(mounts: Mounts, own: str, common: str, writable: bool) -> None:
    if own != common:
        mounts.bind(common, writable=writable)
        # What is staged and checked out in the other worktrees is not this agent's.
        for name in ("worktrees", "modules", "index", "HEAD"):
            if lookups.exists(path := f"{common}/{name}") and not lookups.islink(path):
                mounts.freeze(path)
    mounts.bind(own, writable=writable)


def _literal(path: str) -> str:
    """A pattern of git's that matches this path."""
    return re.sub(r"[*?\[\\ ]", r"\\\g<0>", path).replace("\n", "?").replace("\r", "?")


def _as_variables(config: dict[str, str], env: dict[str, str]) -> dict[str, str]:
    """They follow the settings that the owner passed in the same way."""
    given = env.get("GIT_CONFIG_COUNT", "")
    first = int(given) if given.isdecimal() and "GIT_CONFIG_KEY_0" in env else 0
    variables = {"GIT_CONFIG_COUNT": str(first + len(config))}
    for index, (key, value) in enumerate(config.items(), first):
        variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return variables
