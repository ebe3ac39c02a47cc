"""Finding skills and saved commands. Of two with one name, the nearer wins."""

import os

from fleetd.workspace.paths.names import printable, within
from fleetd.workspace.setup import front_matter
from fleetd.workspace.setup.found import Prompt
from fleetd.workspace.setup.front_matter import Fields
from fleetd.workspace.setup.reader import Origin, Reader, UnusableError

DESCRIPTION_CHARS = 1_024


def find_skills(reader: Reader) -> tuple[dict[str, Prompt], list[str]]:
    """The skills, and the real folders that hold them, which agents in a worktree or a subfolder can read too."""
    skills: dict[str, Prompt] = {}
    shown = []
    for base, origin in reader.folders():
        for root in (f"{base}/.agents/skills", f"{base}/.claude/skills"):
            for folder in reader.names_in(root):
                with reader.skipping(f"{folder}/SKILL.md" if os.path.isdir(folder) else folder):
                    skill = _skill(reader, folder, origin)
                    if skill and _add(reader, skills, skill, f"{folder}/SKILL.md"):
                        # A project's link must not open a folder that agents could not read without it.
                        is_trusted = origin is Origin.PERSONAL or skill.folder == folder
                        shown += [root if skill.folder == folder else skill.folder] * is_trusted
    closed = (reader.ws.root, reader.home, *reader.ws.hidden)
    return skills, [each for each in dict.fromkeys(shown) if not any(within(path, each) for path in closed)]


def _skill(reader: Reader, folder: str, origin: Origin) -> Prompt | None:
    if not os.path.isdir(folder):
        if not os.path.exists(folder):
            raise UnusableError("it is a link to nothing")
        if folder.endswith(".md") and os.path.basename(folder) != "README.md":
            raise UnusableError("a skill is a folder that holds a SKILL.md")
        return None
    file = reader.read(f"{folder}/SKILL.md", origin)
    fields, body = front_matter.split(file.text)
    if printable(real := os.path.dirname(file.real)) != real:
        raise UnusableError("the name of its folder is not UTF-8")
    # Some give a title as the name, such as `Release Notes`, and are known by their folder.
    name = given if front_matter.NAME.fullmatch(given := fields.text("name")) else os.path.basename(folder)
    return _prompt(reader, f"{folder}/SKILL.md", name, fields, body, real)


def find_commands(reader: Reader) -> dict[str, Prompt]:
    """`git/push.md` is `/git:push`."""
    commands: dict[str, Prompt] = {}
    for base, origin in reader.folders():
        root = f"{base}/.claude/commands"
        for path in reader.files_below(root, ".md", origin):
            with reader.skipping(path):
                fields, body = front_matter.split(reader.read(path, origin).text)
                name = os.path.relpath(path, root).removesuffix(".md").replace("/", ":")
                _add(reader, commands, _prompt(reader, path, name, fields, body), path)
    return commands


def _prompt(reader: Reader, path: str, name: str, fields: Fields, body: str, folder: str = "") -> Prompt:
    if not (body or fields.text("description")):
        raise UnusableError("it is empty")
    if "hooks" in fields:
        reader.note(path, "its `hooks` are not run")
    description = fields.text("description") or body.partition("\n")[0].lstrip("# ").strip()
    return Prompt(
        front_matter.checked_name(name),
        description[:DESCRIPTION_CHARS],
        body or description,
        folder,
        arguments=fields.text("argument-hint")[:200],
        for_model=bool(folder) and not fields.flag("disable-model-invocation", False),
        for_person=fields.flag("user-invocable", True),
    )


def _add(reader: Reader, found: dict[str, Prompt], new: Prompt, path: str) -> bool:
    first = found.setdefault(new.name, new)
    if first.body != new.body:
        reader.note(path, f"a nearer file has the name {new.name} too")
    return first is new
