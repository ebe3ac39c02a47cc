"""Reading the config file."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fleetd.protocol.durations import parse_duration
from fleetd.protocol.errors import FleetError, invalid
from fleetd.protocol.validation import checked
from fleetd.runtime.settings import Settings

MOST_CHARS = 1_000_000
_DURATIONS = ("retention", "stall_timeout", "shutdown_grace", "ceiling", "timeout")


def read_settings(path: str, environ: Mapping[str, str]) -> Settings:
    """A missing file is an empty one."""
    try:
        table = tomllib.loads(_text(Path(path)))
        for section in (table, table.get("limits"), *_values(table.get("mcp_servers"))):
            _convert_durations(section)
        if base_url := environ.get("ANTHROPIC_BASE_URL"):
            table["base_url"] = base_url
        settings = checked(table, Settings)
    except UnicodeDecodeError:
        raise invalid(f"the config file {path} is not UTF-8: save it again as UTF-8") from None
    except RecursionError:
        raise invalid(f"the config file {path} is nested too deeply") from None
    except (OSError, ValueError, FleetError) as error:
        raise invalid(f"the config file {path} cannot be used: {error}") from None
    if settings.base_url is not None and not _is_http(settings.base_url):
        source = "ANTHROPIC_BASE_URL" if base_url else f"base_url in {path}"
        raise invalid(f"{source} must be an address such as http://127.0.0.1:8080")
    return settings


def _text(file: Path) -> str:
    if not file.exists():
        return ""
    if file.is_fifo():
        raise ValueError("it is a pipe, and fleetd reads it again for each tree")
    with file.open(encoding="utf-8-sig") as stream:
        text = stream.read(MOST_CHARS + 1)
    if len(text) > MOST_CHARS:
        raise ValueError(f"it is longer than {MOST_CHARS:,} characters")
    return text


def _values(table: object) -> list[Any]:
    return list(table.values()) if isinstance(table, dict) else []


def _convert_durations(section: object) -> None:
    for key in _DURATIONS:
        if isinstance(section, dict) and isinstance(section.get(key), str):
            try:
                section[key] = parse_duration(section[key])
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
