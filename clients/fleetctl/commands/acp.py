"""Serve an editor over the Agent Client Protocol, on stdin and stdout.

The editor starts this command. Each of its sessions is a chat with a wallet
of its own, within these limits. Closing the editor leaves the work running.
"""

import os
import stat

from fleetctl.exits import CommandError, Exit
from fleetctl.session import tree_flags
from fleetctl.session.owner import start_daemon_meanwhile
from fleetctl.term.parsing import Args, Parser

EXAMPLES = """\
fleetctl acp
fleetctl acp --max-usd 5 --worker-model claude-haiku-5-5
acpx --agent "fleetctl acp --read-only" exec "Explain this repo"
"""
_FOR_AN_EDITOR = """\
an editor starts this command, and talks to it through pipes. In Zed's settings.json:
  "agent_servers": {"fleetd": {"type": "custom", "command": "fleetctl", "args": ["acp"]}}
To talk in a terminal, use `fleetctl chat`."""


def declare(parser: Parser) -> None:
    parser.usage = "%(prog)s [options]"
    parser.add_argument("--login", action="store_true", help="run `fleetctl login`; editors add this when you sign in")
    tree_flags.add_tree_flags(parser)


def run(args: Args) -> Exit:
    if args.login:
        from fleetctl.commands import login

        return login.run(Args(forget=False, pasted=[], json=args.json))
    if stat.S_IFMT(os.fstat(0).st_mode) not in (stat.S_IFIFO, stat.S_IFSOCK) or stat.S_ISREG(os.fstat(1).st_mode):
        raise CommandError(_FOR_AN_EDITOR, Exit.USAGE)
    start_daemon_meanwhile()
    import asyncio

    from fleetctl.bridges.acp.bridge import serve

    asyncio.run(serve(args))
    return Exit.DONE
