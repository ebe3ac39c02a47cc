"""Commands that show and take back what a run changed."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from fleetctl.term import report, sanitise, screen, summary, wording
from fleetctl.term.changes import (
    diff_notes,
    diff_rows,
    file_rows,
    has_changes,
    listed,
    stat_rows,
    undo_notes,
    undo_rows,
    warnings,
    why_empty,
)
from fleetctl.term.parsing import Args, Parser, Subcommand, count
from fleetctl.term.screen import STDERR, STDOUT
from fleetd.protocol.figures import plural
from fleetd_client.link import Link

if TYPE_CHECKING:
    from fleetd.protocol.results import Changes


class DiffCommand(Subcommand):
    """Show what a run changed in its workspace, by tools or by commands.

    It shows the last turn that changed something. With --all it shows what all of
    the turns come to, without those that were undone, and without your own edits.
    """

    examples = """
        fleetctl diff k3x9
        fleetctl diff k3x9 --all --stat
        fleetctl diff k3x9 --all src/app.py docs
        fleetctl diff k3x9 > change.patch
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id()
        parser.add_argument("paths", nargs="*", metavar="PATH", help="show only this file or folder")
        parser.add_switch("-a", "--all", help="cover the whole run, and not only one turn")
        _add_checkpoint(parser)
        form = parser.add_mutually_exclusive_group()
        form.add_argument("--files", "--name-only", action="store_true", help="list the files, without the patch")
        form.add_argument("--stat", action="store_true", help="list the files, with the lines added and removed")

    def run(self, args: Args) -> None:
        link = Link()
        changes = _diff(link, args.id, args)
        if args.json:
            screen.out_json(changes)
        elif changes.checkpoint is None and (trunk := link.read("get", id=args.id)).attempts:
            for attempt in link.agents(id=trunk.id, ended=True):
                if attempt.parent == trunk.id:
                    screen.out(STDOUT.bold(f"# {wording.who(attempt)}: {wording.state(attempt)[0]}"))
                    _show_diff(_diff(link, attempt.id, args), attempt.id, stat=args.stat)
        else:
            _show_diff(changes, args.id, stat=args.stat)
            if (changes.checkpoint or 0) > 1 and not (args.all or args.checkpoint) and STDOUT.is_terminal:
                screen.err(STDERR.dim(f"This is checkpoint {changes.checkpoint}. Add --all for the whole run."))


def _diff(link: Link, id: str, args: Args) -> Any:
    which = {"id": id, "checkpoint": args.checkpoint, "all": args.all or None}
    root = link.read("diff", **which, patch=False).root if args.paths else ""
    return link.read("diff", **which, patch=not args.files, paths=[_from_root(p, root) for p in args.paths] or None)


def _show_diff(changes: Changes, id: str, *, stat: bool) -> None:
    STDERR.write_rows(warnings(changes, STDERR))
    if stat and changes.files:
        STDOUT.write_rows(stat_rows(changes, STDOUT, STDOUT.width))
    elif changes.patch and not STDOUT.is_terminal and changes.files:
        screen.out(changes.patch.removesuffix("\n"))
    elif changes.files:
        screen.out("\n".join(diff_rows(changes, STDOUT)))
    elif not has_changes(changes):
        screen.err(why_empty(changes, f"fleetctl undo {sanitise.exact(id)}"))
    STDERR.write_rows(diff_notes(changes, STDERR))


class UndoCommand(Subcommand):
    """Put back what a run changed, and nothing that you or others did.

    It takes back one turn, and a second undo redoes it. It refuses if one of the
    files was changed after the run. With PATHs, it takes back exactly those,
    whoever changed them, and first saves what it overwrites.
    """

    examples = """
        fleetctl undo k3x9
        fleetctl undo k3x9 src/app.py docs
        fleetctl undo k3x9 --keep-later
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id()
        parser.add_argument(
            "paths", nargs="*", metavar="PATH", help="a file or folder, or a ref such as refs/heads/main"
        )
        _add_checkpoint(parser)
        parser.add_switch("--keep-later", help="leave files changed after the run; undo the rest")

    def run(self, args: Args) -> None:
        link, paths, uncertain = Link(), args.paths, False
        can_ask = not args.json and STDERR.is_terminal and os.isatty(0)
        if paths or can_ask:
            found = link.read("diff", id=args.id, checkpoint=args.checkpoint, patch=False)
            paths = [_from_root(path, found.root) for path in paths]
            uncertain = not paths and not found.undone and _wants_uncertain(found)
        changes = link.read(
            "undo", id=args.id, checkpoint=args.checkpoint, paths=paths, uncertain=uncertain, keep_later=args.keep_later
        )
        if args.json:
            screen.out_json(changes)
            return
        if changes.restored:
            screen.out(f"The worktree is back, at {sanitise.exact(changes.root)}")
            return
        STDERR.write_rows(warnings(changes, STDERR))
        STDOUT.write_rows(undo_rows(changes, STDOUT))
        STDERR.write_rows(undo_notes(changes, STDERR))


class MergeCommand(Subcommand):
    """Merge an ended agent's worktree into the folder it came from, and remove it.

    The work arrives as uncommitted changes, whether it was committed or not. No
    check is run. If there is a conflict, nothing changes. `undo` takes the merge
    back.
    """

    examples = """
        fleetctl merge k3x9
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id()

    def run(self, args: Args) -> None:
        changes = Link().read("merge", id=args.id)
        heading = f"merged {plural(len(changes.files), 'file')} into {sanitise.exact(changes.root)}"
        screen.out_result(args, changes, "\n".join([heading, *file_rows(changes.files, STDOUT)]))


class DiscardCommand(Subcommand):
    """Remove an ended agent's worktree and its branch.

    Until the tree is pruned, `undo` brings both back.
    """

    examples = """
        fleetctl discard k3x9
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id()

    def run(self, args: Args) -> None:
        agent = Link().read("discard", id=args.id)
        again = f" `fleetctl undo {agent.id}` brings it back." * agent.discarded
        screen.out_result(args, agent, f"The worktree of {wording.who(agent)} is gone.{again}")


class SummaryCommand(Subcommand):
    """Show what passed, what was merged, what failed and why, and what each cost.

    It lists the workers of a batch, of --attempts, or of any other agent.
    """

    examples = """
        fleetctl summary batch
        fleetctl summary k3x9 --all
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id()
        parser.add_switch("--all", help="list every worker that is done, and not only the last few")

    def run(self, args: Args) -> None:
        link = Link()
        agent = link.read("get", id=args.id)
        workers = [each for each in link.agents(id=agent.id, ended=True) if each.parent == agent.id]
        rows = summary.of_workers(workers, STDOUT, whole=args.all) if workers else [wording.state(agent)[0]]
        rows += [*summary.of_one(agent, STDOUT), f"spent {wording.spend(agent.subtree_spent)}"]
        screen.out_result(args, {"agents": [agent, *workers]}, "\n".join(rows))
        if agent.state == "paused" or not workers:
            report.cause(agent)


def _add_checkpoint(parser: Parser) -> None:
    help = "the Nth turn that changed files (default: the last)"
    parser.add_argument("--checkpoint", type=count(1), metavar="N", help=help)


def _from_root(path: str, root: str) -> str:
    """Inside the workspace a path starts from the current folder. Elsewhere it is read as `diff` shows it."""
    parent, name = os.path.split(os.path.abspath(path))
    whole = os.path.join(os.path.realpath(parent), name)
    is_ref = path.startswith(("refs/", "stash ")) or path in ("HEAD", "index")
    return whole if f"{whole}/".startswith(f"{root}/") and (not is_ref or os.path.lexists(whole)) else path


def _wants_uncertain(changes: Changes) -> bool:
    names = [item.path for item in changes.left_alone if item.reason == "uncertain"]
    if not names:
        return False
    screen.err(f"The run may have changed these, or someone else may have: {listed(names)}")
    screen.err("Undo them too? [y/N] ", end="")
    try:
        return input().strip().lower() in ("y", "yes")
    except EOFError:
        return False
