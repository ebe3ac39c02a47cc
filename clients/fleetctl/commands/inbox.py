"""Take a guest's mail: the outcomes of its workers, and messages to it."""

from fleetctl.exits import CommandError, Exit
from fleetctl.term import sanitise, screen
from fleetctl.term.parsing import Args, Parser
from fleetctl.term.screen import STDOUT
from fleetd.protocol.errors import Code, FleetError
from fleetd_client.link import Link

EXAMPLES = """\
FLEETD_SOCKET=$socket fleetctl inbox
"""


def declare(parser: Parser) -> None:
    """It has no arguments of its own."""


def run(args: Args) -> Exit:
    try:
        result = Link().call("inbox")
    except FleetError as error:
        if error.code is not Code.NO_SUCH_METHOD:
            raise
        advice = "set FLEETD_SOCKET to the socket that `fleetctl guest` printed"
        raise CommandError(f"only a guest has an inbox: {advice}") from None
    if args.json:
        screen.out_json(result)
        return Exit.DONE
    for mail in result["mail"]:
        sender = sanitise.one_line(mail.get("sender_name") or mail["source"])
        outcome = sanitise.one_line(": ".join(mail[key] for key in ("outcome", "error") if mail.get(key)))
        screen.out(STDOUT.bold(f"from {sender}") + (f" ({outcome})" if outcome else ""))
        screen.out("\n".join(f"  {line}" for line in sanitise.prose(mail["text"]).splitlines()))
    if not result["mail"]:
        screen.err("No mail.")
    return Exit.DONE
