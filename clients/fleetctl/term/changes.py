"""What `diff` and `undo` found, in words for a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fleetctl.term import layout, sanitise
from fleetctl.term.screen import BOLD, CYAN, GREEN, PLAIN, RED, YELLOW, Screen
from fleetd.protocol.figures import plural

if TYPE_CHECKING:
    from fleetd.protocol.results import Changes, FileChange

_MARKS = {"added": ("A", GREEN), "modified": ("M", YELLOW), "deleted": ("D", RED)}
_DONE = {"added": "restored", "modified": "restored", "deleted": "removed "}
_COLOURS = (("diff ", BOLD), ("+++ ", BOLD), ("--- ", BOLD), ("# ", BOLD), ("@@", CYAN), ("+", GREEN), ("-", RED))
_REASONS = {
    "uncertain": "because it is not certain that the run changed them (name one to undo it)",
    "changed_since": "because they have changed since the run left them",
    "shared": "in part, because someone else changed them between two changes of the run",
    "other_branch": "because the run committed them, and the checkout has moved on",
    "cannot_save": "because they are too large to save first",
    "others": "because someone else changed them",
}
_PARTS = ("files", "git", "lost", "ignored", "left_alone", "removed")
_MOST_NAMES = 10


def has_changes(changes: Changes) -> bool:
    return changes.checkpoint is not None and not changes.undone and any(getattr(changes, part) for part in _PARTS)


def why_empty(changes: Changes, undo_command: str) -> str:
    return f"The change was undone: `{undo_command}` brings it back." if changes.undone else "No file was changed."


def listed(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(sanitise.exact, names[:_MOST_NAMES])) + rest


def losses(changes: Changes) -> list[str]:
    """Name the files that the run destroyed and that undo cannot restore. Callers show this before anything else."""
    return [f"Lost, because it was too large to copy first: {listed(changes.lost)}"] if changes.lost else []


def checks_changed(paths: list[str]) -> list[str]:
    return [f"changed the tests or the build: {listed(paths)}"] if paths else []


def warnings(changes: Changes, on: Screen) -> list[str]:
    return [on.paint(RED, loss) for loss in losses(changes)]


def notes(changes: Changes, *, is_undo: bool = False) -> list[str]:
    """Describe what the list of files leaves out: changes in git, ignored files, and files that undo leaves alone."""
    words = {kind: word.strip() for kind, word in _DONE.items()} if is_undo else {"modified": "changed"}
    in_git = [f"{words.get(item.kind, item.kind)} {item.path}" for item in changes.git]
    verb = "Removed" if is_undo and changes.undone else "Made"
    parts = [
        ("In git", in_git),
        (f"{verb}, and ignored by git", changes.ignored),
        ("Removed by the run, for its tools to make again", changes.removed),
    ]
    for reason, why in _REASONS.items():
        names = [item.path for item in changes.left_alone if item.reason == reason]
        parts.append((f"{'Left alone' if is_undo else 'Undo leaves these alone'}, {why}", names))
    return [f"{heading}: {listed(names)}" for heading, names in parts if names]


def diff_notes(changes: Changes, on: Screen) -> list[str]:
    """The notes, and then the places that snapshots do not cover."""
    return notes(changes) + [on.dim(sanitise.one_line(gap)) for gap in changes.not_covered]


def file_rows(files: list[FileChange], on: Screen) -> list[str]:
    marked = ((_MARKS.get(file.kind, ("?", "")), file.path) for file in files)
    return [f"  {on.paint(colour, mark)} {sanitise.exact(path)}" for (mark, colour), path in marked]


def diff_rows(changes: Changes, on: Screen) -> list[str]:
    """Return the coloured patch, or the list of files if there is no patch."""
    if not changes.patch:
        return file_rows(changes.files, on)
    return [
        on.paint(next((colour for start, colour in _COLOURS if line.startswith(start)), PLAIN), line)
        for line in sanitise.prose(changes.patch).removesuffix("\n").split("\n")
    ]


def stat_rows(changes: Changes, on: Screen, width: int | None) -> list[str]:
    """Each file with the lines that it gained and lost, and then the sums."""
    counts = {file.path: changes.lines.get(file.path) for file in changes.files}
    numbers = {path: (count["added"], count["removed"]) if isinstance(count, dict) else (count.added, count.removed)
               for path, count in counts.items() if count}  # fmt: skip
    added, removed = (sum(pair[side] for pair in numbers.values()) for side in (0, 1))
    left, right = (max((len(f"+{pair[side]:,}") for pair in numbers.values()), default=2) for side in (0, 1))
    rows = []
    for file in changes.files:
        (mark, colour), pair = _MARKS.get(file.kind, ("?", "")), numbers.get(file.path)
        gained, lost = (f"+{pair[0]:,}", f"-{pair[1]:,}") if pair else ("", "")
        figures = f"{on.paint(GREEN, gained.rjust(left))} {on.paint(RED, lost.rjust(right))}"
        name = layout.clip_start(sanitise.exact(file.path), width and max(width - left - right - 7, 8))
        rows.append(f"  {on.paint(colour, mark)} {figures}  {name}")
    uncounted = f", {len(counts) - len(numbers):,} not counted" * (len(counts) > len(numbers))
    return [*rows, f"{plural(len(counts), 'file')} changed, +{added:,} -{removed:,}{uncounted}"]


def rewind_rows(changes: Changes, on: Screen, undo_command: str) -> list[str]:
    """Say what a branch has put back, and how to reverse that."""
    last = f"`{undo_command}` brings the later changes back." if changes.undone else "No file had to be put back."
    return [*warnings(changes, on), *undo_rows(changes, on), *notes(changes, is_undo=True), on.dim(last)]


def undo_rows(changes: Changes, on: Screen) -> list[str]:
    """List what an undo did, in words.

    Letters would confuse: a file that `diff` marked `A` would be marked `D` here.
    """
    verb, files = "undid" if changes.undone else "redid", changes.files
    heading = f"{verb} the change to {plural(len(files), 'file')} in {sanitise.exact(changes.root)}:"
    rows = [f"  {on.dim(_DONE[file.kind])} {sanitise.exact(file.path)}" for file in files]
    return [heading, *rows] if rows else []


def undo_notes(changes: Changes, on: Screen) -> list[str]:
    """The notes, and then how to take this undo back."""
    again = f"Run the same command again to {'redo' if changes.undone else 'undo'} it."
    did_anything = changes.files or changes.git or changes.ignored
    return [*notes(changes, is_undo=True), on.dim(again if did_anything else "There is nothing to undo.")]
