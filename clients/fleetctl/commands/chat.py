"""Commands that open a conversation in the terminal."""

import os
import re
import time

from fleetctl.exits import CommandError, Exit, UsageError
from fleetctl.session import tree_flags
from fleetctl.term import mentions, report
from fleetctl.term.parsing import AgentSubcommand, Args, Parser, Subcommand
from fleetd_client.link import Link


class ChatCommand(Subcommand):
    """Talk with an agent that can read and change this folder, and delegate.

    Type while it works to steer it. Esc interrupts the turn, and Ctrl-D leaves
    it running. @path attaches a file, !command runs it in your own shell, and
    /help lists the commands.
    """

    examples = """
        fleetctl chat
        fleetctl chat --continue
        fleetctl chat --read-only --max-usd 2 "How does the cache work?"
        fleetctl chat --name parser --worktree
    """

    def declare(self, parser: Parser) -> None:
        parser.usage = "%(prog)s [options] [MESSAGE]"
        parser.add_argument("message", metavar="MESSAGE", nargs="?", default="", help="the first message")
        parser.add_argument(
            "-c", "--continue", dest="returns", action="store_true", help="return to this folder's last conversation"
        )
        parser.add_files("attach an image, a PDF or a text file to the first message")
        tree_flags.add_tree_flags(parser)

    def run(self, args: Args) -> Exit:
        link = tree_flags.terminal_link("chat", "`fleetctl spawn`")
        files = " ".join(map(_mention_of, args.file))
        # With no message yet, the files wait on the line, where the person can see them and write the rest.
        message, draft = (f"{args.message} {files}".rstrip(), "") if args.message else ("", files and f"{files} ")
        if args.returns:
            id = _last_conversation(link, args)
            from fleetctl.chat.session import converse

            return converse(id, message, is_new=False, as_json=args.json, draft=draft)
        params = tree_flags.tree_params(args, link, is_attended=True)
        params.setdefault("name", _name_in(params["cwd"]))
        # This slow import comes before the spawn, so that a Ctrl-C during it leaves no chat behind.
        from fleetctl.chat.session import converse

        agent = link.read("spawn", kind="chat", **params)
        report.opened(link, agent)
        return converse(agent.id, message, is_new=True, as_json=args.json, draft=draft)


def _mention_of(file: str) -> str:
    if not os.path.isfile(file):
        raise UsageError(f"--file {file}: " + ("it is not a regular file" if os.path.exists(file) else "no such file"))
    return mentions.as_mention(os.path.abspath(file))


def _last_conversation(link: Link, args: Args) -> str:
    """The chat or branch of this folder that was used last."""
    if flags := [flag for flag in tree_flags.given_flags(args) if flag != "--cwd"]:
        raise UsageError(f"{flags[0]} is for a new chat. With --continue, the conversation keeps its own settings")
    folder = os.path.realpath(os.path.expanduser(args.cwd or "."))
    used = [chat for chat in link.agents(folder=folder, subfolders=False, kind="chat", ended=True) if chat["turns"]]
    if not used:
        raise CommandError(
            f"there is no earlier conversation in {folder}. `fleetctl chat` starts one, and "
            "`fleetctl agents --all` lists the runs of every folder"
        )
    return str(max(used, key=lambda chat: chat["active_at"])["id"])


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
