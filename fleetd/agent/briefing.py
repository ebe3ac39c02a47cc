"""What an agent is told of the person's own set-up.

All of it goes in messages, so trees in different projects still share one system prompt and tool list.
"""

import os
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from fleetd.agent import prompts
from fleetd.fleet.gates import Caller, Gate
from fleetd.fleet.records import AgentRecord
from fleetd.model.entries import Entry, notice
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.secrets.masking import Secrets
from fleetd.workspace.setup import instructions
from fleetd.workspace.setup.found import Instruction, Prompt, Role, Setup
from fleetd.workspace.setup.reader import Reader

SKILL_LIST_CHARS = 16_000
ROLE_LIST_CHARS = 8_000
LOADED_SKILL_CHARS = 60_000
_WORTH_CACHING = 4_000  # characters. The API caches no prefix that is much shorter
_SHORTEST_DESCRIPTION = 30


def of_tree(setup: Setup, caller: Caller, secrets: Secrets) -> Iterator[Entry]:
    """What every new conversation in the tree starts with. Siblings read it from the cache."""
    always = [each for each in setup.instructions if not each.paths]
    skills = [each for each in setup.skills.values() if each.for_model and caller.may_use("skill")]
    roles = list(setup.roles.values()) if Gate.SPAWNS in caller.gates else []
    parts = [prompts.INSTRUCTIONS.format(text=_joined(always))] if always else []
    parts += [prompts.SKILLS.format(list=_listed(skills, SKILL_LIST_CHARS))] if skills else []
    parts += [prompts.ROLES.format(list=_listed(roles, ROLE_LIST_CHARS))] if roles else []
    if text := "\n\n".join(parts):
        yield replace(notice(secrets.mask_known(text)), shared=len(text) > _WORTH_CACHING)


def of_agent(setup: Setup, agent: AgentRecord, ws: Workspace, secrets: Secrets) -> Iterator[Entry]:
    """Its role's prompt, and the skills that its role names or that it used before a compaction. This blocks."""
    room, loaded = LOADED_SKILL_CHARS, list[str]()
    for skill in filter(None, map(setup.skills.get, reversed(agent.skills))):
        if skill.for_model and len(skill.body) <= room:
            room -= len(skill.body)
            loaded.insert(0, prompts.LOADED_SKILL.format(name=skill.name, text=skill_text(ws, skill)))
    role = setup.roles.get(agent.role or "")
    for text in (*loaded, *([prompts.ROLE.format(name=role.name, prompt=role.prompt)] if role else ())):
        yield notice(secrets.mask_known(text))


def for_files(
    setup: Setup, ws: Workspace, files: Iterable[str], given: Collection[str], secrets: Secrets
) -> Iterator[Entry]:
    """The instructions that come with these files, and that the conversation does not hold yet. This blocks."""
    if found := instructions.for_files(Reader(ws, lambda: secrets), setup, files, given):
        text = secrets.mask_known(prompts.MORE_INSTRUCTIONS.format(text=_joined(found)))
        yield replace(notice(text), gives=tuple(each.label for each in found))


def skill_text(ws: Workspace, skill: Prompt) -> str:
    """In a worktree, a project's skill has its files in that worktree. This blocks."""
    folder = copy if os.path.isdir(copy := instructions.in_own_copy(ws, skill.folder)) else skill.folder
    return prompts.SKILL_FOLDER.format(folder=folder, body=skill.body.replace("${CLAUDE_SKILL_DIR}", folder))


def _joined(found: list[Instruction]) -> str:
    return "\n\n".join(
        f"Instructions from {each.label}{' for ' * bool(each.paths)}{', '.join(each.paths)}:\n\n{each.text}"
        for each in found
    )


def _listed(items: list[Prompt] | list[Role], room: int) -> str:
    """When the list is too long, the longest descriptions are shortened first, and then all are left out."""
    left, most = room - sum(len(each.name) + 5 for each in items), room
    for done, length in enumerate(sorted(len(each.description) for each in items)):
        if length > (share := left // (len(items) - done)):
            most = share
            break
        left -= length
    if most < _SHORTEST_DESCRIPTION:
        names = ", ".join(each.name for each in items)
        return names if len(names) <= room else f"{names[:room].rpartition(', ')[0]}, and more"
    return "\n".join(
        f"- {each.name}: {each.description[:most]}{'…' * (len(each.description) > most)}" for each in items
    )
