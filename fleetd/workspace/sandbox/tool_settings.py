"""Copies of the person's tool settings for a sandbox: their identity and their mirrors, without their credentials."""

import configparser
import io
import json
import os
import re
import subprocess
import tomllib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import tomli_w

from fleetd.protocol.errors import FleetError
from fleetd.protocol.toolchain import names_a_secret, without_credentials
from fleetd.workspace.git import runner
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.atomic import version
from fleetd.workspace.paths.gitconfig import Config, personal_configs
from fleetd.workspace.paths.gitpaths import git_folders, project_top, repositories_above
from fleetd.workspace.sandbox.command import Command

_GIT_KEYS = r"^(user\.(name|email)|core\.(autocrlf|eol|(excludes|attributes)file)|init\.defaultbranch|filter\..*\..*)$"
_GIT_FILES = {"gitignore": "core.excludesfile", "gitattributes": "core.attributesfile"}
_MAY_HOLD_A_SECRET = re.compile(r"pass|secret|token|key| -k ", re.IGNORECASE)
_ALLOWED_KEYS = frozenset((
    "registry", "cafile", "strict-ssl", "ignore-scripts", "save-exact", "legacy-peer-deps", "min-release-age",
    "index-url", "extra-index-url", "find-links", "trusted-host", "cert", "require-virtualenv",
    "GOPROXY", "GOPRIVATE", "GONOPROXY", "GOSUMDB", "GONOSUMDB", "GOFLAGS", "GOTOOLCHAIN",
))  # fmt: skip
_GIT_SECONDS = 5


def settings_places(command: Command) -> dict[str, str]:
    """Where each tool looks for its settings, by the name of the copy."""
    home, config = os.path.expanduser("~"), command.place("XDG_CONFIG_HOME", ".config")
    return {
        "gitconfig": f"{home}/.gitconfig",
        "gitignore": f"{config}/git/ignore",
        "gitattributes": f"{config}/git/attributes",
        "npmrc": f"{home}/.npmrc",
        "pip.conf": f"{config}/pip/pip.conf",
        "old-pip.conf": f"{home}/.pip/pip.conf",
        "go.env": f"{config}/go/env",
        "uv.toml": f"{config}/uv/uv.toml",
        "mise.toml": f"{config}/mise/config.toml",
        "cargo.toml": f"{command.place('CARGO_HOME', '.cargo')}/config.toml",
    }


def clean_settings(command: Command) -> dict[str, str]:
    """The text of each copy, by name. A file that is missing or unreadable has none."""
    places, kept = settings_places(command), _personal_git_settings(command)
    for name, key in _GIT_FILES.items():
        places[name] = os.path.expanduser(kept.pop(key, places[name]))
    del places["gitconfig"]
    kept["safe.directory"] = "*"  # Whoever owns a repository, the sandbox confines what its config runs.
    copies = {"gitconfig": "".join(_git_entry(key, value) for key, value in kept.items())}
    by_suffix = {".toml": _toml, ".conf": _ini}
    for name, path in places.items():
        clean: Callable[[str], str] = str if name in _GIT_FILES else by_suffix.get(os.path.splitext(name)[1], _lines)
        lookups.depend_on_content(path)
        with suppress(OSError, ValueError, configparser.Error), open(path, encoding="utf-8-sig") as file:
            copies[name] = clean(file.read())
    return copies


def required_filters(command: Command) -> dict[str, str]:
    """Settings that make git fail when a filter does. It would otherwise commit what that was meant to encrypt."""
    return {f"{name}.required": "true" for name in _encoding_filters(command)}


def _encoding_filters(command: Command) -> list[str]:
    keys = (key.rpartition(".") for _, key, value in _git_settings(command) if value)
    return sorted({name for name, _, last in keys if last in ("clean", "process")})


def _personal_git_settings(command: Command) -> dict[str, str]:
    settings = _git_settings(command)
    # A required filter must work in both directions, and some have no command for checking out.
    decoding = {key for _, key, _ in settings}
    kept = {key: "cat" for name in _encoding_filters(command) if (key := f"{name}.smudge") not in decoding}
    for scope, key, value in settings:
        if scope == "global" and not (key.startswith("filter.") and _MAY_HOLD_A_SECRET.search(value)):
            kept[key] = without_credentials(value)
    return kept


def _git_settings(command: Command) -> list[tuple[str, str, str]]:
    """Each setting's scope, key and value. Git is asked again only when one of its files has changed."""
    root, files, versions = command.workspace.root, personal_configs(), []
    if top := next(repositories_above(root), None):
        own, common = git_folders(top)
        files += (f"{common}/config", f"{own}/config.worktree")
    for file in Config(files).files:
        with suppress(OSError):
            versions.append(version(os.stat(file)))
    try:
        return _ask_git(root, os.path.expanduser("~"), command.place("XDG_CONFIG_HOME", ".config"), *versions)
    except (FleetError, OSError, subprocess.TimeoutExpired):
        lookups.depend_on_unknown()
        return []


@lru_cache(maxsize=256)
def _ask_git(root: str, home: str, config: str, *_versions: object) -> list[tuple[str, str, str]]:
    """Asked from the workspace, so that an identity which depends on the folder is the right one."""
    listed = subprocess.run(
        [
            runner.program(git_folders(project_top(root) or root)[1]),
            "-c",
            "safe.directory=*",
            "config",
            "--null",
            "--show-scope",
            "--get-regexp",
            _GIT_KEYS,
        ],
        cwd=root,
        env={"HOME": home, "XDG_CONFIG_HOME": config},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_GIT_SECONDS,
    )
    fields = listed.stdout.decode(errors="replace").split("\0")
    entries = (entry.partition("\n") for entry in fields[1::2])
    return [(scope, key, value) for scope, (key, _, value) in zip(fields[::2], entries, strict=False)]


def _git_entry(key: str, value: str) -> str:
    path, _, name = key.rpartition(".")
    section, _, subsection = path.partition(".")
    header = f"{section} {json.dumps(subsection, ensure_ascii=False)}" if subsection else section
    return f"[{header}]\n{name} = {json.dumps(value, ensure_ascii=False)}\n"


def _ini(text: str) -> str:
    """The allowed keys of pip's settings, in their sections."""
    parser, copy = configparser.RawConfigParser(strict=False), io.StringIO()
    parser.read_string(text)
    for section in parser.values():
        for key, value in list(section.items()):
            if _is_allowed(key):
                section[key] = without_credentials(value)
            else:
                parser.remove_option(section.name, key)
    parser.write(copy)
    return copy.getvalue()


def _lines(text: str) -> str:
    """The allowed lines of npm's or Go's settings, which are `key=value` with no sections."""
    return "".join(f"{without_credentials(line)}\n" for line in text.splitlines() if _is_allowed(line.split("=")[0]))


def _is_allowed(key: str) -> bool:
    """npm puts a scope before some keys, as in `@scope:registry`."""
    return key.strip().rpartition(":")[2].replace("_", "-") in _ALLOWED_KEYS


def _toml(text: str) -> str:
    return tomli_w.dumps(_without_secrets(tomllib.loads(text)))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        kept = (key for key in value if key not in ("env", "proxy") and not names_a_secret(key))
        return {key: _without_secrets(value[key]) for key in kept}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return without_credentials(value) if isinstance(value, str) else value
