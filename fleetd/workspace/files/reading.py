"""The `read` tool."""

import hashlib
import os
import stat
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct

from fleetd.protocol.errors import invalid, over_limit
from fleetd.protocol.figures import plural
from fleetd.workspace.encoding import BOM, UNDECODED, UTF_8, decode, decode_blocks
from fleetd.workspace.files.images import SIGNATURE, prepare
from fleetd.workspace.files.notebook_json import is_notebook
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import Workspace, hidden_by_owner, is_hidden, pin, refusal, reopen
from fleetd.workspace.paths.inotify import is_remote
from fleetd.workspace.paths.names import one_line, printable
from fleetd.workspace.results import ToolResult
from fleetd.workspace.secrets.masking import NO_SECRETS, Secrets

MOST_LINES = 2000
MOST_CHARS = 50_000
# A file up to this size is held in memory whole, and can be changed by the file tools.
WHOLE_BYTES = 20 << 20
SKIP_CHARS = 1 << 30
FOLDER_ENTRIES = 200
_WINDOW_CHARS = 2 * MOST_CHARS
_QUICK_BYTES = 1 << 16


class Document(Struct, frozen=True):
    """A notebook or a PDF, which is left for `documents.read`. `known_as` is the path under which it counts as seen."""

    workspace: Workspace
    path: str
    known_as: str
    is_pdf: bool


def read(
    ws: Workspace,
    path: str,
    offset: int = 1,
    limit: int | None = None,
    secrets: Secrets = NO_SECRETS,
    *,
    as_text: bool = False,
    only_quickly: bool = False,
) -> ToolResult | Document:
    """Numbered lines from line `offset` on, an image, a document to read, or a word on why the file is none.

    With `only_quickly`, it raises BlockingIOError for anything but a small UTF-8 file on a local disk.
    """
    if offset < 0 or (limit is not None and limit < 1):
        raise invalid("offset is a line number and limit is a count of lines. Make both 1 or more.")
    offset, limit = max(offset, 1), min(limit or MOST_LINES, MOST_LINES)
    pinned, real, status = pin(ws, path)

    def shown(text: str, stamp: str, *images: tuple[str, str]) -> ToolResult:
        return ToolResult(text, images=images, saw=(printable(real), stamp), masked=True)

    if only_quickly and (stat.S_ISDIR(status.st_mode) or status.st_size > _QUICK_BYTES or is_remote(status.st_dev)):
        os.close(pinned)
        raise BlockingIOError
    try:
        with closing_descriptor(pinned), closing_descriptor(reopen(pinned)) as fd:
            if stat.S_ISDIR(status.st_mode):
                return shown(secrets.mask(listing(ws, path, real, fd)), "folder")
            if not as_text and ((pdf := is_pdf(path, os.pread(fd, 1024, 0))) or is_notebook(path)):
                return Document(ws, path, printable(real), pdf)
            if status.st_size > WHOLE_BYTES:
                return shown(_from_large(path, fd, status.st_size, offset, limit, secrets), "large")
            data = contents(fd, status.st_size)
    except OSError as error:
        raise refusal(path, error) from None
    if only_quickly and (SIGNATURE.match(data) or b"\0" in data or "\ufffd" in data.decode(errors="replace")):
        raise BlockingIOError
    if SIGNATURE.match(data):
        image, about = prepare(path, data)
        return shown(about, stamp_of(data), image)
    if (decoded := decode(data)) is None:
        return shown(_about_binary(path, len(data)), stamp_of(data))
    text = _numbered(path, [decoded.text], offset, limit, secrets.for_file(real, decoded), decoded.text)
    if decoded.encoding != UTF_8:
        text += f"\n[The file seems to be in {decoded.encoding}. write and edit keep its encoding.]"
    if UNDECODED in text and decoded.has_stray_bytes():
        text += f"\n[{UNDECODED} stands for a byte that is not {decoded.encoding}.]"
    return shown(text, stamp_of(data))


def contents(fd: int, size: int) -> bytes:
    """The first `size` bytes, in one call where the file system allows it."""
    data = os.read(fd, size)
    while len(data) < size and (more := os.read(fd, size - len(data))):
        data += more
    return data


def stamp_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def is_pdf(path: str, start: bytes) -> bool:
    """Readers allow other bytes before the signature, but a text file may just mention it."""
    place = start.find(b"%PDF-")
    return place == 0 or (place > 0 and path.lower().endswith(".pdf"))


def _from_large(path: str, fd: int, size: int, offset: int, limit: int, secrets: Secrets) -> str:
    if SIGNATURE.match(os.pread(fd, 32, 0)):
        raise over_limit(f"{path} is an image of more than {WHOLE_BYTES >> 20} MiB. Make a smaller copy to read.")
    with open(fd, "rb", closefd=False) as file:
        if (blocks := decode_blocks(file)) is None:
            return _about_binary(path, size)
        return _numbered(path, blocks, offset, limit, secrets, None)


def _window(path: str, blocks: Iterable[str], offset: int, size: int) -> str:
    """Up to `size` characters, from the start of line `offset`."""
    ahead, skipped, last, window = offset - 1, 0, "\n", ""
    for block in blocks:
        if ahead and (count := block.count("\n")) < ahead:
            ahead, skipped, last = ahead - count, skipped + len(block), block[-1:] or last
            if skipped > SKIP_CHARS:
                raise over_limit(f"Line {offset:,} is more than 1 GiB into {path}. Use tail or sed in bash.")
            continue
        window += block.split("\n", ahead)[-1][: size - len(window)]
        ahead, last = 0, "\n"
        if len(window) == size:
            break
    if not window and offset > 1:
        total = offset - 1 - ahead + (last != "\n")
        raise invalid(f"{path} has {plural(total, 'line')}, so offset {offset:,} is past its end. Use a smaller one.")
    return window


def _numbered(path: str, blocks: Iterable[str], offset: int, limit: int, secrets: Secrets, whole: str | None) -> str:
    window = _window(path, blocks, offset, _WINDOW_CHARS + secrets.reach)
    text, goes_on = secrets.mask(window, 0, _WINDOW_CHARS).removeprefix(BOM), len(window) > _WINDOW_CHARS
    if goes_on and "\n" in text:
        text = text[: text.rindex("\n") + 1]
    if not text:
        return "[The file is empty.]"
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    lines = text.removesuffix("\n").split("\n", limit)
    more = len(lines) > limit or goes_on
    shown = "\n".join([f"{number}\t{line}" for number, line in enumerate(lines[:limit], offset)])
    if len(shown) > MOST_CHARS or (goes_on and "\n" not in text):
        end = shown.rfind("\n", 0, MOST_CHARS + 1)
        if end < 0:
            more = len(lines) > 1 or whole is None or lines_in(whole) > offset
            shown = f"{shown[:MOST_CHARS]} [This line is cut here. Use cut or grep -o in bash for the rest of it.]"
        else:
            shown, more = shown[:end], True
    if more:
        last = offset + shown.count("\n")
        total = "" if whole is None else f" of {lines_in(whole):,}"
        shown += f"\n[Lines {offset:,} to {last:,}{total}. For more, read again with offset {last + 1}.]"
    return shown


def lines_in(text: str) -> int:
    return text.count("\n") + (not text.endswith("\n"))


def _about_binary(path: str, size: int) -> str:
    return f"[{path} is a binary file of {size:,} bytes. Look at it in bash, with file, xxd or a tool for its format.]"


def listing(ws: Workspace, path: str, real: str, fd: int) -> str:
    by_owner = hidden_by_owner(ws)
    with os.scandir(fd) as entries:
        paths = ((entry, os.path.join(real, entry.name)) for entry in entries)
        visible = (entry for entry, each in paths if each not in by_owner and not is_hidden(ws, each))
        names = sorted(entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in islice(visible, 20_000))
    if not names:
        return f"[{path} is an empty folder.]"
    cut = ["[There are more. Use glob to find a file.]"] if len(names) > FOLDER_ENTRIES else []
    return "\n".join([f"[{path} is a folder. It holds:]", *map(one_line, names[:FOLDER_ENTRIES]), *cut])
