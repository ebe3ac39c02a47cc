"""List the methods that this socket offers. --json prints the OpenRPC document."""

from fleetctl.exits import Exit
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.parsing import Args, Parser
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl discover
fleetctl discover --json > openrpc.json
"""


def declare(parser: Parser) -> None:
    """It has no arguments of its own."""


def run(args: Args) -> Exit:
    document = Link().call("rpc.discover")
    if args.json:
        screen.out_json(document)
    else:
        rows = [
            (m["name"], sanitise.one_line(m.get("summary") or m.get("description", ""))) for m in document["methods"]
        ]
        screen.out(layout.table(("METHOD", "WHAT IT DOES"), rows))
    return Exit.DONE
