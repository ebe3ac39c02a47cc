"""Commands that serve another protocol on stdin and stdout."""

import os
import signal
import stat
from contextlib import suppress

from fleetctl.exits import UsageError
from fleetctl.session import tree_flags
from fleetctl.term import report
from fleetctl.term.parsing import Args, Parser, Subcommand
from fleetd_client.link import Link

_FOR_AN_EDITOR = """\
an editor starts this command, and talks to it through pipes. In Zed's settings.json:
  "agent_servers": {"fleetd": {"type": "custom", "command": "fleetctl", "args": ["acp"]}}
To talk in a terminal, use `fleetctl chat`."""
_FOR_AN_AGENT = """\
another agent starts this command, and talks to it through pipes. In its MCP settings:
  "mcpServers": {"fleetd": {"command": "fleetctl", "args": ["mcp", "--max-usd", "5"]}}"""


class AcpCommand(Subcommand):
    """Serve an editor over the Agent Client Protocol, on stdin and stdout.

    The editor starts this command. Each of its sessions is a chat with a wallet
    of its own, within these limits. Closing the editor leaves the work running.
    """

    examples = """
        fleetctl acp
        fleetctl acp --max-usd 5 --worker-model claude-haiku-5-5
        acpx --agent "fleetctl acp --read-only" exec "Explain this repo"
    """

    def declare(self, parser: Parser) -> None:
        parser.usage = "%(prog)s [options]"
        parser.add_switch("--login", help="run `fleetctl login`; editors add this when you sign in")
        tree_flags.add_tree_flags(parser)

    def run(self, args: Args) -> None:
        if args.login:
            from fleetctl.commands import login

            login.LoginCommand().run(Args(provider=None, force=False, forget=False, pasted=[], json=args.json))
            return
        if stat.S_IFMT(os.fstat(0).st_mode) not in (stat.S_IFIFO, stat.S_IFSOCK) or stat.S_ISREG(os.fstat(1).st_mode):
            raise UsageError(_FOR_AN_EDITOR)
        tree_flags.start_daemon_meanwhile()
        import asyncio

        from fleetctl.bridges.acp.bridge import serve

        asyncio.run(serve(args))


class McpCommand(Subcommand):
    """Let another agent delegate to fleetd, as an MCP server on stdin and stdout.

    The other agent starts this command, and gets one wallet within these limits.
    When it goes away, its workers are cancelled.
    """

    examples = """
        fleetctl mcp --max-usd 2 --read-only
        codex mcp add fleetd -- fleetctl mcp --max-usd 5 --max-spawns 20
    """

    def declare(self, parser: Parser) -> None:
        parser.usage = "%(prog)s [options]"
        tree_flags.add_tree_flags(parser, has_model=False)

    def run(self, args: Args) -> None:
        if os.isatty(0):
            raise UsageError(_FOR_AN_AGENT)
        tree_flags.start_daemon_meanwhile()
        import asyncio

        from fleetctl.bridges.mcp.server import serve

        # A KeyboardInterrupt would wait for the thread that reads stdin. The lease ends the guest after any signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        link = tree_flags.owners_link("mcp")
        guest = link.read("guest", **{"name": "mcp"} | tree_flags.tree_params(args, link))
        report.opened(link, guest)
        asyncio.run(serve(guest.id, guest.socket))
        with suppress(ConnectionError):
            report.bill(Link(start=False, patience=0).read("get", id=guest.id))
