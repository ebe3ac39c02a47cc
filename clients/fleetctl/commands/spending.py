"""Commands that show what a run may spend, and what was spent."""

from fleetctl.exits import UsageError
from fleetctl.session import tree_flags
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.parsing import Args, Parser, Subcommand, count
from fleetctl.term.screen import BOLD
from fleetd.protocol.figures import dollars, format_bytes, format_duration, plural
from fleetd_client.link import Link
from fleetd_client.wire import Json

_FIGURES = ("REQUESTS", "TOKENS", "CACHED", "SHARE", "COST")


class LimitsCommand(Subcommand):
    """Show the limits of a new tree, or of a running one, and the most they allow.

    Limits multiply, so try flags here before you give them to `spawn`.
    """

    examples = """
        fleetctl limits
        fleetctl limits --fuel 1 --max-steps 10
        fleetctl limits k3x9
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id("show the limits of this agent's tree", optional=True)
        parser.add_argument("--model", help="the model, which decides whether there is a dollar limit")
        parser.add_argument("--attempts", type=count(1), metavar="N", help="count this many attempts")
        tree_flags.add_limit_flags(parser)

    def run(self, args: Args) -> None:
        chosen = tree_flags.chosen_limits(args)
        if args.id is not None and (chosen or args.model or args.attempts):
            raise UsageError("a tree keeps its limits: leave out the flags, or raise one with `fleetctl resume`")
        worst = Link().call("limits", id=args.id, limits=chosen or None, model=args.model, attempts=args.attempts)
        if args.json:
            screen.out_json(worst)
            return
        rows = [
            (flag, _value(key, worst["limits"].get(key)), meaning.partition(", such as")[0])
            for key, (flag, _, _, meaning) in tree_flags.LIMIT_FLAGS.items()
        ]
        screen.out(layout.table(("LIMIT", "VALUE", "BOUNDS"), rows, right=["VALUE"], spare=["BOUNDS"]))
        screen.out(f"\nThe worst case of one turn on {sanitise.one_line(worst['model'])}:")
        totals = [
            ("agents", f"{worst['agents']:,}, in {plural(worst['generations'], 'generation')}"),
            ("requests", f"{worst['requests']:,}"),
            ("tokens", f"{worst['tokens']:,}"),
            ("dollars", "unknown: the model has no price" if worst["usd"] is None else dollars(worst["usd"])),
            ("time", format_duration(worst["seconds"])),
        ]
        if worst["renewals"]:
            totals.insert(2, ("renewals", f"{worst['renewals']} in each wait, which cost less than one cache miss"))
        if worst["daily_usd"] is not None:
            totals.append(("each day", f"{dollars(worst['daily_usd'])} for all trees together"))
        screen.out(layout.pairs([(f"  {label}", value) for label, value in totals]))


def _value(key: str, value: float | None) -> str:
    if value is None:
        return "none"
    if key == "max_memory":
        return format_bytes(int(value))
    if key == "ceiling":
        return format_duration(value)
    return dollars(value) if key == "max_tree_usd" else f"{value:,}"


class UsageCommand(Subcommand):
    """Show what was spent, and the share of input that the cache served."""

    examples = """
        fleetctl usage
        fleetctl usage --by tree --days 1
        fleetctl usage --by model --json
    """

    def declare(self, parser: Parser) -> None:
        parser.add_argument(
            "--by", choices=("day", "tree", "model"), default="day", help="what a row is (default: day)"
        )
        parser.add_argument("--days", type=count(1), default=30, metavar="N", help="how far back to go (default: 30)")

    def run(self, args: Args) -> None:
        usage = Link().call("usage", by=args.by, days=args.days)
        if args.json:
            screen.out_json(usage)
            return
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


def _figures(row: Json) -> list[str]:
    spent = row["spent"]
    counts = [f"{number:,}" for number in (row["requests"], spent["tokens"], spent["cached"])]
    return [*counts, f"{row['cache_share']:.0%}", dollars(spent["usd"])]
