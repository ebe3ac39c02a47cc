"""Finding a session again: listing the chats that have had a turn, and which branch each session is on."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from acp import schema

from fleetctl.private_file import write_private
from fleetctl.term import sanitise
from fleetctl.term.layout import clip
from fleetd.protocol import places
from fleetd.protocol.agents import Agent, Kind
from fleetd.protocol.errors import FleetError, invalid
from fleetd_client.async_client import AsyncClient

PAGE = 25
_TITLE_CHARS = 80


def title_of(prompt: str) -> str:
    return clip(sanitise.one_line(prompt.lstrip()[: 4 * _TITLE_CHARS]), _TITLE_CHARS)


async def list_page(fleet: AsyncClient, cwd: str | None, cursor: str | None) -> schema.ListSessionsResponse:
    """List the chats, newest first. Editors open a chat with every panel, so whole pages can be of unused ones."""
    if cwd is not None and not os.path.isabs(cwd):
        raise invalid("cwd must be an absolute path")
    sessions: list[schema.SessionInfo] = []
    while True:
        page = await fleet.agents(
            ended=True, trunks=True, kind=Kind.CHAT, folder=cwd, subfolders=False, page_size=PAGE, cursor=cursor
        )
        sessions += [_describe(chat, cwd) for chat in page.agents if chat.turns]
        if (cursor := page.cursor) is None or len(sessions) >= PAGE:
            return schema.ListSessionsResponse(sessions=sessions, next_cursor=cursor)


def _describe(chat: Agent, cwd: str | None) -> schema.SessionInfo:
    return schema.SessionInfo(
        session_id=chat.id,
        cwd=cwd or chat.folder,
        title=title_of(chat.task or chat.name),
        updated_at=timestamp(chat.active_at or chat.created),
    )


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat()


def _branch_file(session: str) -> Path:
    return Path(places.state_dir(), "acp", session)


def remember_branch(session: str, chat: Agent) -> None:
    """An editor keeps only the session's first id, and expects a load to show the branch that it last showed."""
    write_private(_branch_file(session), chat.id.encode())


async def current_branch(fleet: AsyncClient, first: Agent) -> Agent:
    with suppress(FileNotFoundError, FleetError):
        chat = await fleet.get(_branch_file(first.id).read_text())
        if chat.tree == first.tree:  # After a prune, a new tree can get an old id.
            return chat
    return first
