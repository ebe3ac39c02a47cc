"""Top up a tree. A paused one goes on from the step where it stopped."""

from fleetctl.exits import Exit
from fleetctl.term import report
from fleetctl.term.parsing import Args, Parser, count, usd
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl resume k3x9 --add-tokens 300k && fleetctl wait k3x9
fleetctl resume k3x9 --add-usd 5
"""


def declare(parser: Parser) -> None:
    parser.add_id("any agent of the tree")
    parser.add_argument("--add-tokens", type=count(0), metavar="N", help="raise the token limit by this much")
    parser.add_argument("--add-usd", type=usd, metavar="USD", help="raise the dollar limit by this much")
    parser.add_argument("--add-spawns", type=count(0), metavar="N", help="allow this many more workers")
    parser.add_key()


def run(args: Args) -> Exit:
    top_up = {"add_tokens": args.add_tokens, "add_usd": args.add_usd, "add_spawns": args.add_spawns}
    agent = Link().read("resume", id=args.id, key=args.key, **top_up)
    report.state_line(agent, as_json=args.json)
    return Exit.LIMIT if agent.state == "paused" else Exit.DONE
