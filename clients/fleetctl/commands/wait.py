"""`fleetctl wait`."""

import threading
from contextlib import suppress

from fleetctl.exits import Exit, status_of_agent
from fleetctl.term import report, screen, wording
from fleetctl.term.parsing import Args, Parser, Subcommand, duration
from fleetd.protocol.errors import FleetError
from fleetd_client.link import Link

_LOOK_SECONDS = 1.0


class WaitCommand(Subcommand):
    """Wait until an agent ends, pauses or goes idle, and print its result.

    The exit status tells the outcome. Ctrl-C and --timeout leave the agent running.
    A command that needs your approval meanwhile is shown on stderr.
    """

    examples = """
        fleetctl wait k3x9
        fleetctl wait nightly --timeout 10m --json | jq .subtree_spent
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id()
        parser.add_argument("--timeout", type=duration, metavar="TIME", help="give up after this long, and exit 124")

    def run(self, args: Args) -> Exit:
        over = threading.Event()
        watcher = threading.Thread(target=_show_cards, args=(args.id, over), daemon=True)
        watcher.start()
        try:
            agent = Link().read("wait", id=args.id, timeout=args.timeout)
        finally:
            over.set()
            watcher.join(_LOOK_SECONDS)
        status = status_of_agent(agent)
        if status is Exit.TIMED_OUT:
            screen.err(f"timed out: {wording.who(agent)} has not finished ({wording.state(agent)[0]})")
        if args.json or status is not Exit.TIMED_OUT:
            report.result(agent, as_json=args.json)
        report.cause(agent)
        return status


def _show_cards(id: str, over: threading.Event) -> None:
    """Print each new card, or the person and the agent would both wait without knowing. Only the owner sees cards."""
    link, seen = Link(start=False, patience=0), set[str]()
    with suppress(FleetError):
        while not over.wait(_LOOK_SECONDS):
            with suppress(OSError):  # The wait itself deals with a daemon that has gone away.
                if fresh := [card for card in link.read("approvals").approvals if card.id not in seen]:
                    from fleetctl.term import cards

                    below = {agent.id for agent in link.agents(id=id)}
                    for card in fresh:
                        seen.add(card.id)
                        if card.agent in below:
                            screen.err(cards.card_with_advice(card, screen.STDERR))
