"""Allow or refuse a command that waits. `fleetctl approvals` shows the cards."""

from fleetctl.exits import Exit
from fleetctl.term import screen
from fleetctl.term.parsing import Args, Parser
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl approve b7huyv-8
fleetctl approve b7huyv-8 --always
fleetctl approve b7huyv-8 --deny --text "Use the vendored copy"
"""


def declare(parser: Parser) -> None:
    parser.add_id("the card's id, or its agent's id or name")
    answer = parser.add_mutually_exclusive_group()
    answer.add_argument("--deny", action="store_true", help="refuse the command")
    answer.add_argument("--always", action="store_true", help="allow this exact command in this tree from now on")
    parser.add_argument("-m", "--text", "--reason", help="a note for the agent")


def run(args: Args) -> Exit:
    result = Link().call("approve", id=args.id, allow=not args.deny, text=args.text, always=args.always)
    if args.json:
        screen.out_json(result)
    else:
        screen.out("refused" if args.deny else "allowed")
    return Exit.DONE
