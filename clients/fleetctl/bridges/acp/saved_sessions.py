"""Finding a session again: listing the chats that have had a turn, and which branch each session is on."""

import os
from collections.abc import AsyncIterator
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
from fleetd.protocol.results import Source
from fleetd_client.async_client import AsyncClient

PAGE = 25
_TITLE_CHARS = 80


def title_of(prompt: str) -> str:
    return clip(sanitise.one_line(prompt.lstrip()[: 4 * _TITLE_CHARS].partition("\n")[0]), _TITLE_CHARS)


async def list_page(fleet: AsyncClient, cwd: str | None, cursor: str | None) -> schema.ListSessionsResponse:
    """List the chats, newest first. A cursor joins the daemon's cursor of a page and the last id listed from it."""
    if cwd is not None and not os.path.isabs(cwd):
        raise invalid("cwd must be an absolute path")
    start, colon, after = (cursor or ":").partition(":")
    if not colon:
        raise invalid("cursor: pass the one from the page before, unchanged")
    folder, last = cwd and os.path.realpath(cwd), None
    sessions: list[schema.SessionInfo] = []
    async for place, trunk in _trunks(fleet, start):
        if after:
            after = "" if trunk.id == after else after
        elif trunk.kind is Kind.CHAT and trunk.turns and folder in (None, trunk.cwd, _home(trunk)):
            if len(sessions) == PAGE:
                return schema.ListSessionsResponse(sessions=sessions, next_cursor=last)
            sessions.append(await _describe(fleet, trunk, cwd or _home(trunk)))
            last = f"{place}:{trunk.id}"
    return schema.ListSessionsResponse(sessions=sessions)


async def _trunks(fleet: AsyncClient, cursor: str | None) -> AsyncIterator[tuple[str, Agent]]:
    while cursor is not None:
        found = await fleet.agents(ended=True, trunks=True, cursor=cursor or None)
        for trunk in found.agents:
            yield cursor, trunk
        cursor = found.cursor


def _home(chat: Agent) -> str:
    """The folder that the editor has open, which is not the chat's own if that is in a worktree."""
    if (worktree := chat.worktree) is None:
        return chat.cwd
    return os.path.normpath(os.path.join(worktree.repository, os.path.relpath(chat.cwd, worktree.path)))


async def _describe(fleet: AsyncClient, chat: Agent, cwd: str) -> schema.SessionInfo:
    """Only the log's first page is read, so a long chat's time is that of its early turns."""
    lines = (await fleet.log(chat.id)).lines
    opening = next((line.text for line in lines if line.source is Source.OWNER), chat.name)
    updated = datetime.fromtimestamp(lines[-1].at if lines else chat.created, UTC)
    return schema.SessionInfo(session_id=chat.id, cwd=cwd, title=title_of(opening), updated_at=updated.isoformat())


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
