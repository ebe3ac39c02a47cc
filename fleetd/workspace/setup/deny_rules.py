"""Claude Code's settings files. Their deny rules are kept, and whatever would widen or run something is noted."""

import os
import re

import msgspec
from msgspec import Struct
from wcmatch import glob

from fleetd.protocol import sizes
from fleetd.workspace.paths import globs
from fleetd.workspace.paths.hiding import Hiding
from fleetd.workspace.paths.names import some, within
from fleetd.workspace.setup import tool_names
from fleetd.workspace.setup.found import Denied
from fleetd.workspace.setup.reader import Origin, Reader, UnusableError

_MOST_RULES = 1_000
_RULE = re.compile(r"\s*([\w*.-]+)(?:\(\s*([^\0]*?)\s*\))?\s*")
_QUOTED = re.compile(r"""^(["'])(.+)\1$""")
_CHANGES = ("Edit", "Write", "MultiEdit", "NotebookEdit")
_NOT_USED = {
    "hooks": "its `hooks` are not run. `--until COMMAND` does the job of a Stop hook",
    "env": "its `env` is not used. `--env` passes a variable",
    "enabledPlugins": "its plugins are not loaded",
    "allow": "its `allow` rules are not used, because a file cannot widen what agents may do",
    "ask": "its `ask` rules are not used. A command asks when it needs more than the sandbox",
    "additionalDirectories": "its `additionalDirectories` are not used. `--add-dir` adds a folder",
}


class _Settings(Struct):
    permissions: dict[str, object] = {}
    hooks: object = None
    env: object = None
    plugins: object = msgspec.field(default=None, name="enabledPlugins")


def find_denied(reader: Reader) -> Denied:
    denied, unchangeable = Denied(), list[str]()
    for base, origin in reader.folders():
        for path in filter(os.path.lexists, (f"{base}/.claude/settings.json", f"{base}/.claude/settings.local.json")):
            rules, left_out = None, []
            with reader.skipping(path):
                rules = _rules_in(reader, path, origin)
            if rules is None:
                denied.skipped_files.append(reader.label(path))
            elif rules:  # Otherwise an agent could remove the rules for the next tree.
                unchangeable.append(glob.escape(path))
            for rule in rules or ():
                if isinstance(rule, str) and _apply(reader, rule, base, origin, denied, unchangeable):
                    denied.rules += 1
                else:
                    left_out.append(str(rule)[:100])
            if left_out:
                why = "only Read(PATH), Edit(PATH) and the name of a whole tool that fleetd has are"
                reader.note(path, f"these deny rules are not kept, as {why}: {some(left_out, 5)}")
    denied.protect = _protected(reader, unchangeable)
    return denied


def _rules_in(reader: Reader, path: str, origin: Origin) -> list[object]:
    try:
        settings = msgspec.json.decode(reader.read_settings(path, origin) or "{}", type=_Settings)
    except msgspec.DecodeError as error:
        raise UnusableError(f"none of its deny rules is kept, because it cannot be parsed: {error}") from None
    present = settings.permissions | {"hooks": settings.hooks, "env": settings.env, "enabledPlugins": settings.plugins}
    for key, why in _NOT_USED.items():
        if present.get(key):
            reader.note(path, why)
    rules = settings.permissions.get("deny") or []
    rules = rules if isinstance(rules, list) else [rules]
    if len(rules) > _MOST_RULES:
        reader.note(path, f"only its first {_MOST_RULES:,} deny rules are kept")
    return rules[:_MOST_RULES]


def _apply(reader: Reader, rule: str, base: str, origin: Origin, denied: Denied, unchangeable: list[str]) -> bool:
    if len(rule) > 1_000 or not (found := _RULE.fullmatch(rule)):
        return False
    tool, pattern = found.groups()
    if pattern in (None, "", "*") and (pattern != "*" or tool not in ("Read", *_CHANGES)):
        # A rule for `Edit` covers every tool that changes files, and one for `Read` every tool that shows them.
        names = {"Edit": _CHANGES, "Read": ("Read", "Grep")}.get(tool, (tool,))
        tools = [each for name in names for each in tool_names.patterns(name)]
        denied.tools += tools
        return bool(tools)
    if tool not in ("Read", *_CHANGES):
        return False
    # Quotes may be a part of the name, but were more likely put around it. The rule covers both.
    spellings = dict.fromkeys((pattern, _QUOTED.sub(r"\2", pattern)))
    try:
        anchored = [each for spelling in spellings for each in _anchored(spelling, base, origin, reader.ws.root)]
        globs.compiled(tuple(anchored))
    except Exception:  # wcmatch has no public class for its errors
        return False
    (denied.hide if tool == "Read" else unchangeable).extend(anchored)
    return True


def _anchored(pattern: str, base: str, origin: Origin, cwd: str) -> list[str]:
    """`//a` is absolute, and `/a` starts where the settings are. `./a` is meant for any folder that one works in."""
    if pattern.startswith("//"):
        return globs.anchored(pattern[1:], "/")
    if pattern.startswith("/"):
        return globs.anchored(pattern, base if origin is Origin.PROJECT else f"{base}/.claude")
    if "/" not in pattern.rstrip("/"):
        pattern = pattern.rstrip("/")  # As in a .gitignore file, `secrets/` matches at any depth.
    folders = dict.fromkeys([cwd, base] if origin is Origin.PROJECT else [cwd])
    return [each for folder in folders for each in globs.anchored(pattern, folder)]


def _protected(reader: Reader, patterns: list[str]) -> list[str]:
    """A plain path is protected even if it is missing. A pattern stands for what it matches now."""
    root = reader.ws.root
    plain = {each: path for each in patterns if glob.escape(path := re.sub(r"\\(.)", r"\1", each)) == each}
    paths, magic = list(plain.values()), tuple(each for each in patterns if each not in plain)
    if magic:
        paths += sorted(Hiding(magic, (reader.top,), ()).find([root], reader.ws.hidden))
    paths = list(dict.fromkeys(path for path in paths if within(path, root) or within(root, path)))
    if len(paths) > sizes.PATHS:
        reader.note(root, f"the Edit rules match {len(paths):,} paths, and only {sizes.PATHS:,} are protected")
    return paths[: sizes.PATHS]
