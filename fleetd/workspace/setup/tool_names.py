"""Claude Code's names for tools, as patterns of fleetd's."""

import re

_OWN = {
    "read": ("read",),
    "notebookread": ("read",),
    "glob": ("glob",),
    "ls": ("glob",),
    "grep": ("grep",),
    "write": ("write",),
    "edit": ("edit",),
    "multiedit": ("edit",),
    "notebookedit": ("edit",),
    "bash": ("bash", "job_stop"),
    "webfetch": ("web_fetch",),
    "askuserquestion": ("ask",),
    "ask": ("ask",),
    "skill": ("skill",),
    "agent": ("amnemon", "mnemon"),
    "task": ("amnemon", "mnemon"),
    "amnemon": ("amnemon",),
    "mnemon": ("mnemon",),
    "schedule": ("schedule", "schedules", "unschedule"),
    "croncreate": ("schedule", "schedules", "unschedule"),
    "*": ("*",),
}
_ENTRY = re.compile(r"([\w*.-]+)(?:\(([^()]*)\))?")


def entries(text: str) -> list[tuple[str, str]]:
    """Each tool in a text such as `Read Bash(git diff:*)`, with what it is limited to, or "" for all of it."""
    return [(name, "" if part.strip() == "*" else part.strip()) for name, part in _ENTRY.findall(text)]


def patterns(name: str) -> tuple[str, ...]:
    """There are none for a tool that fleetd does not have. `mcp__server` means all of that server's tools."""
    if name.startswith("mcp__"):
        return (name,) if name.count("__") > 1 else (name, f"{name}__*")
    return _OWN.get(name.lower().replace("_", ""), ())
