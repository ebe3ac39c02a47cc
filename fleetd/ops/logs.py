"""`log` and `usage`: what was said, and what it cost."""

from collections.abc import Iterator
from datetime import date, timedelta
from functools import partial

from fleetd.fleet.gates import Gate
from fleetd.fleet.records import PICO, Cost
from fleetd.model.entries import Call, Entry, Role, result_text
from fleetd.model.envelopes import opened
from fleetd.ops.agents import position
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.params import Log, Usage, UsageBy
from fleetd.protocol.results import LineType, LogLine, LogPage, Source, UsageReport, UsageRow
from fleetd.runtime.titles import title
from fleetd.store.history_rows import Bill

_PAGE = 200
_PAGE_BYTES = 2_000_000


async def log(request: Request, params: Log) -> LogPage:
    cursor, size = position(params.cursor) or 0, 0
    lines: list[LogLine] = []
    entries = request.runtime.history.page(request.find(params.id)[1], cursor, _PAGE + 1)
    for cursor, entry in entries[:_PAGE]:  # noqa: B007
        lines += _lines(entry)
        if (size := size + sum(map(len, entry.blocks))) > _PAGE_BYTES:
            break
    return LogPage(lines, str(cursor), more=bool(entries) and cursor < entries[-1][0])


def _lines(entry: Entry) -> Iterator[LogLine]:
    line = partial(LogLine, at=entry.at, turn=entry.turn)
    if entry.carried:
        if entry.role is Role.OPENING:
            yield line(LineType.COMPACTED)
        return
    for block in entry.decoded():
        match block["type"]:
            case "text" if entry.role is Role.ASSISTANT:
                yield line(LineType.SAID, text=block["text"])
            case "text":
                text = opened(block["text"]) if entry.source else block["text"]
                yield line(LineType.MAIL, text=text, source=entry.source or Source.FLEETD, sender=entry.sender)
            case "thinking" if block["thinking"]:
                yield line(LineType.THINKING, text=block["thinking"])
            case "tool_use":
                call = Call(block["id"], block["name"], block["input"])
                yield line(LineType.TOOL_CALL, call=call.id, name=call.name, title=title(call), input=call.input)
            case "tool_result":
                failed = block.get("is_error", False)
                yield line(LineType.TOOL_RESULT, call=block["tool_use_id"], text=result_text(block), is_error=failed)
    if entry.cost is not None:
        yield line(LineType.STEP, text=entry.text, cost=entry.cost.shown())


async def usage(request: Request, params: Usage) -> UsageReport:
    runtime = request.runtime
    since = date.fromisoformat(runtime.clock.today()) - timedelta(days=params.days - 1)
    bills = runtime.history_rows.bills(params.by, since.isoformat())
    requests, input = sum(bill.requests for bill in bills), sum(bill.input for bill in bills)
    total = Bill("total", "", requests, input, sum((bill.cost for bill in bills), Cost()))
    rows = [_row(bill, named=params.by is UsageBy.TREE) for bill in bills]
    return UsageReport(rows, _row(total, named=False), runtime.registry.day.spent / PICO, runtime.settings.daily_usd)


def _row(bill: Bill, *, named: bool) -> UsageRow:
    share = bill.cost.cached / bill.input if bill.input else 0.0
    return UsageRow(bill.key, bill.name if named else None, bill.requests, bill.cost.shown(), share)


_LOG = "A page of an agent's conversation, with each tool call and each step's cost."
OPERATIONS = [
    Operation("log", Gate.ALWAYS, Via.METHOD, Log, log, _LOG, LogPage),
    Operation("usage", Gate.OWNER, Via.METHOD, Usage, usage, "The bill, by day, tree or model.", UsageReport),
]
