"""`fleetctl completions`."""

import argparse
import os
import re
from contextlib import suppress

from fleetctl.commands import COMMANDS, load
from fleetctl.exits import UsageError
from fleetctl.term import screen
from fleetctl.term.parsing import Args, Parser, Subcommand
from fleetd.protocol.errors import FleetError
from fleetd_client.link import Link

_MOST_TRUNKS = 50


class CompletionsCommand(Subcommand):
    """Print the script that completes commands, options and ids in a shell."""

    examples = """
        fleetctl completions bash > ~/.local/share/bash-completion/completions/fleetctl
        fleetctl completions zsh > "${fpath[1]}/_fleetctl"
        fleetctl completions fish > ~/.config/fish/completions/fleetctl.fish
    """

    def declare(self, parser: Parser) -> None:
        parser.add_argument("shell", nargs="?", choices=("bash", "zsh", "fish"), help="default: the one in $SHELL")
        parser.add_argument("--ids", choices=("agents", "cards"), help=argparse.SUPPRESS)

    def run(self, args: Args) -> None:
        if args.ids:
            # A Tab must neither start a daemon nor print an error.
            with suppress(FleetError, OSError):
                screen.out("\n".join(_words(args.ids)))
            return
        shell = args.shell or os.path.basename(os.environ.get("SHELL", ""))
        if shell not in ("bash", "zsh", "fish"):
            raise UsageError("name a shell: bash, zsh or fish")
        script = _script(shell)
        screen.out_result(args, {"shell": shell, "script": script}, script)


def _script(shell: str) -> str:
    import shtab

    root = Parser("fleetctl")
    root.add_switch("--version", help="print the version")
    commands = root.add_subparsers(parser_class=Parser)
    for name, (_, summary) in COMMANDS.items():
        parser = commands.add_parser(name, help=summary)
        load(name, parser)
        parser.description = summary
        ids = shtab.cmd(f"fleetctl completions --ids {'cards' if name == 'approve' else 'agents'}")
        completers: dict[object, object] = {"ID": ids, "DIR": shtab.DIRECTORY}
        for action in parser.completed:
            action.complete = completers.get(action.metavar, shtab.FILE)  # type: ignore[attr-defined]
    return shtab.complete(root, shell)


def _words(kind: str) -> list[str]:
    link = Link(start=False, patience=0, timeout=5)
    if kind == "cards":
        return [card["id"] for card in link.call("approvals")["approvals"]]
    agents = link.call("agents")["agents"] + link.call("agents", ended=True, trunks=True)["agents"][:_MOST_TRUNKS]
    words = dict.fromkeys(agent[key] for agent in agents for key in ("id", "name"))
    # A model chooses names, and a shell expands the words that it is offered.
    return [word for word in words if re.fullmatch(r"\w[\w.-]*", word)]
