"""Reading a whole set-up, and saying what it holds."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from fleetd.protocol.figures import plural
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.paths.names import some
from fleetd.workspace.secrets.masking import NO_SECRETS, Secrets
from fleetd.workspace.setup import deny_rules, instructions, prompts, roles
from fleetd.workspace.setup.found import Setup
from fleetd.workspace.setup.reader import Reader

_NOT_READ = {
    ".codex/hooks.json": "hooks are not run. `--until COMMAND` does the job of a Stop hook",
    ".codex/prompts": "Codex's old prompts are not read. Move them to .claude/commands, where $0 is the first argument",
    ".codex/rules": "rules for commands are not kept. A command asks when it needs more than the sandbox",
    ".claude/output-styles": "output styles are not used",
}


def scan(ws: Workspace, secrets: Callable[[], Secrets] = lambda: NO_SECRETS) -> Setup:
    """This blocks. The deny rules come first: they hold for the other files too, and `hide` must not undo them."""
    reader = Reader(replace(ws, hide=()), secrets)
    denied = deny_rules.find_denied(reader)
    reader.ws = replace(ws, hide=(*ws.hide, *denied.hide))
    found = instructions.at_start(reader)
    skills, skill_dirs = prompts.find_skills(reader)
    setup = Setup(ws.root, found, skills, prompts.find_commands(reader), roles.find_roles(reader), denied, skill_dirs)
    for base, _ in reader.folders():
        for name, why in _NOT_READ.items():
            if os.path.exists(f"{base}/{name}"):
                reader.note(f"{base}/{name}", why)
    setup.unused = reader.unused
    return setup


def loaded(setup: Setup) -> list[str]:
    """What the set-up holds, as the parts of one short line."""
    files = [each.label for each in setup.instructions if not each.paths]
    counts = {
        "instruction file": len(files) if len(files) > 2 else 0,
        "path rule": len(setup.instructions) - len(files),
        "skill": len(setup.skills),
        "command": len(setup.commands),
        "role": len(setup.roles),
        "deny rule": setup.denied.rules,
        "MCP server": len(setup.mcp_servers),
    }
    return [some(files)] * (0 < len(files) <= 2) + [plural(count, noun) for noun, count in counts.items() if count]
