"""What `doctor` looks at."""

import os
import shutil
import stat
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from fleetctl import daemon_control
from fleetd.protocol import places
from fleetd_client import launch
from fleetd_client.link import Link
from fleetd_client.versions import restart_advice
from fleetd_client.wire import Json

_JOURNAL = f"journalctl --user -u {launch.SERVICE_UNIT} -e"


class Verdict(StrEnum):
    OK = "ok"
    NOTE = "note"
    FAIL = "FAIL"


class Check(NamedTuple):
    name: str
    verdict: Verdict
    found: str
    fix: str | None = None


def examine() -> Iterator[Check]:
    """It starts the daemon, which alone can tell whether its config and its sandbox work."""
    try:
        status = daemon_control.running() or Link().status
    except ConnectionError as error:
        yield Check("daemon", Verdict.FAIL, str(error), "mend that, then run `fleetctl doctor` again")
        yield _service()
        return
    if status.get("caller") is not None:
        yield Check("socket", Verdict.OK, f"this is the socket of agent {status['caller']}; the rest is the owner's")
        return
    yield from (_daemon(status), _socket(), _config(status), _key(status), _sandbox(status), _service())


def _daemon(status: Json) -> Check:
    if advice := restart_advice(status["version"]):
        return Check("daemon", Verdict.FAIL, "it is older than this client", advice)
    return Check("daemon", Verdict.OK, f"version {status['version']}, pid {status['pid']}")


def _socket() -> Check:
    path = places.socket_path()
    if (mode := stat.S_IMODE(os.stat(path).st_mode)) & 0o077:
        return Check("socket", Verdict.FAIL, f"{path} has mode {mode:04o}, so it is not private", f"chmod 600 {path}")
    return Check("socket", Verdict.OK, path)


def _config(status: Json) -> Check:
    path = status["config_file"]
    if problem := status["config_problem"]:
        return Check("config", Verdict.FAIL, problem, f"edit {path}")
    return Check("config", Verdict.OK, path if os.path.exists(path) else f"the defaults, as there is no {path}")


def _key(status: Json) -> Check:
    if status["key_source"] is None:
        fix = (
            "run `fleetctl restart`, so that it takes this terminal's" if os.environ.get("ANTHROPIC_API_KEY") else None
        )
        fix = fix if fix and not launch.uses_systemd() else "run `fleetctl login`"
        return Check("key", Verdict.FAIL, "the daemon has no API key", fix)
    path = places.key_file(status["state_dir"])
    if os.path.exists(path) and os.stat(path).st_mode & 0o077:
        return Check("key", Verdict.FAIL, f"{path} is not private", f"chmod 600 {path}")
    return Check("key", Verdict.OK, f"from {status['key_source']} (not tried against the API)")


def _sandbox(status: Json) -> Check:
    if problem := status["sandbox_problem"]:
        fix = "do as that says, then run `fleetctl restart`. Until then, every command asks for approval"
        return Check("sandbox", Verdict.FAIL, problem, fix)
    return Check("sandbox", Verdict.OK, "bubblewrap works")


def _service() -> Check:
    if not launch.uses_systemd():
        found = "not in use: fleetctl starts the daemon when needed, and after a reboot trees wait for that"
        return Check(
            "service", Verdict.NOTE, found, "run `fleetctl service install`" if shutil.which("systemctl") else None
        )
    if launch.systemctl("is-failed", launch.SOCKET_UNIT, launch.SERVICE_UNIT).returncode == 0:
        return Check("service", Verdict.FAIL, "the unit has failed", f"read `{_JOURNAL}`, then run `fleetctl restart`")
    if launch.systemctl("is-enabled", launch.SOCKET_UNIT).returncode:
        fix = f"systemctl --user enable {launch.SOCKET_UNIT}"
        return Check("service", Verdict.NOTE, "installed, but it does not start at login", fix)
    return Check("service", Verdict.OK, "systemd runs the daemon")
