"""The state of one `stream` or `watch`, which lets it continue after a reconnection. There is no I/O here."""

from typing import Any

import msgspec

from fleetd.protocol.agents import STOPPED, Agent, State
from fleetd.protocol.events import AnyEvent, StateEvent
from fleetd_client import wire
from fleetd_client.wire import Json

_SUBSCRIBE, _WAIT = 1, 2
# A decoder works out the union once, where `msgspec.convert` would do so for every event.
_EVENTS = msgspec.json.Decoder(AnyEvent)


class UnknownEvent(msgspec.Struct, kw_only=True):
    """An event that this client is too old to read. `fields` is all of it."""

    seq: int
    agent: str
    type: str
    fields: dict[str, Any]


Event = AnyEvent | UnknownEvent


def stop_key(agent: Agent) -> tuple[object, ...]:
    """A value that differs each time the same agent pauses, goes idle or ends."""
    return agent.id, agent.state, agent.turns if agent.state is State.IDLE else 0, agent.limits, agent.ended_at


class Feed:
    """`params` keeps the position that it has reached, so that a new connection goes on from there.

    With `until_stopped`, a `wait` stays open beside it, which gives back the slot of an agent that is the caller.
    """

    def __init__(self, method: str, *, until_stopped: bool = False, **params: object) -> None:
        self._method, self._until_stopped = method, until_stopped
        self.params: Json = {name: value for name, value in params.items() if value is not None}
        self.subscribed = False
        self._stops_seen: set[tuple[object, ...]] = set()
        self._stopped: Agent | None = None

    @property
    def over(self) -> bool:
        """True once `wait` has answered and the matching `state` event has arrived. They can come in either order."""
        return self._stopped is not None and stop_key(self._stopped) in self._stops_seen

    def opening(self) -> bytes:
        """Return the requests to send on a new connection."""
        self.subscribed = False
        lines = wire.request(_SUBSCRIBE, self._method, self.params)
        if self._until_stopped and self._stopped is None:
            lines += wire.request(_WAIT, "wait", {"id": self.params["id"]})
        return lines

    def take(self, message: Json) -> Event | None:
        match message:
            case {"method": "item", "params": {"cursor": cursor, "item": fields}}:
                self.params["cursor"] = cursor
                return self._event(fields)
            case {"method": "event", "params": fields}:
                self.params["after"] = max(self.params.get("after", 0), fields["seq"])
                return self._event(fields)
            case {"method": _}:
                return None
        result = wire.result_of(message)
        if message["id"] == _WAIT:
            self._stopped = msgspec.convert(result, Agent)
        else:
            self.subscribed = True
            if "seq" in result:
                self.params.setdefault("after", result["seq"])
        return None

    def _event(self, fields: Json) -> Event:
        self.subscribed = True
        try:
            event: AnyEvent = _EVENTS.decode(msgspec.json.encode(fields))
        except msgspec.ValidationError:
            return UnknownEvent(seq=fields["seq"], agent=fields["agent"], type=fields["type"], fields=fields)
        if self._until_stopped and isinstance(event, StateEvent) and event.state in STOPPED:
            self._stops_seen.add(stop_key(event.info))
        return event
