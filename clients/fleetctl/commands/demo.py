"""Show the seatbelts at work, with no key and at no cost.

A daemon of its own reads this folder with the real file tools, for a scripted
model. Nothing is changed, and nothing leaves this machine.
"""

from fleetctl.exits import Exit
from fleetctl.term.parsing import Args, Parser

EXAMPLES = """\
fleetctl demo
"""


def declare(parser: Parser) -> None:
    pass


def run(args: Args) -> Exit:
    from fleetctl.demo.run import run_demo

    return run_demo(as_json=args.json)
