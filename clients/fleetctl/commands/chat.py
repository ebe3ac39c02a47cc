"""Commands that open a conversation in the terminal."""

import os
import re
import time

from fleetctl.exits import Exit
from fleetctl.session import tree_flags
from fleetctl.term import report
from fleetctl.term.parsing import AgentSubcommand, Args, Parser, Subcommand


class ChatCommand(Subcommand):
    """Talk with an agent that can read and change this folder, and delegate.

    Type while it works to steer it. Ctrl-C interrupts the turn, and Ctrl-D leaves
    it running. /help lists the commands.
    """

    examples = """
        fleetctl chat
        fleetctl chat --read-only --max-usd 2 "How does the cache work?"
        fleetctl chat --name parser --worktree
    """

    def declare(self, parser: Parser) -> None:
        parser.usage = "%(prog)s [options] [MESSAGE]"
        parser.add_argument("message", metavar="MESSAGE", nargs="?", default="", help="the first message")
        tree_flags.add_tree_flags(parser)

    def run(self, args: Args) -> Exit:
        link = tree_flags.terminal_link("chat", "`fleetctl spawn`")
        params = tree_flags.tree_params(args, link, is_attended=True)
        params.setdefault("name", _name_in(params["cwd"]))
        # This slow import comes before the spawn, so that a Ctrl-C during it leaves no chat behind.
        from fleetctl.chat.session import converse

        agent = link.read("spawn", kind="chat", **params)
        report.opened(link, agent)
        return converse(agent.id, args.message, is_new=True, as_json=args.json)


def _name_in(folder: str) -> str:
    """A chat has no task to be named after, so where and when it began tell it from the others."""
    place = "-".join(re.findall(r"[^\W_]+", os.path.basename(folder).lower()))[:16].rstrip("-")
    return f"{place or 'chat'}-{time.strftime('%H%M')}"


class AttachCommand(AgentSubcommand):
    """Return to any agent: see its recent conversation, follow it, and write to it.

    It works as `fleetctl chat` does. Ctrl-D leaves the agent as it is.
    """

    examples = """
        fleetctl attach k3x9
        fleetctl attach $(fleetctl spawn -d "Upgrade the dependencies")
    """

    def run(self, args: Args) -> Exit:
        link = tree_flags.terminal_link("attach", "`fleetctl log --follow`, `fleetctl message` or `fleetctl wait`")
        agent = link.read("get", id=args.id)
        from fleetctl.chat.session import converse

        return converse(agent.id, "", is_new=False, as_json=args.json)
