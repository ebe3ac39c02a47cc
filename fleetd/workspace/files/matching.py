"""Finding the places that an edit's `old_string` means, in a file or in the cells of a notebook."""

from bisect import bisect_right
from itertools import islice

from msgspec import Struct

from fleetd.protocol.errors import FleetError, invalid, over_limit
from fleetd.workspace.encoding import BOM, Replacement, plain, replacements, spliced
from fleetd.workspace.files.invisible import difference, folded, look_alikes, respelled
from fleetd.workspace.files.reading import WHOLE_BYTES
from fleetd.workspace.secrets.masking import FileSecrets

_RESPELLED_CHARS = 20_000  # Comparing longer texts word by word could take many seconds.


class Change(Struct, frozen=True):
    old: str
    new: str
    everywhere: bool = False


class Part(Struct, frozen=True):
    """A text to search, with the places of its secrets. `cell` is its number, if it is a cell's source."""

    text: str
    secrets: list[Replacement]
    cell: int | None = None

    def shown(self) -> str:
        return plain(spliced(self.text, self.secrets))

    def line(self, before: str) -> str:
        number = before.count("\n") + 1
        return f"line {number}" if self.cell is None else f"line {number} of cell {self.cell}"


class Matches(Struct, frozen=True):
    places: list[tuple[Part, list[Replacement]]]
    summary: str


def find(path: str, parts: list[Part], change: Change, held: FileSecrets) -> Matches:
    """The exact matches. If there is none, the one place that differs only by something invisible."""
    return exact(path, parts, change, held) or _near(path, parts, change, held)


def exact(path: str, parts: list[Part], change: Change, held: FileSecrets) -> Matches | None:
    old, new = change.old, change.new
    wanted, by_placeholder = plain(held.restore(old)).removeprefix(BOM), held.restore(old) != old
    put = held.restore(new.removeprefix(BOM) if old.startswith(BOM) else new)
    found, size, overlaps = [], 0, False
    for part in parts:
        size += len(part.text)
        if change.everywhere:
            size += plain(part.text).count(wanted) * (len(put) - len(wanted))
        check_size(size)
        places = list(replacements(part.text, wanted, put))
        is_single = len(places) == 1
        if part.secrets:
            places = [place for place in places if _is_shown(place, part.secrets, by_placeholder)]
        if places:
            found.append((part, places))
            start, end, _ = places[0]
            overlaps |= is_single and plain(part.text[start : end + 2 * len(wanted)]).find(wanted, 1) > 0
    if not found:
        return None
    first, places = found[0]
    count, line = sum(len(places) for _, places in found), first.line(first.text[: places[0][0]])
    if not change.everywhere and (count > 1 or overlaps):
        raise invalid(
            f"old_string occurs {max(count, 2):,} times in {path}, first on {line}. "
            f"Add the lines around it to single one out, {'give cell, ' * (len(found) > 1)}or set replace_all."
        )
    return Matches(found, f"Edited {path} at {line if count == 1 else f'{count:,} places, the first on {line}'}.")


def check_size(size: int) -> None:
    if size > WHOLE_BYTES:
        raise over_limit(f"write and edit handle files of up to {WHOLE_BYTES >> 20} MiB. Use bash for this one.")


def _near(path: str, parts: list[Part], change: Change, held: FileSecrets) -> Matches:
    """Only the masked text is searched, so that no answer tells anything about a secret."""
    old, new = plain(change.old), plain(change.new)
    everywhere = ((part, *place) for part in parts for place in look_alikes(part.shown(), old))
    found = list(islice(everywhere, 2))
    if not found or found[0][2] == old:
        raise _not_found(path, [part.shown() for part in parts], old)
    part, start, actual = found[0]
    differs = f"has {difference(old, actual)}"
    # An edit that is about the invisible characters themselves must not be applied to other ones.
    is_about_them = folded(old) == folded(new) or not any(map(str.isalnum, old))
    if len(found) == 1 and not (change.everywhere or is_about_them) and len(old + new) <= _RESPELLED_CHARS:
        matches = exact(path, [part], Change(actual, respelled(old, actual, new)), held)
        if matches is not None:
            note = f"The file {differs}. Its own characters stay, except in the words that you changed."
            return Matches(matches.places, f"{matches.summary} {note}")
    others = " Another place looks the same, so add the lines around it too." * (len(found) > 1)
    raise invalid(
        f"Nothing was changed: old_string is not in {path} exactly. The text from {part.line(part.shown()[:start])} "
        f"looks like it, but {differs}. Give those characters, or edit the text between them.{others}"
    )


def _is_shown(place: Replacement, secrets: list[Replacement], by_placeholder: bool) -> bool:
    """Whether the model can have meant this match. It cannot have meant one that lies within a secret, or cuts one."""
    start, end, _ = place
    for edge in (start, end):
        index = bisect_right(secrets, edge, key=lambda secret: secret[0]) - 1
        first, last, _ = secrets[max(index, 0)]
        if first < edge < last or ((first, last) == (start, end) and not by_placeholder):
            return False
    return True


def _not_found(path: str, texts: list[str], wanted: str) -> FleetError:
    if any(wanted in text for text in texts):
        return invalid(f"old_string holds part of a placeholder in {path}. Take in the whole of it, or none of it.")
    if (squeezed := "".join(wanted.split())) and any(squeezed in "".join(text.split()) for text in texts):
        return invalid(f"old_string is in {path} only with other whitespace. Copy its tabs, spaces and lines exactly.")
    return invalid(f"old_string is not in {path}. Read the file, and copy the text without the line numbers.")
