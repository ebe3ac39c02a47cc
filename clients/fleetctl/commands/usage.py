"""Show what was spent, and the share of input that the cache served."""

from fleetctl.exits import Exit
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.parsing import Args, Parser, count
from fleetctl.term.screen import BOLD
from fleetd.protocol.figures import dollars, plural
from fleetd_client.link import Link
from fleetd_client.wire import Json

EXAMPLES = """\
fleetctl usage
fleetctl usage --by tree --days 1
fleetctl usage --by model --json
"""


_FIGURES = ("REQUESTS", "TOKENS", "CACHED", "SHARE", "COST")


def declare(parser: Parser) -> None:
    parser.add_argument("--by", choices=("day", "tree", "model"), default="day", help="what a row is (default: day)")
    parser.add_argument("--days", type=count(1), default=30, metavar="N", help="how far back to go (default: 30)")


def run(args: Args) -> Exit:
    usage = Link().call("usage", by=args.by, days=args.days)
    if args.json:
        screen.out_json(usage)
        return Exit.DONE
    if usage["rows"]:
        rows: list[list[layout.Cell]] = [
            [sanitise.one_line(f"{row['key']} {row['name'] or ''}"), *_figures(row)] for row in usage["rows"]
        ]
        rows.append([(text, BOLD) for text in ("total", *_figures(usage["total"]))])
        key, spare = args.by.upper(), ("CACHED", "REQUESTS", "SHARE")
        screen.out(layout.table((key, *_FIGURES), rows, right=_FIGURES, spare=spare, flexible=key))
    else:
        screen.out(f"Nothing was spent in the last {plural(args.days, 'day')}.")
    if assumed := usage["total"]["spent"]["assumed"]:
        screen.out(f"{assumed:,} of these tokens are assumed, for requests that were cut off.")
    if usage["daily_usd"] is not None:
        screen.out(f"Today: {dollars(usage['today_usd'])} of the daily {dollars(usage['daily_usd'])}.")
    return Exit.DONE


def _figures(row: Json) -> list[str]:
    spent = row["spent"]
    counts = [f"{number:,}" for number in (row["requests"], spent["tokens"], spent["cached"])]
    return [*counts, f"{row['cache_share']:.0%}", dollars(spent["usd"])]
