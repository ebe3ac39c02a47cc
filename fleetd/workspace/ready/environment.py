"""The variables of a worktree's commands, which must lead to the worktree's code and never to the checkout's."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.paths.gitconfig import small_text
from fleetd.workspace.paths.names import moved, within
from fleetd.workspace.ready.layers import Supplies
from fleetd.workspace.ready.relocation import Relocation


def variables_for(env: dict[str, str], ws: Workspace, supplies: Supplies) -> dict[str, str]:
    """Those that differ from the tree's `env`."""
    relocation, top = Relocation(supplies.checkouts, supplies.worktree), supplies.worktree

    new = {name: relocation.path(value) for name, value in env.items()}
    folders = new.get("PATH", os.defpath).split(":")
    # pre-commit's hook names the checkout's interpreter, and looks on PATH when it cannot find that.
    folders += (f"{each}/bin" for each in supplies.folders if _has(supplies, f"{each}/bin/pre-commit"))
    new["PATH"] = ":".join(dict.fromkeys(folders))
    in_checkout = moved(ws.root, top, ws.copies[-1][1])
    if "VIRTUAL_ENV" not in env and (of_poetry := _poetry_environment(in_checkout, env)):
        new["VIRTUAL_ENV"] = of_poetry
    # An environment outside the project cannot be relocated. PYTHONPATH comes before what is installed in it.
    outside = [new.get("VIRTUAL_ENV"), new.get("CONDA_PREFIX"), os.path.realpath(f"{ws.root}/.venv")]
    installed = (path for prefix in outside if prefix and not within(prefix, top) for path in _editable(prefix))
    if ours := [path for path in map(relocation.path, installed) if within(path, top)]:
        new["PYTHONPATH"] = ":".join(dict.fromkeys(filter(None, (*new.get("PYTHONPATH", "").split(":"), *ours))))
    return {name: value for name, value in new.items() if value != env.get(name)}


def _has(supplies: Supplies, path: str) -> bool:
    real, layer = supplies.resolve(path)
    return bool(layer.holders(real)) if layer else os.path.exists(real)


def _editable(prefix: str) -> Iterator[str]:
    """The folders from which an environment imports its editable installs."""
    for packages in Path(prefix).glob("lib/python*/site-packages"):
        for file in sorted(packages.glob("*.pth")):
            yield from filter(os.path.isabs, small_text(str(file)).splitlines())
        for file in sorted(packages.glob("__editable__*_finder.py")):
            for mapping in re.findall(r"^MAPPING\b.*", small_text(str(file)), re.MULTILINE):
                yield from map(os.path.dirname, re.findall(r": '(/[^']*)'", mapping))


def _poetry_environment(project: str, env: dict[str, str]) -> str | None:
    """Poetry names an environment after a hash of its project's path, so it would not find it from a worktree."""
    digest = base64.urlsafe_b64encode(hashlib.sha256(os.fsencode(project)).digest()).decode()[:8]
    cache = env.get("POETRY_CACHE_DIR") or f"{env.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')}/pypoetry"
    found = Path(env.get("POETRY_VIRTUALENVS_PATH") or f"{cache}/virtualenvs").glob(f"*-{digest}-py*")
    return max(map(str, found), key=os.path.getmtime, default=None)
