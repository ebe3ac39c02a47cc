"""The demo, which needs no key."""

from fleetctl.exits import Exit
from fleetctl.term.parsing import Args, Subcommand


class DemoCommand(Subcommand):
    """Show the seatbelts at work, with no key and at no cost.

    A daemon of its own reads this folder with the real file tools, for a scripted
    model. Nothing is changed, and nothing leaves this machine.
    """

    examples = "fleetctl demo"

    def run(self, args: Args) -> Exit:
        from fleetctl.demo.run import run_demo

        return run_demo(as_json=args.json)
