"""What `edit` does to a notebook: it changes the source that `read` showed, or adds or removes a cell."""

from enum import StrEnum

from msgspec import Struct

from fleetd.protocol.errors import FleetError, invalid
from fleetd.protocol.figures import plural
from fleetd.workspace.encoding import Replacement, plain, spliced
from fleetd.workspace.files.invisible import folded
from fleetd.workspace.files.matching import Change, Part, exact, find
from fleetd.workspace.files.notebook_json import Layout, problem_of
from fleetd.workspace.secrets.masking import FileSecrets, Secrets


class CellAction(StrEnum):
    INSERT_CODE = "insert_code"
    INSERT_MARKDOWN = "insert_markdown"
    DELETE = "delete"


class Target(Struct, frozen=True):
    """`cell` counts from 1. Without an action, text is replaced in that cell, or in whichever cell holds it."""

    cell: int | None = None
    action: CellAction | None = None


ANY_CELL = Target()


def edit_notebook(
    path: str, text: str, change: Change, target: Target, secrets: Secrets
) -> tuple[list[Replacement], str]:
    """The changes to a valid notebook's JSON, and a summary for the model."""
    layout, number = Layout(text), target.cell
    parts = [Part(source, secrets.find(source), cell) for cell, source in enumerate(layout.sources, 1)]
    held = FileSecrets(secrets, path, "\n".join(layout.sources))
    inserts = target.action in (CellAction.INSERT_CODE, CellAction.INSERT_MARKDOWN)
    if number is None:
        if target.action is not None:
            raise invalid("cell_action needs cell, the number of the cell to delete or that the new cell will have.")
        if _may_mean_json(change, parts) and (in_json := _edit_json(path, text, change, secrets)):
            return in_json
        return _edit_sources(path, layout, parts, change, held)
    if not 1 <= number <= len(parts) + inserts:
        raise invalid(f"{path} has {plural(len(parts), 'cell')}, so cell {number} is past its end. Read it again.")
    if target.action is CellAction.DELETE:
        _check_deletion(path, parts[number - 1], change)
        return [layout.deleted(number - 1)], f"Deleted cell {number} of {path}. Later cells have moved up by one."
    if inserts:
        if change.old:
            raise invalid("A new cell replaces nothing. Leave old_string empty, and give its source as new_string.")
        kind = "code" if target.action is CellAction.INSERT_CODE else "markdown"
        inserted = layout.inserted(number - 1, kind, held.restore(change.new))
        return [inserted], f"Inserted cell {number} in {path}. Any later cells have moved down by one."
    if change.old:
        return _edit_sources(path, layout, [parts[number - 1]], change, held)
    if parts[number - 1].text:
        raise invalid(f"old_string is empty, and cell {number} is not. Give the text to replace.")
    return [layout.changed(number - 1, [(0, 0, held.restore(change.new))])], f"Filled cell {number} of {path}."


def check_still_valid(path: str, text: str) -> None:
    if problem := problem_of(text):
        raise invalid(
            f"Nothing was changed: {path} would no longer be a notebook ({problem}). "
            "The file is JSON, which read shows as cells. Use edit on the source of a cell."
        )


def _edit_sources(
    path: str, layout: Layout, parts: list[Part], change: Change, held: FileSecrets
) -> tuple[list[Replacement], str]:
    name = path if len(parts) == len(layout.sources) else f"cell {parts[0].cell} of {path}"
    matches = find(name, parts, change, held)
    sources, changes = list(layout.sources), []
    for part, places in matches.places:
        assert part.cell is not None
        sources[part.cell - 1] = spliced(part.text, places)
        changes.append(layout.changed(part.cell - 1, places))
    held.check("\n".join(sources))
    return changes, f"{matches.summary} Nothing was run, so the outputs are as before."


def _may_mean_json(change: Change, parts: list[Part]) -> bool:
    """Text without a double quote is no piece of JSON, and could match by chance within an image or an output."""
    wanted = folded(plain(change.old))
    return '"' in change.old and not any(wanted in folded(part.shown()) for part in parts)


def _edit_json(path: str, text: str, change: Change, secrets: Secrets) -> tuple[list[Replacement], str] | None:
    """Text that is in no cell may be in the JSON itself, as the kernel's name is, and as `grep` shows it."""
    held = FileSecrets(secrets, path, text)
    try:
        matches = exact(path, [Part(text, held.places)], change, held)
    except FleetError as error:
        raise invalid(f"old_string is in no cell's source, so the JSON was searched. {error.message}") from None
    if matches is None:
        return None
    ((_, places),) = matches.places
    check_still_valid(path, spliced(text, places))
    return places, f"{matches.summary} That is in the notebook's JSON: old_string is in no cell's source."


def _check_deletion(path: str, part: Part, change: Change) -> None:
    """Numbers shift with each insertion and deletion, so a number alone does not show which cell is meant."""
    old, source = folded(plain(change.old)).strip(), folded(part.shown()).strip()
    if change.new or not source.startswith(old) or (source and not old):
        raise invalid(
            f"Nothing was changed. To delete cell {part.cell} of {path}, give the start of its source as old_string, "
            "and leave new_string empty. If you did, the cell has another number now: read the notebook again."
        )
