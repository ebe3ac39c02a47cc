"""Stop a chat's turn and its workers, and leave the chat idle."""

from fleetctl.exits import Exit
from fleetctl.term import report
from fleetctl.term.parsing import Args, Parser
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl interrupt k3x9
"""


def declare(parser: Parser) -> None:
    parser.add_id()


def run(args: Args) -> Exit:
    return report.state_line(Link().read("interrupt", id=args.id), as_json=args.json)
