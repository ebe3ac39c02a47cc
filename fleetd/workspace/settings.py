"""Copies of the person's tool settings for a sandbox: their identity and their mirrors, without their credentials."""

import json
import os
import subprocess
import tomllib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fleetd.protocol.errors import FleetError
from fleetd.protocol.toolchain import names_a_secret, without_credentials
from fleetd.workspace import git
from fleetd.workspace.command import Command

_GIT_KEYS = r"^(user\.(name|email)|core\.(autocrlf|eol|excludesfile)|init\.defaultbranch|filter\.lfs\..*)$"
_LINE_KEYS = frozenset((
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
    places, kept = settings_places(command), _git_settings(command)
    places["gitignore"] = os.path.expanduser(kept.pop("core.excludesfile", places["gitignore"]))
    del places["gitconfig"]
    copies = {"gitconfig": "".join(_git_entry(key, value) for key, value in kept.items())}
    for name, path in places.items():
        clean: Callable[[str], str] = str if name == "gitignore" else _toml if name.endswith(".toml") else _lines
        with suppress(OSError, ValueError), open(path, encoding="utf-8-sig") as file:
            copies[name] = clean(file.read())
    return copies


def _git_settings(command: Command) -> dict[str, str]:
    """Asked from the workspace, so that an identity which depends on the folder is the right one."""
    try:
        listed = subprocess.run(
            [git.program(), "config", "--null", "--show-scope", "--get-regexp", _GIT_KEYS],
            cwd=command.workspace.root,
            env={"HOME": os.path.expanduser("~"), "XDG_CONFIG_HOME": command.place("XDG_CONFIG_HOME", ".config")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
        )
    except (FleetError, OSError, subprocess.TimeoutExpired):
        return {}
    fields = listed.stdout.decode(errors="replace").split("\0")
    entries = (
        entry.partition("\n") for scope, entry in zip(fields[::2], fields[1::2], strict=False) if scope == "global"
    )
    return {key: value for key, _, value in entries}


def _git_entry(key: str, value: str) -> str:
    section, _, name = key.rpartition(".")
    return f"[{section}]\n{name} = {json.dumps(value, ensure_ascii=False)}\n"


def _lines(text: str) -> str:
    """The allowed keys of a `key = value` file, with its section headers and their continuation lines."""
    kept, keeping = [], False
    for line in text.splitlines():
        if not (line[:1].isspace() and "://" in line.partition("=")[0]):
            key = line.partition("=")[0].strip().rpartition(":")[2].replace("_", "-")
            keeping = line.startswith("[") or key in _LINE_KEYS
        if keeping:
            kept.append(without_credentials(line) + "\n")
    return "".join(kept)


def _toml(text: str) -> str:
    return "".join(f"{entry}\n" for entry in _toml_entries(tomllib.loads(text)))


def _toml_entries(table: dict[str, Any]) -> list[str]:
    return [
        f"{json.dumps(key, ensure_ascii=False)} = {_toml_value(value)}"
        for key, value in table.items()
        if key not in ("env", "proxy") and not names_a_secret(key)
    ]


def _toml_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_toml_entries(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    return json.dumps(without_credentials(value) if isinstance(value, str) else value, ensure_ascii=False, default=str)
