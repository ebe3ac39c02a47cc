"""Giving a new agent a role. A role only chooses among what the agent's parent and the owner's config allow."""

from collections.abc import Sequence
from difflib import get_close_matches

from fleetd.fleet.records import NewAgent, ToolLimit
from fleetd.protocol.agents import Access, Effort
from fleetd.protocol.errors import invalid
from fleetd.workspace.paths.gitpaths import project_top
from fleetd.workspace.paths.names import some
from fleetd.workspace.setup.found import Role, Setup


def find(setup: Setup, name: str | None) -> Role | None:
    if name is None or name in setup.roles:
        return None if name is None else setup.roles[name]
    if unused := next((each for each in setup.unused if each.path.rpartition(".")[0].endswith(f"/{name}")), None):
        raise invalid(f"role: there is no role {name!r}. {unused.path}: {unused.why}")
    if not setup.roles:
        raise invalid(f"role: there is no role {name!r}, because .claude/agents and .codex/agents hold none")
    closest_first = get_close_matches(name, setup.roles, len(setup.roles), 0)
    raise invalid(f"role: there is no role {name!r}. Choose from {some(closest_first, 20)}")


def model_of(role: Role | None, allowed: Sequence[str]) -> str | None:
    """The first allowed model that the role names, by its id or by a family such as `haiku`."""
    if role is None or role.model is None:
        return None
    wanted = role.model.removesuffix("[1m]")
    of_family = (model for model in allowed if wanted.isalpha() and wanted.lower() in model.lower())
    return wanted if wanted in allowed else next(of_family, None)


def access_of(role: Role | None, asked: Access) -> Access:
    return Access.READ if role and role.read_only else asked


def give(new: NewAgent, role: Role | None, most_effort: Effort | None) -> None:
    if role is None:
        return
    new.role, new.max_steps, new.skills = role.name, role.max_steps, role.skills
    if role.tools is not None or role.denied:
        new.tool_limits += (ToolLimit(role.tools, role.denied),)
    if role.effort is not None:
        new.effort = min(role.effort, most_effort or role.effort, key=list(Effort).index)


def wants_worktree(role: Role | None, new: NewAgent, maker: Access) -> bool:
    """Where there can be no worktree, the role works in place."""
    return role is not None and role.worktree and maker is Access.WRITE and project_top(new.cwd) is not None
