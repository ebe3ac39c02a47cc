"""`fleetctl watch`."""

import msgspec

from fleetctl.term import layout, sanitise, screen, wording
from fleetctl.term.parsing import Args, Parser, Subcommand, count
from fleetctl.term.screen import STDOUT
from fleetd.protocol import events
from fleetd_client.client import Client
from fleetd_client.feed import Event, UnknownEvent
from fleetd_client.wire import Json

_ANSWERS = {True: "allowed", False: "refused", None: "withdrawn"}


class WatchCommand(Subcommand):
    """Print events as they happen, of one subtree or of every tree, until Ctrl-C.

    With --json each event is one line, and streamed text is included.
    """

    examples = """
        fleetctl watch
        fleetctl watch k3x9 --after 0 --json | jq -c 'select(.type == "spend")'
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id("watch this agent and all below it", optional=True)
        parser.add_argument("--after", type=count(0), metavar="SEQ", help="first replay what came after this; 0 is all")

    def run(self, args: Args) -> None:
        with Client().watch(args.id, after=args.after, text=args.json) as stream:
            for event in stream:
                fields = event.fields if isinstance(event, UnknownEvent) else msgspec.to_builtins(event)
                if args.json:
                    screen.out(sanitise.as_json(fields))
                else:
                    head = f"{event.seq:>6} {event.agent} {fields['type']:<15} "
                    room = (STDOUT.width or 200) - len(head)
                    screen.out(STDOUT.dim(head) + layout.clip(sanitise.one_line(_summary(event, fields)[:1000]), room))


def _summary(event: Event, fields: Json) -> str:
    match event:
        case events.StateEvent():
            return f"{event.info.name}: {wording.state(event.info)[0]}"
        case events.SpendEvent():
            return f"step {event.steps}: {wording.spend(event.cost)}"
        case events.ApprovalEvent():
            return f"{event.approval.id} needs you: see `fleetctl approvals`"
        case events.ApprovalClosedEvent():
            return f"{event.id} was {_ANSWERS[event.allow]}"
        case events.TurnEndedEvent():
            return f"turn {event.turn}"
        case events.MailEvent():
            return f"from {event.mail.sender_name or event.mail.source}: {event.mail.text}"
    return next((str(fields[key]) for key in ("title", "path", "reason", "text") if key in fields), "")
