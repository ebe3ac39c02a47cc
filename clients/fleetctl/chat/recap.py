"""The recent conversation, for a person who comes back to it."""

from collections import deque

from fleetctl.chat import rows
from fleetd.protocol.agents import Agent, Kind
from fleetd.protocol.results import LineType, LogLine, Source
from fleetd_client.async_client import AsyncClient

_MOST_LINES = 30
OPENING_CHARS = 200


class Recap:
    def __init__(self) -> None:
        self.lines: deque[LogLine] = deque(maxlen=_MOST_LINES)
        # The words that began each turn.
        self.openings: dict[int, str] = {}
        self._count = 0

    async def read(self, fleet: AsyncClient, agent: Agent) -> None:
        cursor, more = None, agent.kind is not Kind.GUEST
        while more:
            page = await fleet.log(agent.id, cursor=cursor)
            cursor, more = page.cursor, page.more
            for line in page.lines:
                self._take(line)

    def shown(self, agent: Agent, turns: int) -> list[str]:
        shown = [line for line in self.lines if line.turn > agent.turns - turns]
        found = rows.remark(f"The earlier part is in `fleetctl log {agent.id}`.") if len(shown) < self._count else []
        for line, following in zip(shown, [*shown[1:], None], strict=False):
            found += _rows(line)
            if agent.kind is Kind.CHAT and following is not None and following.turn != line.turn:
                found += ["", *rows.turn(line.turn)]
        return found

    def _take(self, line: LogLine) -> None:
        if line.type is LineType.MAIL and line.source is Source.OWNER:
            self.openings.setdefault(line.turn, line.text[:OPENING_CHARS])
        told = line.source in (Source.OWNER, Source.AGENT, Source.WAKEUP)
        if told or line.is_error or line.type in (LineType.SAID, LineType.TOOL_CALL, LineType.COMPACTED):
            self.lines.append(line)
            self._count += 1


def _rows(line: LogLine) -> list[str]:
    match line.type:
        case LineType.MAIL:
            return rows.mail(line.source, line.sender, line.text)
        case LineType.SAID:
            return rows.said(line.text)
        case LineType.TOOL_CALL:
            return rows.tool_call(line.title or "")
        case LineType.TOOL_RESULT:
            return rows.tool_error(line.text)
    return rows.compacted()
