"""Replace an agent's conversation by a summary of it, paid from its wallet."""

from fleetctl.exits import Exit
from fleetctl.term import report
from fleetctl.term.parsing import Args, Parser
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl compact k3x9
"""


def declare(parser: Parser) -> None:
    parser.add_id()


def run(args: Args) -> Exit:
    return report.state_line(Link().read("compact", id=args.id), as_json=args.json)
