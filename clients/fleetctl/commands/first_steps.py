"""Commands for before the first real run."""

import os
import re
from argparse import SUPPRESS
from getpass import getpass
from pathlib import Path

from fleetctl.exits import CommandError, Exit, UsageError
from fleetctl.private_file import write_private
from fleetctl.term import inputs, sanitise, screen
from fleetctl.term.parsing import Args, Parser, Subcommand
from fleetd.protocol import places

_QUESTION = "API key (from https://console.anthropic.com/settings/keys): "


class DemoCommand(Subcommand):
    """Show the seatbelts at work, with no key and at no cost.

    A daemon of its own reads this folder with the real file tools, for a scripted
    model. Nothing is changed, and nothing leaves this machine.
    """

    examples = "fleetctl demo"

    def run(self, args: Args) -> Exit:
        from fleetctl.demo.run import run_demo

        return run_demo(as_json=args.json)


class LoginCommand(Subcommand):
    """Store your Anthropic API key, in a file that only you can read.

    It asks without showing what you type, or reads stdin. A running daemon uses
    the key from its next request.
    """

    examples = """
        fleetctl login
        pass show anthropic | fleetctl login
        fleetctl login --forget
    """

    def declare(self, parser: Parser) -> None:
        # This argument exists only to be refused. The usual error for an extra argument would print the key.
        parser.add_argument("pasted", nargs="*", help=SUPPRESS)
        parser.add_switch("--forget", help="delete the stored key")

    def run(self, args: Args) -> None:
        if os.environ.get("FLEETD_AGENT"):
            raise CommandError("only the owner can log in, and this is an agent's shell")
        if args.pasted:
            raise UsageError(
                "a key given as an argument stays in your shell's history. "
                "Run `fleetctl login` alone, and paste it there"
            )
        path = Path(places.key_file(places.state_dir()))
        if args.forget:
            path.unlink(missing_ok=True)
        else:
            write_private(path, f"{_read_key()}\n".encode())
        screen.out_result(
            args,
            {"key_file": str(path), "stored": not args.forget},
            "no key is stored now" if args.forget else f"stored in {sanitise.exact(str(path))}",
        )


def _read_key() -> str:
    """A password manager prints the secret first, and may add notes below it."""
    try:
        text = getpass(_QUESTION) if os.isatty(0) else inputs.read_text(inputs.STDIN)
    except EOFError:
        text = ""
    key = text.strip().partition("\n")[0].strip()
    if not key:
        raise UsageError("no key was given, so nothing was stored")
    if not re.fullmatch(r"[!#-&(-~]{1,1000}", key) or key.startswith("ANTHROPIC_API_KEY="):
        raise UsageError("that is not an API key: give the key alone, with no spaces, quotes or name")
    return key
