"""Restart the daemon, as after an upgrade. Live trees carry on.

Outside systemd, the new daemon takes ANTHROPIC_API_KEY from this terminal.
While the config file has a mistake, the old daemon is left running.
"""

from fleetctl.exits import Exit
from fleetctl.service import daemon_control
from fleetctl.term import screen
from fleetctl.term.parsing import Args, Parser
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl restart
"""


def declare(parser: Parser) -> None:
    """It has no arguments of its own."""


def run(args: Args) -> Exit:
    before = daemon_control.restart()
    status = Link().status
    if args.json:
        screen.out_json(status)
    else:
        screen.out(f"{'restarted' if before else 'started'}: version {status['version']}, pid {status['pid']}")
    if status["key_source"] is None and not status.get("key_note"):
        screen.complain("the daemon has no API key: run `fleetctl login`")
    return Exit.DONE
