"""Commands that read, follow and forget what the journal holds."""

from collections.abc import Iterator
from typing import Any

import msgspec

from fleetctl.term import layout, sanitise, screen, wording
from fleetctl.term.parsing import Args, Parser, Subcommand, count, duration
from fleetctl.term.screen import STDOUT
from fleetctl.term.transcript import Transcript
from fleetd.protocol import events
from fleetd.protocol.figures import plural
from fleetd_client.client import Client
from fleetd_client.feed import Event, UnknownEvent
from fleetd_client.link import Link
from fleetd_client.wire import Json

_ANSWERS = {True: "allowed", False: "refused", None: "withdrawn"}


class LogCommand(Subcommand):
    """Show an agent's conversation, with each tool call and each step's cost."""

    examples = """
        fleetctl log k3x9
        fleetctl log k3x9 --follow
        fleetctl log k3x9 --full | less
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id()
        parser.add_switch("-f", "--follow", help="keep printing until the agent ends")
        parser.add_switch("--full", help="show thinking, and tool inputs and results whole")

    def run(self, args: Args) -> None:
        link = Link()
        # Look the id up once, because another agent could take the same name while the log is followed.
        id = link.read("get", id=args.id).id
        if args.json and not args.follow:
            pages = list(_pages(link, id, None))
            screen.out_json(pages[-1] | {"lines": [line for page in pages for line in page.lines]})
            return
        link.endpoint.following = args.follow
        transcript, cursor = Transcript(full=args.full), None
        for _ in _changes_to(id) if args.follow else [None]:
            for page in _pages(link, id, cursor):
                cursor = page.cursor
                render = (lambda line: [sanitise.as_json(line)]) if args.json else transcript.rows
                if rows := [row for line in page.lines for row in render(line)]:
                    screen.out("\n".join(rows))


def _pages(link: Link, id: str, cursor: str | None) -> Iterator[Any]:
    while True:
        yield (page := link.read("log", id=id, cursor=cursor))
        if not page.more:
            return
        cursor = page.cursor


def _changes_to(id: str) -> Iterator[None]:
    """Yields at once, and then whenever the agent's log may have grown, until the agent ends."""
    from fleetd.protocol.agents import State
    from fleetd.protocol.events import StateEvent
    from fleetd_client.client import Client

    fleet = Client()
    with fleet.watch(id, text=False) as events:
        ended = fleet.get(id).state is State.ENDED
        yield
        while not ended:
            if (event := next(events)).agent == id:
                ended = isinstance(event, StateEvent) and event.state is State.ENDED
                yield


class PruneCommand(Subcommand):
    """Forget trees that ended long ago, with their logs and snapshots.

    A worktree that still holds work is kept. So is a chat that you have not ended,
    unless you add --idle. `fleetctl status` shows the space that is in use.
    """

    examples = """
        fleetctl prune
        fleetctl prune --older-than 7d --idle
    """

    def declare(self, parser: Parser) -> None:
        parser.add_argument(
            "--older-than", type=duration, metavar="TIME", help="default: the config's `retention`, else 30d"
        )
        parser.add_switch("--idle", help="also end and forget the chats that have been idle for that long")

    def run(self, args: Args) -> None:
        pruned = Link().call("prune", older_than=args.older_than, idle=args.idle or None)
        counts = f"{plural(pruned['trees'], 'tree')} and {plural(pruned['agents'], 'agent')}"
        rows = [f"forgot {counts}, and freed {pruned['bytes_freed'] / 1e6:,.1f} MB"]
        rows += [f"kept, as it holds work: {sanitise.exact(worktree)}" for worktree in pruned["kept"]]
        screen.out_result(args, pruned, "\n".join(rows))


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
        case events.ConfiguredEvent():
            return wording.configuration(event)
        case events.TurnEndedEvent():
            return f"turn {event.turn}"
        case events.MailEvent():
            return f"from {event.mail.sender_name or event.mail.source}: {event.mail.text}"
    return next((str(fields[key]) for key in ("title", "path", "reason", "text") if key in fields), "")
