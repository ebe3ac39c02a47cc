"""The files that `service install` writes: the shipped units unchanged, and a drop-in for each with what is local."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fleetctl.exits import CommandError
from fleetctl.private_file import write_private
from fleetd.protocol import places
from fleetd.protocol.toolchain import CERTIFICATE_VARIABLES
from fleetd_client.launch import PLACES, SERVICE_UNIT, SOCKET_UNIT, UNITS

SHIPPED = Path(__file__).with_name("units").resolve()
# This name sorts before the override.conf of `systemctl edit`, so that the person's changes win.
_DROP_INS = {unit: f"{unit}.d/10-install.conf" for unit in UNITS}
_HEADER = "# `fleetctl service install` overwrites this file.\n"
_LONGEST_SOCKET = 107
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_CARRIED = (
    "ANTHROPIC_BASE_URL", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME",
    *_PROXIES, *map(str.lower, _PROXIES), *CERTIFICATE_VARIABLES,
)  # fmt: skip


def carried() -> dict[str, str]:
    """The environment variables that the service copies from this terminal. The API key is never one of them."""
    chosen = {name: value for name in _CARRIED if (value := os.environ.get(name))}
    return {"PATH": os.pathsep.join(dict.fromkeys(filter(_is_outside_projects, os.get_exec_path())))} | chosen


def wanted() -> dict[str, str]:
    """Each file's text, by its path within the manager's folder."""
    socket = places.socket_path()
    with_places = carried() | {name: place() for name, place in PLACES.items()}
    settings = [f"Environment={_quoted(f'{name}={value}')}" for name, value in with_places.items()]
    service = ["[Service]", "ExecStart=", _exec_start(), *settings]
    if len(os.fsencode(socket)) > _LONGEST_SOCKET or socket.endswith((" ", "\\")):
        raise CommandError(
            f"systemd cannot listen on {socket}: a socket's path may have {_LONGEST_SOCKET} bytes at most, and cannot "
            "end in a space or a backslash. Set FLEETD_SOCKET to another path in your shell's profile"
        )
    listen = ["[Socket]", "ListenStream=", f"ListenStream={_literal(socket)}"]
    return {unit: (SHIPPED / unit).read_text(encoding="utf-8") for unit in UNITS} | {
        _DROP_INS[SERVICE_UNIT]: _HEADER + "\n".join(service) + "\n",
        _DROP_INS[SOCKET_UNIT]: _HEADER + "\n".join(listen) + "\n",
    }


def differing(folder: Path, files: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in files.items() if _read(folder / name) != text}


def write(folder: Path, files: Mapping[str, str]) -> None:
    """Only the owner can read the files, because the address of a proxy may hold a password."""
    for name, text in files.items():
        write_private(folder / name, text.encode())


def outdated(folder: Path) -> bool:
    """Whether another version or copy of fleetd wrote the units. Those that a person put there are left to them."""
    if not (drop_in := _read(folder / _DROP_INS[SERVICE_UNIT])):
        return False
    return _exec_start() not in drop_in or any(_read(folder / unit) != _read(SHIPPED / unit) for unit in UNITS)


def present(folder: Path) -> list[Path]:
    return [folder / name for name in (*UNITS, *_DROP_INS.values()) if os.path.lexists(folder / name)]


def remove(folder: Path) -> None:
    """Remove the files that `install` wrote. Any drop-ins that the person added are kept."""
    for path in present(folder):
        path.unlink()
    for name in _DROP_INS.values():
        with suppress(OSError):
            (folder / name).parent.rmdir()


def _is_outside_projects(folder: str) -> bool:
    """Agents can write to a project's own programs, so the service must never look for bwrap or git there."""
    in_virtualenv = os.path.exists(os.path.join(folder, os.pardir, "pyvenv.cfg"))
    return os.path.isabs(folder) and not in_virtualenv and "node_modules" not in Path(folder).parts


def _exec_start() -> str:
    """Return the `ExecStart=` line. Its leading colon stops systemd from expanding `$`.

    systemd refuses a quote or a backslash in a program's path, so such a path is given to a shell as an argument.
    """
    shell = ["/bin/sh", "-c", 'exec "$0" "$@"'] if set(sys.executable) & set("'\"\\") else []
    program, *arguments = map(_quoted, [*shell, sys.executable])
    return " ".join([f'ExecStart=":{program[1:]}', *arguments, "-P -m fleetd.daemon"])


def _quoted(word: str) -> str:
    return '"' + _literal(word).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _literal(text: str) -> str:
    if any(char < " " or char == "\x7f" or "\ud800" <= char <= "\udfff" for char in text):
        name = text.partition("=")[0]
        raise CommandError(f"a unit cannot hold {name!a}, which has a control character or is not UTF-8: change it")
    return text.replace("%", "%%")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return ""
