"""The other paths by which a person knows their project, when a symbolic link leads to it."""

import os
import re
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, dropwhile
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
    found, is_link = set(), cache(os.path.islink)
    for path in set(filter(os.path.isabs, paths)):
        outermost_first = list(accumulate(filter(None, path.split("/")), "{}/{}".format, initial=""))[1:]
        from_a_link = dropwhile(lambda each: not is_link(each), outermost_first)
        alias = next((each for each in from_a_link if within(os.path.realpath(each), project)), project)
        if not within(alias, project):
            found.add(str(Path(alias)))
    return sorted(found)
