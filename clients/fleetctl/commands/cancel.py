"""Stop an agent and all below it. This returns once their processes are gone."""

from fleetctl.exits import Exit
from fleetctl.term import screen
from fleetctl.term.parsing import Args, Parser
from fleetd.protocol.figures import plural
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl cancel k3x9
"""


def declare(parser: Parser) -> None:
    parser.add_id()


def run(args: Args) -> Exit:
    result = Link().call("agent_cancel", id=args.id)
    if args.json:
        screen.out_json(result)
    elif cancelled := result["cancelled"]:
        screen.out(f"cancelled {plural(len(cancelled), 'agent')}")
    else:
        screen.out("it had already ended")
    return Exit.DONE
