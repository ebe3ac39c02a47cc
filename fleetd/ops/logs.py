"""`log` and `usage`: what was said, and what it cost."""

from datetime import date, timedelta

from fleetd.fleet.costs import PICO, Cost
from fleetd.fleet.gates import Gate
from fleetd.ops.listing import position
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.params import Log, Usage, UsageBy
from fleetd.protocol.results import LogPage, UsageReport, UsageRow
from fleetd.runtime.describe import lines_of
from fleetd.store.history_rows import Bill


async def log(request: Request, params: Log) -> LogPage:
    cursor = position(params.cursor) or 0
    entries, following = request.runtime.history.page(request.find(params.id)[1], cursor)
    lines = [line for _, entry in entries for line in lines_of(entry)]
    return LogPage(lines, str(entries[-1][0] if entries else cursor), more=following is not None)


async def usage(request: Request, params: Usage) -> UsageReport:
    committer, daily_usd = request.committer, request.runtime.settings.now.daily_usd
    since = date.fromisoformat(committer.clock.today()) - timedelta(days=params.days - 1)
    bills = committer.history_rows.bills(params.by, since.isoformat())
    requests, input = sum(bill.requests for bill in bills), sum(bill.input for bill in bills)
    total = Bill("total", "", requests, input, sum((bill.cost for bill in bills), Cost()))
    rows = [_row(bill, named=params.by is UsageBy.TREE) for bill in bills]
    return UsageReport(rows, _row(total, named=False), committer.registry.day.spent / PICO, daily_usd)


def _row(bill: Bill, *, named: bool) -> UsageRow:
    share = bill.cost.cached / bill.input if bill.input else 0.0
    return UsageRow(bill.key, bill.name if named else None, bill.requests, bill.cost.shown(), share)


_LOG = "A page of an agent's conversation, with each tool call and each step's cost."
OPERATIONS = [
    Operation("log", Gate.ALWAYS, Via.METHOD, Log, log, _LOG, LogPage),
    Operation("usage", Gate.OWNER, Via.METHOD, Usage, usage, "The bill, by day, tree or model.", UsageReport),
]
