"""What one agent sees where. The file tools, commands and merges all ask here."""

import os

from msgspec.structs import replace

from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.runtime.places import Places
from fleetd.workspace.paths.confine import Shown, Workspace
from fleetd.workspace.paths.names import moved, within
from fleetd.workspace.sandbox.policy import SHARED


def workspace_of(places: Places, tree: Tree, agent: AgentRecord) -> Workspace:
    """The agent's folder with its tree's grants. In a worktree, `hide` and `protect` mean the project's same files."""
    grants = tree.record.grants
    protected, copies = list(grants.protect), []
    for kin in tree.ancestry(agent):
        if (worktree := kin.worktree) and worktree.checkout:
            copies.append((worktree.path, worktree.checkout))
            protected += [
                moved(path, worktree.checkout, worktree.path) if within(path, worktree.checkout) else worktree.path
                for path in protected
                if within(path, worktree.checkout) or within(worktree.checkout, path)
            ]
    scratch = os.path.realpath(places.state_path("scratch", agent.id))
    own = (
        Shown("/tmp", f"{scratch}/tmp", writable=True),
        *(Shown(f"{SHARED}/{name}", f"{scratch}/shared/{name}") for name in ("output", "logs")),
    )
    skills = (folder for folder in grants.skill_dirs if not within(folder, agent.cwd))
    return replace(
        places.workspace(agent.cwd),
        shown=(*(Shown(folder, folder) for folder in (*grants.add_dirs, *skills)), *own),
        hide=tuple(grants.hide),
        protected=tuple(protected),
        project=grants.project,
        aliases=tuple(grants.aliases),
        copies=tuple(reversed(copies)),
    )
