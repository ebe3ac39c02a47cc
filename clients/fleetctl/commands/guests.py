"""Commands for a program that drives a tree through its socket."""

from fleetctl.exits import CommandError
from fleetctl.session import tree_flags
from fleetctl.term import layout, report, sanitise, screen
from fleetctl.term.parsing import Args, Parser, Subcommand
from fleetctl.term.screen import STDOUT
from fleetd.protocol.errors import Code, FleetError
from fleetd_client.link import Link


class GuestCommand(Subcommand):
    """Open a tree with no model, for a program to drive, and print its socket.

    Whoever connects to that socket acts as the trunk, within these limits. The
    guest lasts until you cancel it.
    """

    examples = """
        socket=$(fleetctl guest --name nightly --max-usd 2)
        FLEETD_SOCKET=$socket fleetctl spawn "Triage the new issues"
        fleetctl cancel nightly
    """

    def declare(self, parser: Parser) -> None:
        parser.usage = "%(prog)s [options]"
        parser.add_key()
        tree_flags.add_tree_flags(parser, has_model=False)

    def run(self, args: Args) -> None:
        link = Link()
        guest = link.read("guest", **tree_flags.tree_params(args, link, will_follow=False), key=args.key)
        if args.json:
            screen.out_json(guest)
        else:
            report.opened(link, guest)
            screen.out(guest.socket)


class InboxCommand(Subcommand):
    """Take a guest's mail: the outcomes of its workers, and messages to it."""

    examples = "FLEETD_SOCKET=$socket fleetctl inbox"

    def run(self, args: Args) -> None:
        try:
            result = Link().call("inbox")
        except FleetError as error:
            if error.code is not Code.NO_SUCH_METHOD:
                raise
            advice = "set FLEETD_SOCKET to the socket that `fleetctl guest` printed"
            raise CommandError(f"only a guest has an inbox: {advice}") from None
        if args.json:
            screen.out_json(result)
            return
        for mail in result["mail"]:
            sender = sanitise.one_line(mail.get("sender_name") or mail["source"])
            outcome = sanitise.one_line(": ".join(mail[key] for key in ("outcome", "error") if mail.get(key)))
            screen.out(STDOUT.bold(f"from {sender}") + (f" ({outcome})" if outcome else ""))
            screen.out("\n".join(f"  {line}" for line in sanitise.prose(mail["text"]).splitlines()))
        if not result["mail"]:
            screen.err("No mail.")


class DiscoverCommand(Subcommand):
    """List the methods that this socket offers. --json prints the OpenRPC document."""

    examples = """
        fleetctl discover
        fleetctl discover --json > openrpc.json
    """

    def run(self, args: Args) -> None:
        document = Link().call("rpc.discover")
        rows = [(m["name"], sanitise.one_line(m["description"])) for m in document["methods"]]
        screen.out_result(args, document, layout.table(("METHOD", "WHAT IT DOES"), rows))
