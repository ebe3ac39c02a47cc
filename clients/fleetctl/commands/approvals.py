"""Commands that list and answer approval cards."""

from fleetctl.term import cards, screen
from fleetctl.term.parsing import Args, Parser, Subcommand
from fleetctl.term.screen import STDOUT
from fleetd_client.link import Link


class ApprovalsCommand(Subcommand):
    """List the commands that wait for your approval, from every tree."""

    examples = """
        fleetctl approvals
        fleetctl approvals --json | jq -r '.approvals[].command'
    """

    def run(self, args: Args) -> None:
        result = Link().read("approvals")
        if args.json:
            screen.out_json(result)
        elif approvals := result.approvals:
            screen.out("\n\n".join(cards.card_with_advice(each, STDOUT) for each in approvals))
        else:
            screen.err("Nothing waits for you.")


class ApproveCommand(Subcommand):
    """Allow or refuse a command that waits. `fleetctl approvals` shows the cards."""

    examples = """
        fleetctl approve b7huyv-8
        fleetctl approve b7huyv-8 --always
        fleetctl approve b7huyv-8 --deny --text "Use the vendored copy"
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id("the card's id, or its agent's id or name")
        answer = parser.add_mutually_exclusive_group()
        answer.add_argument("--deny", action="store_true", help="refuse the command")
        answer.add_argument("--always", action="store_true", help="allow this exact command in this tree from now on")
        parser.add_argument("-m", "--text", "--reason", help="a note for the agent")

    def run(self, args: Args) -> None:
        result = Link().call("approve", id=args.id, allow=not args.deny, text=args.text, always=args.always)
        screen.out_result(args, result, "refused" if args.deny else "allowed")
