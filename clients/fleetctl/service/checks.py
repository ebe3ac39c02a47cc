"""What `doctor` looks at."""

import os
import stat
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from fleetctl.service import daemon_control, unit_files, user_manager
from fleetd.protocol import places
from fleetd.protocol.errors import FleetError
from fleetd_client import launch
from fleetd_client.errors import restart_advice
from fleetd_client.link import Link
from fleetd_client.wire import Json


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
    """Run every check. This starts the daemon, because only the daemon can tell if its config and its sandbox work."""
    try:
        status = daemon_control.running() or Link().status
    except (ConnectionError, FleetError) as error:
        yield Check("daemon", Verdict.FAIL, str(error), "mend that, then run `fleetctl doctor` again")
        if (unit := service(None)).verdict is not Verdict.OK:
            yield unit
        return
    if status.get("caller") is not None:
        yield Check("socket", Verdict.OK, f"this is the socket of agent {status['caller']}; the rest is the owner's")
        return
    yield from (_daemon(status), _socket(), _config(status), _key(status))
    yield from (_provider(status, provider) for provider in status.get("providers") or ())
    yield from (_sandbox(status), _search(), service(status))
    yield from _setup()


def _setup() -> Iterator[Check]:
    """What a tree that started in this folder would load. A file that cannot be used stops nothing, so it is a note."""
    try:
        found = Link().call("setup", cwd=os.getcwd())
    except (OSError, FleetError) as error:
        yield Check("set-up", Verdict.NOTE, f"not read: {error}")
        return
    yield Check("set-up", Verdict.OK, ", ".join(found["loaded"]) or "no instructions, skills, commands or roles here")
    yield from (Check("not used", Verdict.NOTE, f"{each['path']}: {each['why']}") for each in found["unused"])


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
    if status.get("default_server_used") is False and status["key_source"] is None:
        return Check("key", Verdict.OK, status["key_note"])
    if status["key_source"] is None and not status.get("key_note"):
        fix = (
            "run `fleetctl restart`, so that it takes this terminal's" if os.environ.get("ANTHROPIC_API_KEY") else None
        )
        fix = fix if fix and not launch.uses_systemd() else "run `fleetctl login`"
        return Check("key", Verdict.FAIL, "the daemon has no API key", fix)
    return _tried("key", status, None, status)


def _provider(status: Json, provider: Json) -> Check:
    check = _tried("provider", status, provider["name"], provider)
    return check._replace(found=f"{provider['name']}: {check.found}")


def _tried(name: str, status: Json, provider: str | None, server: Json) -> Check:
    path = places.key_file(status["state_dir"], provider)
    if os.path.exists(path) and os.stat(path).st_mode & 0o077:
        return Check(name, Verdict.FAIL, f"{path} is not private", f"chmod 600 {path}")
    key = f"the key from {server['key_source']}" if server["key_source"] else f"key: {server.get('key_note') or 'none'}"
    try:
        trial = Link().call("try_key", provider=provider)
    except (ConnectionError, FleetError):  # the checks of the daemon and the config file say why
        return Check(name, Verdict.NOTE, f"{key}; not tried")
    if trial["verdict"] == "works":
        return Check(name, Verdict.OK, f"{key}; a free call to {trial['base_url']} worked")
    if trial["verdict"] == "untried":
        return Check(name, Verdict.NOTE, f"{key}; not tried at {trial['base_url']}", trial["problem"])
    return Check(name, Verdict.FAIL, f"{key}; it does not work at {trial['base_url']}", trial["problem"])


def _sandbox(status: Json) -> Check:
    if problem := status["sandbox_problem"]:
        fix = "do as that says, then run `fleetctl restart`. Until then, every command asks for approval"
        return Check("sandbox", Verdict.FAIL, problem, fix)
    return Check("sandbox", Verdict.OK, "bubblewrap works")


def _search() -> Check:
    if program := places.ripgrep():
        return Check("search", Verdict.OK, f"grep uses {program}")
    found = "ripgrep is not installed for the whole system, so grep is slow in a large repository"
    return Check("search", Verdict.NOTE, found, "run `sudo apt install ripgrep`, or your distribution's equivalent")


def service(status: Json | None) -> Check:
    """Report the first problem with the service. `status` is the running daemon's, or None if none runs."""

    def note(found: str, fix: str | None) -> Check:
        return Check("service", Verdict.NOTE, found, fix)

    install = "run `fleetctl service install`"
    if not launch.uses_systemd():
        if other := launch.unit_socket():
            return note(f"installed for {other}, which is not this terminal's socket", f"to move it here, {install}")
        found = "not in use: fleetctl starts the daemon when needed, and after a reboot trees wait for that"
        return note(found, None if user_manager.manager_problem() else install)
    if status is None and (failure := launch.service_failure()):
        fix = f"mend that, then run `fleetctl restart`. The log is in:\n  {launch.JOURNAL}"
        return Check("service", Verdict.FAIL, f"it has failed: {failure}", fix)
    if status and not daemon_control.is_the_service(status):
        return note("installed, but this daemon was started outside systemd", "run `fleetctl restart`")
    if status and (status["state_dir"], status["config_file"]) != (places.state_dir(), places.config_file()):
        found = f"it uses {status['state_dir']} and {status['config_file']}, and this terminal names other places"
        return note(found, f"set FLEETD_STATE_DIR and FLEETD_CONFIG to match, or {install} to move it")
    if launch.show(launch.SERVICE_UNIT)["UnitFileState"] != "enabled":
        return note("installed, but it does not start at login", install)
    if unit_files.outdated(user_manager.unit_folder()):
        return note("its units are from another version or installation of fleetd", install)
    found = "systemd runs the daemon" if status else "installed, and stopped until a command needs it"
    return Check("service", Verdict.OK, found, user_manager.linger_advice())
