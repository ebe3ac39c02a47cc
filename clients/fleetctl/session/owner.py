"""The socket, for commands that only the owner can use."""

from fleetctl.exits import Exit, Failure
from fleetd_client.link import Link


def owners_link(command: str, instead: str = "`fleetctl spawn`") -> Link:
    link = Link()
    if not link.is_owner:
        raise Failure(f"only the owner can use `{command}`, and this is an agent's socket. Use {instead}", Exit.USAGE)
    return link
