"""Stop the daemon. Live trees stand still, and go on when it next starts.

Under systemd it closes the socket too, until the next command or login.
"""

from fleetctl.exits import Exit
from fleetctl.service import daemon_control
from fleetctl.term import screen
from fleetctl.term.parsing import Args, Parser
from fleetd.protocol.figures import plural

EXAMPLES = """\
fleetctl stop
"""


def declare(parser: Parser) -> None:
    """It has no arguments of its own."""


def run(args: Args) -> Exit:
    status = daemon_control.stop()
    if args.json:
        screen.out_json({})
    elif status is None:
        screen.out("no daemon was running")
    elif live := status.get("live_agents"):
        screen.out(f"stopped; {plural(live, 'live agent')} will go on when it next starts")
    else:
        screen.out("stopped")
    return Exit.DONE
