"""Put back the files that a run changed. A second undo redoes the change.

It refuses to overwrite a file that was changed after the run.
"""

from fleetctl import report, screen
from fleetctl.changes import NOTHING_TO_UNDO, how_to_reverse, undo_rows
from fleetctl.exits import Exit
from fleetctl.parsing import Args, Parser, count
from fleetctl.screen import STDERR, STDOUT
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl undo k3x9
"""


def declare(parser: Parser) -> None:
    parser.add_id()
    parser.add_argument(
        "--checkpoint", type=count(1), metavar="N", help="the Nth turn that changed files (default: the last)"
    )


def run(args: Args) -> Exit:
    changes = Link().call("undo", id=args.id, checkpoint=args.checkpoint)
    if args.json:
        screen.out_json(changes)
        return Exit.DONE
    if changes["files"]:
        screen.out("\n".join(undo_rows(changes, STDOUT)))
        screen.err(STDERR.dim(how_to_reverse(changes)))
    else:
        screen.err(NOTHING_TO_UNDO)
    report.not_covered(changes)
    return Exit.DONE
