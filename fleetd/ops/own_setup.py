"""A person's own set-up: reading it for a new tree, the `skill` tool, and the `setup` method that reports on it."""

import asyncio

from msgspec.structs import replace

from fleetd.agent import briefing
from fleetd.fleet import progress
from fleetd.fleet.gates import Gate
from fleetd.fleet.tree_records import Grants
from fleetd.ops import grant_checks, roles
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.agents import Access
from fleetd.protocol.errors import FleetError, invalid
from fleetd.protocol.params import AskSetup, OpenTree, Params
from fleetd.protocol.results import Named, SetupReport, Unused
from fleetd.runtime import mcp_sources
from fleetd.runtime.parts import Runtime
from fleetd.workspace.paths.confine import Shown, check_workspace
from fleetd.workspace.results import ToolResult
from fleetd.workspace.setup import scan
from fleetd.workspace.setup.found import Setup
from fleetd.workspace.setup.reader import Reader


def read_setup(runtime: Runtime, grants: Grants, cwd: str) -> tuple[Setup, Grants]:
    """The set-up of a real folder, and the grants with its deny rules, skills and MCP servers. This blocks."""
    shown = tuple(Shown(folder, folder) for folder in grants.add_dirs)
    ws = replace(runtime.places.workspace(cwd), shown=shown, hide=tuple(grants.hide), project=grants.project)
    setup = scan.scan(ws, runtime.secrets_for(grants, cwd).read)
    hide = list(dict.fromkeys((*grants.hide, *setup.denied.hide)))
    try:
        grant_checks.check_globs(hide, cwd)
    except FleetError as error:
        raise invalid(f"with the deny rules in .claude/settings.json, {error.message}") from None
    protect = list(dict.fromkeys((*grants.protect, *setup.denied.protect)))
    grants = replace(grants, hide=hide, protect=protect, skill_dirs=setup.skill_dirs)
    found = mcp_sources.found_for(grants, cwd, runtime.places.hidden, runtime.settings.now, runtime.credentials.scrub)
    setup.mcp_servers, label = list(found.servers), Reader(ws).label
    for each in found.skipped:
        # A settings file that cannot be parsed has been noted with its deny rules.
        if each.name or all(noted.path != label(each.file) for noted in setup.unused):
            why = f"the MCP server {each.name}: {each.cause}" if each.name else each.cause
            setup.unused.append(Unused(label(each.file), runtime.credentials.scrub(why)))
    return setup, mcp_sources.with_found(grants, found)


def summary(setup: Setup) -> str:
    """One line, which is empty if nothing was found."""
    parts = scan.loaded(setup)
    said = [f"Loaded {', '.join(parts)}."] * bool(parts)
    said += (f"{label} cannot be used, so no deny rule in it holds." for label in setup.denied.skipped_files)
    return " ".join(said + [f"`fleetctl doctor` lists {len(setup.unused):,} not used."] * bool(setup.unused))


class Skill(Params, kw_only=True):
    name: str


async def skill(request: Request, params: Skill) -> ToolResult:
    session = request.session
    usable = {name: each for name, each in session.setup.skills.items() if each.for_model}
    if (found := usable.get(name := params.name.strip().removeprefix("/"))) is None:
        if name in session.setup.skills:
            raise invalid(f"only the owner can start the skill {name}, by typing /{name}")
        raise invalid(f"there is no skill {name[:100]!r}. The skills are: {', '.join(usable) or 'none'}")
    text = await asyncio.to_thread(briefing.skill_text, session.workspace, found)
    progress.use_skill(session.agent, name)
    return ToolResult(session.secrets.now.mask_known(text), masked=True)


async def report(request: Request, params: AskSetup) -> SetupReport:
    runtime = request.runtime
    settings = runtime.settings.reload(keep_safeguards=True)
    if params.id is not None and params.cwd is None:
        tree, _ = request.find(params.id)
        setup, models = runtime.setups.of(tree.id), [tree.trunk.model, tree.record.grants.worker_model]
    elif params.cwd is not None and params.id is None:
        setup, models = (
            await asyncio.to_thread(_of_folder, runtime, params.cwd),
            [settings.model, settings.worker_model],
        )
    else:
        raise invalid("give either `id`, for what a tree has loaded, or `cwd`, for what a new one would")
    allowed = [*filter(None, models), *settings.child_models]
    why = "its model {} is not used, because the config file's `child_models` has none of that name"
    of_models = [
        Unused(role.label, why.format(role.model))
        for role in setup.roles.values()
        if role.model and not roles.model_of(role, allowed)
    ]
    return SetupReport(
        loaded=scan.loaded(setup),
        instructions=[each.label for each in setup.instructions],
        skills=[Named(each.name, each.description) for each in setup.skills.values()],
        commands=[Named(each.name, each.description, each.arguments) for each in setup.typed().values()],
        roles=[Named(each.name, each.description) for each in setup.roles.values()],
        mcp_servers=setup.mcp_servers,
        unused=[*setup.unused, *of_models],
    )


def _of_folder(runtime: Runtime, given: str) -> Setup:
    hidden = runtime.places.hidden
    cwd = check_workspace(given, Access.READ, hidden)
    project = runtime.settings.now.project_of(cwd)
    own = Grants(mcp_servers=dict.fromkeys(runtime.settings.now.mcp_servers))
    grants = grant_checks.with_project(own, OpenTree(cwd=cwd), project, cwd, hidden, runtime.credentials.scrub)
    return read_setup(runtime, grants, cwd)[0]


_SKILL = "Load the instructions of a skill that you were told of, before you do a job that it describes."
_SETUP = "The instructions, skills, saved commands and roles of a tree or a folder, and what could not be used."
OPERATIONS = [
    Operation("skill", Gate.ALWAYS, Via.TOOL, Skill, skill, _SKILL),
    Operation("setup", Gate.OWNER, Via.METHOD, AskSetup, report, _SETUP, SetupReport),
]
