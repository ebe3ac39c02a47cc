"""Fork a conversation into a new chat on the same wallet, and print its id."""

from fleetctl.exits import Exit
from fleetctl.term import report
from fleetctl.term.parsing import Args, Parser, count
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl wait $(fleetctl branch k3x9 "Why did you drop the index?")
fleetctl branch k3x9 --turn 2 --name second-try
"""


def declare(parser: Parser) -> None:
    parser.add_id()
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="its first message; without one it starts idle")
    parser.add_argument("--turn", type=count(1), metavar="N", help="keep the conversation up to the end of this turn")
    parser.add_argument("--name", help="a name to use in place of the id")


def run(args: Args) -> Exit:
    agent = Link().read("branch", id=args.id, prompt=args.prompt, name=args.name, turn=args.turn)
    return report.new_id(agent, as_json=args.json)
