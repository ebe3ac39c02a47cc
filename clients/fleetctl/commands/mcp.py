"""Let another agent delegate to fleetd, as an MCP server on stdin and stdout.

The other agent starts this command, and gets one wallet within these limits.
When it goes away, its workers are cancelled.
"""

import os
import signal
from contextlib import suppress

from fleetctl.exits import CommandError, Exit
from fleetctl.session import tree_flags
from fleetctl.session.owner import owners_link, start_daemon_meanwhile
from fleetctl.term import report
from fleetctl.term.parsing import Args, Parser
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl mcp --max-usd 2 --read-only
codex mcp add fleetd -- fleetctl mcp --max-usd 5 --max-spawns 20
"""
_FOR_AN_AGENT = """\
another agent starts this command, and talks to it through pipes. In its MCP settings:
  "mcpServers": {"fleetd": {"command": "fleetctl", "args": ["mcp", "--max-usd", "5"]}}"""


def declare(parser: Parser) -> None:
    parser.usage = "%(prog)s [options]"
    tree_flags.add_tree_flags(parser)


def run(args: Args) -> Exit:
    if os.isatty(0):
        raise CommandError(_FOR_AN_AGENT, Exit.USAGE)
    start_daemon_meanwhile()
    import asyncio

    from fleetctl.bridges.mcp.server import serve

    # A KeyboardInterrupt would wait for the thread that reads stdin. The lease ends the guest after any signal.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    link = owners_link("mcp")
    guest = link.read("guest", **{"name": "mcp"} | tree_flags.tree_params(args, link))
    report.opened(link, guest)
    asyncio.run(serve(guest.id, guest.socket))
    with suppress(ConnectionError):
        report.bill(Link(start=False, patience=0).read("get", id=guest.id))
    return Exit.DONE
