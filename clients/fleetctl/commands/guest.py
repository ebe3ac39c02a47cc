"""Open a tree with no model, for a program to drive, and print its socket.

Whoever connects to that socket acts as the trunk, within these limits. The
guest lasts until you cancel it.
"""

from fleetctl.exits import Exit
from fleetctl.session import tree_flags
from fleetctl.term import report, screen
from fleetctl.term.parsing import Args, Parser
from fleetd_client.link import Link

EXAMPLES = """\
socket=$(fleetctl guest --name nightly --max-usd 2)
FLEETD_SOCKET=$socket fleetctl spawn "Triage the new issues"
fleetctl cancel nightly
"""


def declare(parser: Parser) -> None:
    parser.usage = "%(prog)s [options]"
    parser.add_key()
    tree_flags.add_tree_flags(parser)


def run(args: Args) -> Exit:
    link = Link()
    guest = link.read("guest", **tree_flags.tree_params(args, link), key=args.key)
    if args.json:
        screen.out_json(guest)
    else:
        report.opened(link, guest)
        screen.out(guest.socket)
    return Exit.DONE
