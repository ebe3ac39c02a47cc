"""Reading the config file."""

import re
import tomllib
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from fleetd.model.endpoints import ProviderSettings
from fleetd.protocol.agents import LimitChoices
from fleetd.protocol.errors import FleetError, invalid
from fleetd.protocol.figures import parse_bytes, parse_duration
from fleetd.protocol.places import PROVIDER_NAME
from fleetd.protocol.validation import checked
from fleetd.runtime.projects import ProjectTable
from fleetd.runtime.settings import Settings

MOST_CHARS = 1_000_000
_DURATIONS = ("retention", "stall_timeout", "shutdown_grace", "ceiling", "timeout")


def read_settings(path: str, environ: Mapping[str, str]) -> Settings:
    """A missing file is an empty one."""
    try:
        table = _parsed(_text(Path(path)))
        _check_places(table)
        _check_retention(table.get("retention"))
        for section in (table, table.get("limits"), *_values(table.get("mcp_servers"))):
            _convert_durations(section)
        if isinstance(limits := table.get("limits"), dict) and isinstance(limits.get("max_memory"), str):
            limits["max_memory"] = parse_bytes(limits["max_memory"])
        _check_providers(table.get("providers"))
        _check_projects(table.get("projects"))
        settings = checked(table, Settings)
    except UnicodeDecodeError:
        raise invalid(f"the config file {path} is not UTF-8: save it again as UTF-8") from None
    except RecursionError:
        raise invalid(f"the config file {path} is nested too deeply") from None
    except (OSError, ValueError, FleetError) as error:
        raise invalid(f"the config file {path} cannot be used: {error}") from None
    if base_url := environ.get("ANTHROPIC_BASE_URL"):
        _check_address(base_url, "ANTHROPIC_BASE_URL")
        # As in the SDK, this variable says where the key is to go.
        trusted = [*settings.send_anthropic_key_to, base_url]
        settings = replace(settings, base_url=base_url, send_anthropic_key_to=trusted)
    elif settings.base_url is not None:
        _check_address(settings.base_url, f"base_url in {path}")
    for url in settings.send_anthropic_key_to:
        _check_address(url, f"each entry of send_anthropic_key_to in {path}")
    for name, provider in settings.providers.items():
        _check_address(provider.address, f"base_url under [providers.{name}] in {path}")
    return settings


def _text(file: Path) -> str:
    try:
        file.lstat()  # a broken link is no missing file: the limits that it led to must not lapse in silence
    except FileNotFoundError:
        return ""
    if file.is_fifo():
        raise ValueError("it is a pipe, and fleetd reads it again while it runs")
    with file.open(encoding="utf-8-sig") as stream:
        text = stream.read(MOST_CHARS + 1)
    if len(text) > MOST_CHARS:
        raise ValueError(f"it is longer than {MOST_CHARS:,} characters")
    return text


def _parsed(text: str) -> dict[str, Any]:
    """Text that was copied from a web page can hold curly quotes, or spaces that only look like spaces."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if place := re.search(r"at line (\d+), column (\d+)", str(error)):
            char = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
            if not char.isascii():
                raise ValueError(f"{error}: that is a {unicodedata.name(char, ascii(char)).lower()}") from None
        raise


def _check_places(table: dict[str, Any]) -> None:
    """In TOML a key belongs to the header above it, so one that is added at the end lands in the wrong table."""
    limits = LimitChoices.__struct_fields__
    for name in (name for name in table if name not in Settings.__struct_fields__):
        if name in ProjectTable.__struct_fields__:
            raise ValueError(f'`{name}` belongs under [projects."PATH"]. With "/" as the path, it holds everywhere')
        meant = get_close_matches(name, (*Settings.__struct_fields__, *limits), 1)
        if meant and meant[0] in limits:
            doubt = "" if name in limits else f"unknown key `{name}`, and "
            raise ValueError(f"{doubt}`{meant[0]}` belongs under [limits]")
    sections = [table.get("limits"), table.get("approvals"), *_values(table.get("models"))]
    sections += _values(table.get("projects"))
    for section in _values(table.get("providers")):
        sections.append({key: None for key in section if key != "base_url"} if isinstance(section, dict) else None)
    for section in (*sections, *_values(table.get("mcp_servers"))):
        if isinstance(section, dict) and (key := next(filter(Settings.__struct_fields__.__contains__, section), None)):
            raise ValueError(f"`{key}` belongs at the top of the file, before the first [table]")


def _check_providers(providers: object) -> None:
    """This names the table at fault, which the check of the whole file cannot."""
    for name, table in providers.items() if isinstance(providers, dict) else ():
        if not re.fullmatch(PROVIDER_NAME, name):
            raise ValueError("a provider's name has up to 64 letters, digits, dashes and underscores")
        if isinstance(table, dict) and "api_key" in table:
            raise ValueError(
                f"[providers.{name}]: a key does not belong in this file. "
                f"Store it with `fleetctl login --provider {name}`, or name its variable with `api_key_env`"
            )
        try:
            checked(table, ProviderSettings)
        except FleetError as error:
            raise ValueError(f"[providers.{name}]: {error}") from None


def _check_projects(projects: object) -> None:
    for name, table in projects.items() if isinstance(projects, dict) else ():
        if "\0" in name or not (name == "~" or name.startswith(("/", "~/"))):
            raise ValueError(f'[projects."{name}"]: name a folder that begins with / or ~/, as in [projects."~/shop"]')
        try:
            checked(table, ProjectTable)
        except FleetError as error:
            raise ValueError(f'[projects."{name}"]: {error}') from None


def _check_retention(value: object) -> None:
    """A bare 30 would be seconds, and would delete what was meant to be kept for a month."""
    if value is not None and not str(value).strip()[-1:].isalpha():
        raise ValueError('retention: give it a unit, as in "30d", or leave it out to keep everything')


def _values(table: object) -> list[Any]:
    return list(table.values()) if isinstance(table, dict) else []


def _convert_durations(section: object) -> None:
    for key in _DURATIONS:
        if isinstance(section, dict) and isinstance(section.get(key), str):
            try:
                section[key] = parse_duration(section[key])
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None


def _check_address(url: str, source: str) -> None:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return
    raise invalid(f"{source} must be an address such as http://127.0.0.1:8080")
