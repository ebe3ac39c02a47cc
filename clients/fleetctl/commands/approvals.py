"""List the commands that wait for your approval, from every tree."""

from fleetctl.exits import Exit
from fleetctl.term import cards, screen
from fleetctl.term.parsing import Args, Parser
from fleetctl.term.screen import STDOUT
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl approvals
fleetctl approvals --json | jq -r '.approvals[].command'
"""


def declare(parser: Parser) -> None:
    """It has no arguments of its own."""


def run(args: Args) -> Exit:
    result = Link().read("approvals")
    if args.json:
        screen.out_json(result)
    elif approvals := result.approvals:
        screen.out("\n\n".join("\n".join([*cards.card(each, STDOUT), cards.how_to_answer(each)]) for each in approvals))
    else:
        screen.err("Nothing waits for you.")
    return Exit.DONE
