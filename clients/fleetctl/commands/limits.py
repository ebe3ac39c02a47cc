"""Show the limits of a new tree, or of a running one, and the most they allow.

Limits multiply, so try flags here before you give them to `spawn`.
"""

from fleetctl.exits import CommandError, Exit
from fleetctl.session import tree_flags
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.parsing import Args, Parser
from fleetd.protocol.durations import format_duration
from fleetd.protocol.figures import dollars, plural
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl limits
fleetctl limits --fuel 1 --max-steps 10
fleetctl limits k3x9
"""


def declare(parser: Parser) -> None:
    parser.add_id("show the limits of this agent's tree", optional=True)
    parser.add_argument("--model", help="the model, which decides whether there is a dollar limit")
    tree_flags.add_limit_flags(parser)


def run(args: Args) -> Exit:
    chosen = tree_flags.chosen_limits(args)
    if args.id is not None and (chosen or args.model):
        raise CommandError(
            "a tree keeps its limits: leave out the flags, or raise one with `fleetctl resume`", Exit.USAGE
        )
    worst = Link().call("limits", id=args.id, limits=chosen or None, model=args.model)
    if args.json:
        screen.out_json(worst)
        return Exit.DONE
    rows = [
        (flag, _value(key, worst["limits"][key]), meaning.partition(", such as")[0])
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
    if worst["daily_usd"] is not None:
        totals.append(("each day", f"{dollars(worst['daily_usd'])} for all trees together"))
    screen.out(layout.pairs([(f"  {label}", value) for label, value in totals]))
    return Exit.DONE


def _value(key: str, value: float | None) -> str:
    if value is None:
        return "none"
    if key == "ceiling":
        return format_duration(value)
    return dollars(value) if key == "max_tree_usd" else f"{value:,}"
