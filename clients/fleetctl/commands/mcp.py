"""Let another agent delegate to fleetd, as an MCP server on stdin and stdout.

The other agent starts this command, and gets one wallet within these limits.
When it goes away, its workers are cancelled.
"""

import os
import signal
from contextlib import suppress

from fleetctl.exits import Exit, Failure
from fleetctl.session import tree_flags
from fleetctl.term import report, screen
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
        raise Failure(_FOR_AN_AGENT, Exit.USAGE)
    from fleetctl.quick_imports import quick_imports
    from fleetctl.session.owner import owners_link

    with quick_imports():
        import asyncio

        from fleetctl.bridges.mcp.server import serve
        from fleetctl.session import lease
    # A KeyboardInterrupt would wait for the thread that reads stdin. The tether cleans up after any signal.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    link = owners_link("mcp")
    tether.sweep()
    guest = link.call("guest", **{"name": "mcp"} | tree_flags.tree_params(args, link))
    with tether.tied(guest):
        screen.err(report.opening(guest["id"], link.call("limits", id=guest["id"])["summary"]))
        asyncio.run(serve(guest))
    with suppress(ConnectionError):
        report.bill(Link(start=False, patience=0).call("wait", id=guest["id"], timeout=0))
    return Exit.DONE
