"""The other paths by which a person knows their project, when a symbolic link leads to it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from fleetd.workspace.paths.gitconfig import small_text
from fleetd.workspace.paths.names import within


def aliases_of(project: str, cwd: str, mentions: Iterable[str]) -> list[str]:
    """Paths that lead to the real folder `project`, or into it. `mentions` are paths, or lists of them like PATH.

    A virtualenv's scripts name it by the path at which it was made, so that is looked at too.
    """
    paths = [path for mention in mentions for path in mention.split(":")]
    for folder in {project, cwd}:
        for name in (".venv", "venv"):
            activate = small_text(f"{folder}/{name}/bin/activate")
            paths += re.findall(r"""VIRTUAL_ENV=['"]?(/[^'"\n\0]+)""", activate)
    found = set()
    for path in map(Path, filter(os.path.isabs, paths)):
        outermost_first = map(str, (*reversed(path.parents), path))
        alias = next((each for each in outermost_first if within(os.path.realpath(each), project)), project)
        if not within(alias, project):
            found.add(alias)
    return sorted(found)
