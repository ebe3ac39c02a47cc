"""Finding roles: Claude Code's agent files, and Codex's. Of two with one name, the nearer wins."""

import os
import tomllib

from fleetd.protocol.agents import Effort
from fleetd.workspace.setup import front_matter, tool_names
from fleetd.workspace.setup.found import Role
from fleetd.workspace.setup.front_matter import Fields
from fleetd.workspace.setup.prompts import DESCRIPTION_CHARS
from fleetd.workspace.setup.reader import Reader, UnusableError

_NOT_USED = {
    "permissionMode": "a file cannot widen what agents may do",
    "hooks": "hooks are not run",
    "mcpServers": "a role has its tree's servers",
    "memory": "agents keep no memory between trees",
}


def find_roles(reader: Reader) -> dict[str, Role]:
    roles: dict[str, Role] = {}
    for base, origin in reader.folders():
        for folder, suffix, parse in ((".claude", ".md", _of_claude), (".codex", ".toml", _of_codex)):
            for path in reader.files_below(f"{base}/{folder}/agents", suffix, origin):
                with reader.skipping(path):
                    role = parse(reader, path, reader.read(path, origin).text)
                    if roles.setdefault(role.name, role) is not role:
                        reader.note(path, f"{roles[role.name].label} has the name {role.name} too")
    return roles


def _of_claude(reader: Reader, path: str, text: str) -> Role:
    fields, body = front_matter.split(text)
    if "name" not in fields and "description" not in fields:
        raise UnusableError("it has no front matter with a `name` and a `description`")
    plans = fields.text("permissionMode") == "plan"  # This mode only narrows.
    for key, why in _NOT_USED.items():
        if key in fields and not (key == "permissionMode" and plans):
            reader.note(path, f"its key `{key}` is not used: {why}")
    steps = fields.text("maxTurns")
    if steps and not (steps.isdecimal() and len(steps) < 10 and int(steps)):
        raise UnusableError("its `maxTurns` must be a number from 1 up")
    denied = [name for key in ("disallowedTools", "disallowed-tools") for name, _ in _tools(fields, key)]
    return Role(
        *_identity(reader, path, fields),
        body,
        tools=_allowed(reader, path, fields) if "tools" in fields else None,
        denied=tuple(each for name in denied for each in tool_names.patterns(name)),
        model=None if (model := fields.text("model")) in ("", "inherit") else model,
        effort=_effort(reader, path, fields.text("effort")),
        max_steps=int(steps) if steps else None,
        skills=tuple(fields.items("skills")),
        worktree=fields.text("isolation") == "worktree",
        read_only=plans,
    )


def _of_codex(reader: Reader, path: str, text: str) -> Role:
    """Its `model` is never one of Claude's, so it is left out."""
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UnusableError(f"it is not valid TOML: {error}") from None
    fields, prompt = Fields(values), values.get("developer_instructions")
    if not isinstance(prompt, str):
        raise UnusableError("it has no `developer_instructions`")
    effort = _effort(reader, path, fields.text("model_reasoning_effort"))
    is_read_only = fields.text("sandbox_mode") == "read-only"
    return Role(*_identity(reader, path, fields), prompt.strip(), effort=effort, read_only=is_read_only)


def _identity(reader: Reader, path: str, fields: Fields) -> tuple[str, str, str]:
    name = front_matter.checked_name(fields.text("name") or os.path.splitext(os.path.basename(path))[0])
    return name, reader.label(path), fields.text("description")[:DESCRIPTION_CHARS]


def _tools(fields: Fields, key: str) -> list[tuple[str, str]]:
    return tool_names.entries(",".join(fields.items(key)))


def _allowed(reader: Reader, path: str, fields: Fields) -> tuple[str, ...]:
    """All of `Bash` would be more than `Bash(git diff:*)` gives. Any worker, though, is within the role's tools."""
    allowed, left_out = list[str](), []
    for name, part in _tools(fields, "tools"):
        own = tool_names.patterns(name)
        if own and (not part or "amnemon" in own):
            allowed += own
        else:
            left_out.append(f"{name}({part})" if part else name)
    if left_out:
        reader.note(path, f"the role works without these tools, which fleetd does not have: {', '.join(left_out)}")
    return tuple(dict.fromkeys(allowed))


def _effort(reader: Reader, path: str, given: str) -> Effort | None:
    effort = next((level for level in Effort if level == given.lower()), None)
    if given and effort is None:
        reader.note(path, f"its effort {given!r} is not used: choose from {', '.join(Effort)}")
    return effort
