"""Show what a run changed in its workspace, by tools or by commands."""

from fleetctl import report, sanitise, screen
from fleetctl.exits import Exit
from fleetctl.parsing import Args, Parser, count
from fleetctl.screen import BOLD, CYAN, GREEN, PLAIN, RED, STDOUT
from fleetd_client.link import Link

EXAMPLES = """\
fleetctl diff k3x9
fleetctl diff k3x9 --files
fleetctl diff k3x9 > change.patch
"""


_COLOURS = (("diff ", BOLD), ("+++ ", BOLD), ("--- ", BOLD), ("@@", CYAN), ("+", GREEN), ("-", RED))


def declare(parser: Parser) -> None:
    parser.add_id()
    parser.add_argument("--files", "--name-only", action="store_true", help="list the files, without the patch")
    parser.add_argument(
        "--checkpoint", type=count(1), metavar="N", help="the Nth turn that changed files (default: the last)"
    )


def run(args: Args) -> Exit:
    changes = Link().call("diff", id=args.id, checkpoint=args.checkpoint, patch=not args.files)
    if args.json:
        screen.out_json(changes)
        return Exit.DONE
    if not changes["files"]:
        screen.err("The change was undone: `fleetctl undo` redoes it." if changes["undone"] else "No file was changed.")
    elif not changes["patch"]:
        screen.out("\n".join(report.changed_files(changes["files"], STDOUT)))
    elif STDOUT.is_terminal:
        screen.out("\n".join(map(_painted, sanitise.prose(changes["patch"]).removesuffix("\n").split("\n"))))
    else:
        screen.out(changes["patch"].removesuffix("\n"))
    report.not_covered(changes)
    return Exit.DONE


def _painted(line: str) -> str:
    return STDOUT.paint(next((colour for start, colour in _COLOURS if line.startswith(start)), PLAIN), line)
