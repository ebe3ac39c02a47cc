"""One stream of events across any number of connections, with no I/O."""

from typing import Any

import msgspec

from fleetd.protocol.agents import Agent, State
from fleetd.protocol.events import AnyEvent, StateEvent
from fleetd_client import wire
from fleetd_client.wire import Json

_WATCH, _WAIT = 1, 2


class UnknownEvent(msgspec.Struct, kw_only=True):
    """An event that this client is too old to read. `fields` is all of it."""

    seq: int
    agent: str
    type: str
    fields: dict[str, Any]


Event = AnyEvent | UnknownEvent


def milestone(agent: Agent) -> tuple[object, ...]:
    """What tells one rest of an agent from an earlier pause or end of the same agent."""
    return agent.id, agent.state, agent.turns if agent.state is State.IDLE else 0, agent.limits, agent.ended_at


class Feed:
    """With `until_rest`, a `wait` stays pending beside the watch, which is what gives a calling agent's slot back."""

    def __init__(self, id: str | None, after: int | None, *, text: bool, until_rest: bool) -> None:
        self._id, self._text, self._until_rest = id, text, until_rest
        self._rests: set[tuple[object, ...]] = set()
        self.seq = after
        self.subscribed = False
        self.agent: Agent | None = None

    @property
    def over(self) -> bool:
        """`wait` can answer before the events that led to its answer have all arrived."""
        return self.agent is not None and milestone(self.agent) in self._rests

    def opening(self) -> bytes:
        """What to send on a new connection."""
        self.subscribed = False
        params = {"id": self._id, "after": self.seq, "text": self._text}
        lines = wire.request(_WATCH, "watch", {name: value for name, value in params.items() if value is not None})
        if self._until_rest and self.agent is None:
            lines += wire.request(_WAIT, "wait", {"id": self._id})
        return lines

    def take(self, message: Json) -> Event | None:
        if message.get("method") == "event":
            return self._event(message["params"])
        if "method" in message:
            return None
        result = wire.result_of(message)
        if message["id"] == _WAIT:
            self.agent = msgspec.convert(result, Agent)
        else:
            self.subscribed = True
            self.seq = result["seq"] if self.seq is None else self.seq
        return None

    def _event(self, fields: Json) -> Event:
        self.subscribed = True
        self.seq = max(self.seq or 0, fields["seq"])
        try:
            event: AnyEvent = _EVENTS.decode(msgspec.json.encode(fields))
        except msgspec.ValidationError:
            return UnknownEvent(seq=fields["seq"], agent=fields["agent"], type=fields["type"], fields=fields)
        if (
            self._until_rest
            and isinstance(event, StateEvent)
            and event.state in (State.ENDED, State.PAUSED, State.IDLE)
        ):
            self._rests.add(milestone(event.info))
        return event


# A decoder works out the union once; `msgspec.convert` would do so for every event.
_EVENTS = msgspec.json.Decoder(AnyEvent)
