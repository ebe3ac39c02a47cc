"""Trying a key, and storing it."""

import json
import os
import re
import subprocess
import sys
from argparse import SUPPRESS
from getpass import getpass
from pathlib import Path

from fleetctl.exits import CommandError, UsageError
from fleetctl.private_file import write_private
from fleetctl.service import daemon_control
from fleetctl.term import inputs, sanitise, screen
from fleetctl.term.parsing import Args, Parser, Subcommand
from fleetd.protocol import places
from fleetd.protocol.errors import FleetError
from fleetd_client import launch
from fleetd_client.link import Link
from fleetd_client.wire import Json

_QUESTION = "API key (from https://console.anthropic.com/settings/keys): "


class LoginCommand(Subcommand):
    """Try your API key with a free call, and store it where only you can read it.

    It asks without showing what you type, or reads stdin. A key that the server
    refuses is not stored, and one that cannot be tried, as when you are offline,
    is. A running daemon uses the key from its next request.
    """

    examples = """
        fleetctl login
        pass show anthropic | fleetctl login
        fleetctl login --provider gateway
        fleetctl login --forget
    """

    def declare(self, parser: Parser) -> None:
        # This argument exists only to be refused. The usual error for an extra argument would print the key.
        parser.add_argument("pasted", nargs="*", help=SUPPRESS)
        parser.add_argument("--provider", metavar="NAME", help="the key is for [providers.NAME] in the config file")
        parser.add_switch("--force", help="store the key even if it does not work")
        parser.add_switch("--forget", help="delete the stored key")

    def run(self, args: Args) -> None:
        if os.environ.get("FLEETD_AGENT"):
            raise CommandError("only the owner can log in, and this is an agent's shell")
        if args.pasted:
            raise UsageError(
                "a key given as an argument stays in your shell's history. "
                "Run `fleetctl login` alone, and paste it there"
            )
        if args.provider is not None and not re.fullmatch(places.PROVIDER_NAME, args.provider):
            raise UsageError("--provider takes the NAME of a [providers.NAME] table in the config file")
        path = Path(places.key_file(places.state_dir(), args.provider))
        if args.forget:
            path.unlink(missing_ok=True)
            screen.out_result(args, {"key_file": str(path), "stored": False}, "no key is stored now")
            return
        key = _read_key(f"API key for {args.provider}: " if args.provider else _QUESTION)
        trial = _try(args.provider, key)
        verdict, problem = trial["verdict"], trial["problem"]
        if not args.force and (verdict == "refused" or (verdict == "unusable" and trial["key_source"])):
            kept = f", and the one from {trial['key_source']} stays in use" if trial["key_source"] else ""
            raise CommandError(f"{problem}\nThe key was not stored{kept}. To store it all the same, add --force")
        address = f"{places.KEY_ADDRESS}{trial['base_url']}\n" if args.provider else ""
        write_private(path, f"{key}\n{address}".encode())
        result = {"key_file": str(path), "stored": True, "verdict": verdict, "problem": problem}
        stored = f"stored in {sanitise.exact(str(path))}"
        screen.out_result(args, result, stored if problem else f"the key works, and is {stored}")
        if problem:
            screen.complain(f"{'it was not tried' if verdict == 'untried' else 'it does not work yet'}: {problem}")


def _try(provider: str | None, key: str) -> Json:
    """A provider's key is stored with its address, which only a usable config file can give."""
    try:
        if launch.uses_systemd() or daemon_control.running():
            trial: Json = Link().call("try_key", provider=provider, api_key=key)
            return trial
        return _try_without_daemon(provider, key)
    except (ConnectionError, FleetError, CommandError) as error:
        if provider is not None:
            raise
        return {"verdict": "untried", "problem": str(error)}


def _try_without_daemon(provider: str | None, key: str) -> Json:
    params = json.dumps({"provider": provider, "api_key": key}).encode()
    ran = subprocess.run([sys.executable, "-P", "-m", "fleetd.try_key"], input=params, capture_output=True, check=False)
    trial: Json = (
        json.loads(ran.stdout) if ran.returncode == 0 else {"error": "the check failed. Run `fleetctl doctor`"}
    )
    if "error" in trial:
        raise CommandError(trial["error"])
    return trial


def _read_key(question: str) -> str:
    """A password manager prints the secret first, and may add notes below it."""
    try:
        text = getpass(question) if os.isatty(0) else inputs.read_text(inputs.STDIN)
    except EOFError:
        text = ""
    key = text.strip().partition("\n")[0].strip()
    if not key:
        raise UsageError("no key was given, so nothing was stored")
    if not re.fullmatch(r"[!#-&(-~]{1,8000}", key) or re.match(r"[A-Z_]+_(KEY|TOKEN)\w*=", key):
        raise UsageError("that is not an API key: give the key alone, with no spaces, quotes or name")
    return key
