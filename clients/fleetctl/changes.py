"""What `diff` and `undo` found, in words for a terminal."""

from fleetctl import report, sanitise
from fleetctl.screen import BOLD, CYAN, GREEN, PLAIN, RED, Screen
from fleetd.protocol.figures import plural
from fleetd_client.wire import Json

NOTHING_TO_UNDO = "There is nothing to undo."
_DONE = {"added": "restored", "modified": "restored", "deleted": "removed "}
_COLOURS = (("diff ", BOLD), ("+++ ", BOLD), ("--- ", BOLD), ("@@", CYAN), ("+", GREEN), ("-", RED))


def why_empty(changes: Json, undo_command: str) -> str:
    return f"The change was undone: `{undo_command}` brings it back." if changes["undone"] else "No file was changed."


def diff_rows(changes: Json, on: Screen) -> list[str]:
    """The patch, or without one the files."""
    if not changes["patch"]:
        return report.changed_files(changes["files"], on)
    return [
        on.paint(next((colour for start, colour in _COLOURS if line.startswith(start)), PLAIN), line)
        for line in sanitise.prose(changes["patch"]).removesuffix("\n").split("\n")
    ]


def undo_rows(changes: Json, on: Screen) -> list[str]:
    """Each file's kind says what the undo did to it, so marks such as `D` would read as the opposite of the diff's."""
    verb, files = "undid" if changes["undone"] else "redid", changes["files"]
    heading = f"{verb} the change to {plural(len(files), 'file')} in {sanitise.exact(changes['root'])}:"
    return [heading, *(f"  {on.dim(_DONE[file['kind']])} {sanitise.exact(file['path'])}" for file in files)]


def how_to_reverse(changes: Json) -> str:
    return f"Run the same command again to {'redo' if changes['undone'] else 'undo'} it."
