"""Write to an agent. It reads the message before its next step.

A message to an idle chat starts a turn, and one to an ended agent revives it.
"""

from fleetctl.exits import CommandError, Exit
from fleetctl.term import inputs, report
from fleetctl.term.parsing import Args, Parser
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl message k3x9 "Leave the docs alone"
pytest 2>&1 | fleetctl message k3x9 - && fleetctl wait k3x9
"""


def declare(parser: Parser) -> None:
    parser.add_id()
    parser.add_argument("text", metavar="TEXT", help="the message, or - to read it from stdin")
    parser.add_key()


def run(args: Args) -> Exit:
    text = inputs.read_text(inputs.STDIN, errors="replace") if args.text == inputs.STDIN else args.text
    if not text.strip():
        raise CommandError("the message is empty", Exit.USAGE)
    return report.state_line(Link().read("message", id=args.id, text=text, key=args.key), as_json=args.json)
