"""The `schedule` family."""

from typing import Annotated, Any

from msgspec import Meta

from fleetd.fleet import timers
from fleetd.fleet.gates import Gate
from fleetd.fleet.records import Wakeup
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.params import Params

_YEAR = 366 * 86_400


class Schedule(Params, kw_only=True):
    note: Annotated[str, Meta(pattern=r"\S", max_length=4_000, description="What you will be told when it fires.")]
    after: Annotated[float, Meta(ge=0, le=_YEAR, description="Seconds from now.")]
    every: Annotated[float, Meta(ge=1, le=_YEAR, description="Then repeat at this many seconds.")] | None = None


class Unschedule(Params, kw_only=True):
    id: str


def _shown(request: Request, wakeup: Wakeup) -> dict[str, Any]:
    after = round(max(wakeup.due - request.committer.clock.wall(), 0), 1)
    return {"id": wakeup.id, "after": after, "every": wakeup.every}


async def schedule(request: Request, params: Schedule) -> dict[str, Any]:
    return _shown(request, timers.schedule(*request.me(), params.note, params.after, params.every))


async def schedules(request: Request, params: Params) -> list[dict[str, Any]]:
    return [{**_shown(request, wakeup), "note": wakeup.note} for wakeup in request.me()[1].wakeups]


async def unschedule(request: Request, params: Unschedule) -> str:
    timers.unschedule(*request.me(), params.id)
    return "Removed."


_SCHEDULE = (
    "Have yourself woken later with a note. Then stop calling tools: waiting costs nothing. "
    "You do not end while a wakeup is pending, so unschedule a repeating one when its job is done."
)
OPERATIONS = [
    Operation("schedule", Gate.SCHEDULES, Via.TOOL, Schedule, schedule, _SCHEDULE),
    Operation("schedules", Gate.SCHEDULES, Via.TOOL, Params, schedules, "List your pending wakeups."),
    Operation("unschedule", Gate.SCHEDULES, Via.TOOL, Unschedule, unschedule, "Remove one of your wakeups."),
]
