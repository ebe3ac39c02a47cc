"""Checking the folders, variables and paths that the owner gives a tree, at spawn and in the config file."""

import glob
import os
from collections.abc import Callable, Mapping
from difflib import get_close_matches

import msgspec
from msgspec.structs import replace

from fleetd.fleet import hosts
from fleetd.fleet.tree_records import Grants
from fleetd.protocol import sizes
from fleetd.protocol.agents import Access
from fleetd.protocol.errors import FleetError, invalid, over_limit
from fleetd.protocol.params import OpenTree
from fleetd.protocol.toolchain import toolchain_env
from fleetd.runtime.projects import Project
from fleetd.workspace.paths import globs
from fleetd.workspace.paths.aliases import aliases_of
from fleetd.workspace.paths.confine import check_workspace
from fleetd.workspace.paths.gitpaths import project_top
from fleetd.workspace.paths.names import one_line, prefix_of, within

Scrub = Callable[[str], str]


def with_project(
    grants: Grants, params: OpenTree, project: Project, cwd: str, hidden: tuple[str, ...], scrub: Scrub
) -> Grants:
    """The grants, with what the params and the project's tables say about the real folder `cwd`. This blocks."""
    passed = _passed(project.env, params, scrub)
    hide = [*project.hide, *(each for pattern in params.hide for each in globs.anchored(pattern, cwd))]
    check_globs(hide, cwd)
    protect = [path for given in params.protect for path in _protected(given, cwd, params.cwd, must_be_inside=True)]
    protect += (path for given in project.protect for path in _protected(given, cwd, cwd, must_be_inside=False))
    return replace(
        grants,
        env=(env := _environment(params.env, passed, scrub)),
        passed=sorted(passed),
        project=(top := project_top(cwd) or cwd),
        aliases=aliases_of(top, cwd, (params.cwd, *env.values())),
        add_dirs=list(dict.fromkeys(_added(path, cwd, hidden) for path in (*project.add_dirs, *params.add_dirs))),
        hide=list(dict.fromkeys(hide)),
        protect=list(dict.fromkeys(protect)),
        allow_hosts=hosts.checked((*project.allow_hosts, *params.allow_hosts), "allow_hosts"),
        setup=project.setup,
    )


def _passed(of_project: Mapping[str, str | None], params: OpenTree, scrub: Scrub) -> dict[str, str]:
    """A variable that the config file only names comes from the client's `env`, or else from the daemon's own."""
    known = {**os.environ, **(params.env or {})}
    named = {name: known.get(name) if value is None else value for name, value in of_project.items()}
    passed = {name: value for name, value in named.items() if value is not None} | params.pass_env
    if name := next((name for name, value in passed.items() if scrub(value) != value), None):
        raise invalid(f"env: {name[:100]} holds fleetd's own API key, which no command may have. Pass another key")
    if name := next((name for name in passed if name in ("HOME", "TMPDIR", "FLEETD_SOCKET", "FLEETD_AGENT")), None):
        raise invalid(f"env: {name} cannot be passed, because the sandbox has its own")
    return passed


def _environment(given: dict[str, str] | None, passed: dict[str, str], scrub: Scrub) -> dict[str, str]:
    usual = toolchain_env(os.environ) if given is None else given
    env = {name: value for name, value in usual.items() if scrub(value) == value} | passed
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise invalid(f"env: {name[:100]!r} cannot be an environment variable")
        if len(os.fsencode(name + value)) > sizes.VARIABLE_BYTES:
            raise over_limit(
                f"env: {name[:100]} is larger than {sizes.VARIABLE_BYTES:,} bytes, and Linux starts no program with "
                "such a variable. Put the value in a file"
            )
    if len(env) > sizes.VARIABLES or len(msgspec.json.encode(env)) > sizes.ENV_BYTES:
        raise over_limit(
            f"env has more than {sizes.VARIABLES:,} variables or {sizes.ENV_BYTES:,} bytes: send only what is needed"
        )
    return env


def _added(path: str, cwd: str, hidden: tuple[str, ...]) -> str:
    try:
        real = check_workspace(os.path.join(cwd, os.path.expanduser(path)), Access.READ, hidden)
    except FleetError as error:
        raise invalid(f"add_dirs: {error.message.removeprefix('cwd ')}") from None
    if real in ("/", "/tmp", "/var/tmp", "/run"):
        raise invalid(f"add_dirs: {real} would replace a folder of the sandbox's own. Name a folder in it")
    return real


def check_globs(hide: list[str], cwd: str) -> None:
    try:
        absolute, relative = globs.compiled(tuple(hide))
    except Exception as error:  # wcmatch has no public class for its errors
        raise invalid(f"hide: the patterns cannot be used ({error}). Give fewer or simpler ones") from None
    if absolute.match(cwd) or relative.match(prefix_of(cwd, project_top(cwd) or cwd)):
        raise invalid(f"hide covers the whole workspace {cwd}. Work in another folder, or hide less")


def _protected(given: str, cwd: str, spelled_cwd: str, *, must_be_inside: bool) -> list[str]:
    """The path itself, and where it leads if that is through a link. A glob stands for what it matches now."""
    shown = one_line(given)
    path = os.path.normpath(os.path.join(cwd, os.path.expanduser(given)))
    if within(path, spelled_cwd) and not within(path, cwd):
        path = os.path.normpath(os.path.join(cwd, os.path.relpath(path, spelled_cwd)))
    real = os.path.realpath(path)
    if not (within(path, cwd) or within(real, cwd)):
        if must_be_inside:
            raise invalid(f"protect: {shown} is outside the workspace {cwd}, where agents change nothing anyway")
        return [real] if within(cwd, real) else []
    if must_be_inside and real == cwd:
        raise invalid(f"protect: {shown} is the whole workspace. Ask for read access instead")
    if os.path.lexists(path):
        return [path, real]
    if glob.escape(relative := os.path.relpath(path, cwd)) != relative:
        matches = [os.path.join(cwd, m) for m in glob.glob(relative, root_dir=cwd, recursive=True, include_hidden=True)]
        if not 0 < len(matches) <= sizes.PATHS:
            raise invalid(f"protect: {shown} matches {len(matches):,} paths. Name a file or a folder")
        return [form(match) for match in matches for form in (os.path.normpath, os.path.realpath)]
    if meant := _close_match(path):
        raise invalid(f"protect: {shown} does not exist. Did you mean {one_line(os.path.relpath(meant, cwd))}?")
    return [path, real]


def _close_match(missing: str) -> str | None:
    """An existing path whose name differs by about a letter from the first missing part of this one."""
    folder, name = os.path.split(missing)
    while not os.path.lexists(folder):
        folder, name = os.path.split(folder)
    try:
        names = {each.lower(): each for each in os.listdir(folder) if abs(len(each) - len(name)) <= 1}
    except OSError as error:
        raise invalid(f"protect: {one_line(folder)} cannot be listed: {error.strerror}") from None
    close = get_close_matches(name.lower(), names, 1, 0.8)
    return os.path.join(folder, names[close[0]]) if close else None
