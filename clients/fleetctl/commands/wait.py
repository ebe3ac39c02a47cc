"""Wait until an agent ends, pauses or goes idle, and print its result.

The exit status tells the outcome. Ctrl-C and --timeout leave the agent running.
"""

from fleetctl import report, screen, wording
from fleetctl.exits import Exit, status_of_agent
from fleetctl.parsing import Args, Parser, duration
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl wait k3x9
fleetctl wait nightly --timeout 10m --json | jq .subtree_spent
"""


def declare(parser: Parser) -> None:
    parser.add_id()
    parser.add_argument("--timeout", type=duration, metavar="TIME", help="give up after this long, and exit 124")


def run(args: Args) -> Exit:
    agent = Link().call("wait", id=args.id, timeout=args.timeout)
    status = status_of_agent(agent)
    if status is Exit.TIMED_OUT:
        screen.err(f"timed out: {wording.who(agent)} has not finished ({wording.state(agent)[0]})")
    if args.json or status is not Exit.TIMED_OUT:
        report.result(agent, as_json=args.json)
    report.cause(agent)
    return status
