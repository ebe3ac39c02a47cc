"""Put back the files that a run changed. A second undo redoes the change.

It refuses to overwrite a file that was changed after the run.
"""

from fleetctl import report, sanitise, screen, wording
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
        "--checkpoint", type=count(1), metavar="N", help="an earlier turn or undo (default: the newest)"
    )


def run(args: Args) -> Exit:
    changes = Link().call("undo", id=args.id, checkpoint=args.checkpoint)
    if args.json:
        screen.out_json(changes)
        return Exit.DONE
    if files := changes["files"]:
        screen.out(f"put back {wording.plural(len(files), 'file')} in {sanitise.exact(changes['root'])}:")
        screen.out("\n".join(report.changed_files(files, STDOUT)))
        screen.err(STDERR.dim("Run `fleetctl undo` on it again to redo."))
    else:
        screen.err("There is nothing to undo.")
    report.not_covered(changes)
    return Exit.DONE
