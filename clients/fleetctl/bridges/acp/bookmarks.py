"""Which branch a session is on. The editor keeps only the session's first id, and expects what it last showed."""

from contextlib import suppress
from pathlib import Path

from fleetctl.private_file import write_private
from fleetd.protocol import places
from fleetd.protocol.agents import Agent
from fleetd.protocol.errors import FleetError
from fleetd_client.async_client import AsyncClient


def _file(session: str) -> Path:
    return Path(places.state_dir(), "acp", session)


def keep(session: str, chat: Agent) -> None:
    write_private(_file(session), chat.id.encode())


async def current(fleet: AsyncClient, first: Agent) -> Agent:
    with suppress(FileNotFoundError, FleetError):
        chat = await fleet.wait(_file(first.id).read_text(), timeout=0)
        if chat.tree == first.tree:  # After a prune, a new tree can get an old id.
            return chat
    return first
