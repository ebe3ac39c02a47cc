"""Connecting as the owner, for the commands that need to. This loads no large library, so a refusal is quick."""

import os
import threading
from contextlib import suppress

from fleetctl.exits import UsageError
from fleetctl.term.screen import STDERR
from fleetd.protocol.errors import FleetError
from fleetd_client.link import Link


def owners_link(command: str, instead: str = "`fleetctl spawn`") -> Link:
    link = Link()
    if not link.is_owner:
        raise UsageError(f"only the owner can use `{command}`, and this is an agent's socket. Use {instead}")
    return link


def terminal_link(command: str, instead: str) -> Link:
    if not (os.isatty(0) and STDERR.can_redraw):
        raise UsageError(f"`{command}` needs a terminal. In a script or a pipe, use {instead}")
    return owners_link(command, instead)


def start_daemon_meanwhile() -> None:
    """Call this before a slow import, so that the daemon starts during it."""

    def start() -> None:
        # The first call that needs the daemon meets the same error, and reports it.
        with suppress(OSError, FleetError):
            Link().call("status")

    threading.Thread(target=start, daemon=True).start()
