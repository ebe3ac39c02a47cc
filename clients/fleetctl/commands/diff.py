"""Show what a run changed in its workspace, by tools or by commands."""

from fleetctl.exits import Exit
from fleetctl.term import sanitise, screen
from fleetctl.term.changes import diff_rows, gaps, has_changes, notes, warnings, why_empty
from fleetctl.term.parsing import Args, Parser, count
from fleetctl.term.screen import STDERR, STDOUT
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl diff k3x9
fleetctl diff k3x9 --files
fleetctl diff k3x9 > change.patch
"""


def declare(parser: Parser) -> None:
    parser.add_id()
    parser.add_argument("--files", "--name-only", action="store_true", help="list the files, without the patch")
    parser.add_argument(
        "--checkpoint", type=count(1), metavar="N", help="the Nth turn that changed files (default: the last)"
    )


def run(args: Args) -> Exit:
    changes = Link().read("diff", id=args.id, checkpoint=args.checkpoint, patch=not args.files)
    if args.json:
        screen.out_json(changes)
        return Exit.DONE
    is_shown_here = STDOUT.is_terminal or not changes.patch
    for row in warnings(changes, STDERR):
        screen.err(row)
    if changes.files:
        screen.out("\n".join(diff_rows(changes, STDOUT)) if is_shown_here else changes.patch.removesuffix("\n"))
    elif not has_changes(changes):
        screen.err(why_empty(changes, f"fleetctl undo {sanitise.exact(args.id)}"))
    for row in (*notes(changes), *map(STDERR.dim, gaps(changes))):
        screen.err(row)
    return Exit.DONE
