"""What must hold before a chat opens. This loads no terminal library, so a refusal is quick."""

import os

from fleetctl.exits import Exit, Failure
from fleetctl.session.owner import owners_link
from fleetctl.term.screen import STDERR
from fleetd_client.link import Link


def terminal_link(command: str, instead: str) -> Link:
    if not (os.isatty(0) and STDERR.can_redraw):
        raise Failure(f"`{command}` needs a terminal. In a script or a pipe, use {instead}", Exit.USAGE)
    return owners_link(command, instead)
