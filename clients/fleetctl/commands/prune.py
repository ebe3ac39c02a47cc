"""Forget trees that ended long ago, with their logs and snapshots.

A worktree that still holds work is kept.
"""

from fleetctl.exits import Exit
from fleetctl.term import sanitise, screen
from fleetctl.term.parsing import Args, Parser, duration
from fleetd.protocol.figures import plural
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl prune
fleetctl prune --older-than 7d
"""


def declare(parser: Parser) -> None:
    parser.add_argument(
        "--older-than", type=duration, metavar="TIME", help="default: the config's `retention`, else 30d"
    )


def run(args: Args) -> Exit:
    pruned = Link().call("prune", older_than=args.older_than)
    if args.json:
        screen.out_json(pruned)
        return Exit.DONE
    counts = f"{plural(pruned['trees'], 'tree')} and {plural(pruned['agents'], 'agent')}"
    screen.out(f"forgot {counts}, and freed {pruned['bytes_freed'] / 1e6:,.1f} MB")
    for worktree in pruned["kept"]:
        screen.out(f"kept, as it holds work: {sanitise.exact(worktree)}")
    return Exit.DONE
