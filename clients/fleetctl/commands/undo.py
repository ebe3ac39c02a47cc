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
        "--checkpoint", type=count(1), metavar="N", help="the Nth turn that changed files (default: the last)"
    )


def run(args: Args) -> Exit:
    changes = Link().call("undo", id=args.id, checkpoint=args.checkpoint)
    if args.json:
        screen.out_json(changes)
        return Exit.DONE
    if files := changes["files"]:
        verb, again = ("put back", "redo the change") if changes["undone"] else ("redid", "put them back")
        screen.out(f"{verb} {wording.plural(len(files), 'file')} in {sanitise.exact(changes['root'])}:")
        screen.out("\n".join(report.changed_files(files, STDOUT)))
        screen.err(STDERR.dim(f"Run the same command again to {again}."))
    else:
        screen.err("There is nothing to undo.")
    report.not_covered(changes)
    return Exit.DONE
