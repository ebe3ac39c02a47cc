"""Return to any agent: see its recent conversation, follow it, and write to it.

It works as `fleetctl chat` does. Ctrl-D leaves the agent as it is.
"""

from fleetctl.exits import Exit
from fleetctl.session.owner import terminal_link
from fleetctl.term.parsing import Args, Parser

EXAMPLES = """\
fleetctl attach k3x9
fleetctl attach $(fleetctl spawn -d "Upgrade the dependencies")
"""


def declare(parser: Parser) -> None:
    parser.add_id()


def run(args: Args) -> Exit:
    link = terminal_link("attach", "`fleetctl log --follow`, `fleetctl message` or `fleetctl wait`")
    agent = link.read("get", id=args.id)
    from fleetctl.chat.session import converse

    return converse(agent.id, "", is_new=False, as_json=args.json)
