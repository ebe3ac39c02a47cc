"""Installing and removing the service. A running daemon is checked before anything changes."""

import os
from contextlib import suppress

from fleetctl.exits import CommandError
from fleetctl.service import daemon_control, unit_files, user_manager
from fleetctl.service.daemon_control import ask_systemd
from fleetd.protocol import places
from fleetd.protocol.errors import FleetError
from fleetd.protocol.figures import plural
from fleetd_client import launch
from fleetd_client.errors import NoDaemon, restart_advice
from fleetd_client.wire import Json

KEY_VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")


def install() -> bool:
    """Install the service, and return whether anything changed. One that is up to date and running is left alone."""
    folder = user_manager.unit_folder()
    changes = unit_files.differing(folder, unit_files.wanted())
    before = _daemon_here()
    in_order = before and daemon_control.is_the_service(before) and not restart_advice(before["version"])
    if in_order and not changes:
        ask_systemd("enable", *launch.UNITS)
        return False
    if before:
        _check_handover(before)
    with launch.start_lock():
        unit_files.write(folder, changes)
        # Stop before the manager reads the new files, so that it still knows which socket file to remove.
        daemon_control.stop()
        launch.systemctl("stop", *launch.UNITS)
        ask_systemd("daemon-reload")
        ask_systemd("enable", *launch.UNITS)
        launch.start_service()
    return True


def uninstall() -> bool:
    """Remove the service, and return whether it was installed. The state, the config and the key are kept."""
    folder = user_manager.unit_folder()
    if not unit_files.present(folder):
        return False
    ask_systemd("daemon-reload")
    for unit in launch.UNITS:
        if launch.show(unit)["LoadState"] == "loaded":
            ask_systemd("disable", "--now", unit)
    launch.systemctl("reset-failed", *launch.UNITS)
    unit_files.remove(folder)
    ask_systemd("daemon-reload")
    return True


def key_advice(status: Json) -> str | None:
    if status["key_source"] is not None or status.get("key_note"):
        return None
    if name := next(filter(os.environ.get, KEY_VARIABLES), None):
        return (
            f"the service has no API key. {name} is set only in this terminal, and a key is never written to a unit. "
            f"Store it with:\n  printenv {name} | fleetctl login"
        )
    return "the service has no API key: run `fleetctl login`"


def _daemon_here() -> Json | None:
    with suppress(NoDaemon, FleetError):
        return daemon_control.running()
    return None


def _check_handover(status: Json) -> None:
    if status.get("caller") is not None:
        raise CommandError("only the owner can install the service, and FLEETD_SOCKET is an agent's socket")
    if status["config_file"] == places.config_file():
        daemon_control.check_can_come_back(status)
    if not status["live_agents"]:
        return
    has = f"the running daemon has {plural(status['live_agents'], 'live agent')}"
    if status["state_dir"] != places.state_dir():
        raise CommandError(
            f"{has} in {status['state_dir']}, and this terminal names {places.state_dir()}. "
            "Set FLEETD_STATE_DIR to the first, or run `fleetctl stop` to leave them behind"
        )
    stored = os.path.exists(places.key_file(places.state_dir()))
    if status["key_source"] in KEY_VARIABLES and not stored and not daemon_control.is_the_service(status):
        raise CommandError(
            f"{has}, and its key is from {status['key_source']}, which the service would not have. "
            "Run `fleetctl login`, then install again"
        )
