"""What must hold before a chat opens. This loads no terminal library, so a refusal is quick."""

import os

from fleetctl.exits import Exit, Failure
from fleetctl.screen import STDERR
from fleetd_client.link import Link


def owners_link(command: str, instead: str) -> Link:
    if not (os.isatty(0) and STDERR.can_redraw):
        raise Failure(f"`{command}` needs a terminal. In a script or a pipe, use {instead}", Exit.USAGE)
    link = Link()
    if not link.is_owner:
        raise Failure(f"only the owner can use `{command}`, and this is an agent's socket. Use {instead}", Exit.USAGE)
    return link
