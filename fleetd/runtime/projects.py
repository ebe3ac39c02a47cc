"""The config file's `[projects."PATH"]` tables: what the owner says once for every tree that starts in a folder."""

import os
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

from fleetd.fleet import hosts
from fleetd.protocol.errors import FleetError
from fleetd.protocol.params import Paths
from fleetd.workspace.paths.globs import anchored
from fleetd.workspace.paths.names import within

ShellCommand = Annotated[str, Meta(max_length=100_000)]


class ProjectTable(Struct, frozen=True, forbid_unknown_fields=True):
    """A table as it is written. Its paths start at its folder."""

    add_dirs: Paths = []
    env: list[str] | dict[str, str] = []
    hide: Paths = []
    protect: Paths = []
    allow_hosts: list[str] = []
    setup: ShellCommand | None = None
    until: ShellCommand | None = None

    def __post_init__(self) -> None:
        try:
            hosts.checked(self.allow_hosts, "allow_hosts")
        except FleetError as error:
            raise ValueError(error.message) from None


class Project(Struct):
    """All that the tables say about one folder. Its paths are absolute. A variable that is only named has None."""

    add_dirs: list[str] = []
    env: dict[str, str | None] = {}
    hide: list[str] = []
    protect: list[str] = []
    allow_hosts: list[str] = []
    setup: str | None = None
    until: str | None = None


def combined(tables: Mapping[str, ProjectTable], cwd: str) -> Project:
    """The lists of the tables for `cwd` and the folders above it add up. For the rest, the nearest table wins."""
    project, real = Project(), os.path.realpath(cwd)
    folders = {name: os.path.realpath(os.path.expanduser(name)) for name in tables}
    for name in sorted(tables, key=lambda name: len(folders[name])):
        folder, table = folders[name], tables[name]
        if not within(real, folder):
            continue
        project.add_dirs += (os.path.join(folder, os.path.expanduser(path)) for path in table.add_dirs)
        project.protect += (os.path.join(folder, os.path.expanduser(path)) for path in table.protect)
        project.hide += (glob for pattern in table.hide for glob in anchored(pattern, folder))
        project.allow_hosts += table.allow_hosts
        project.env.update(table.env if isinstance(table.env, dict) else map(_variable, table.env))
        # An empty command takes back that of a table further up.
        project.setup = project.setup if table.setup is None else table.setup.strip() or None
        project.until = project.until if table.until is None else table.until.strip() or None
    return project


def named_variables(tables: Mapping[str, ProjectTable]) -> dict[str, list[str]]:
    """For each real folder, the variables whose values are to come from the terminal that spawns a tree there."""
    named: dict[str, list[str]] = {}
    for folder, table in tables.items():
        if isinstance(table.env, list) and (names := [text for text in table.env if "=" not in text]):
            named.setdefault(os.path.realpath(os.path.expanduser(folder)), []).extend(names)
    return named


def _variable(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    return name, value if equals else None
