"""Turning what a person attaches into text and images, with the code that `read` uses."""

import io
import os
import stat
from pathlib import PurePosixPath

from msgspec import Struct
from msgspec.structs import replace

from fleetd.protocol import sizes
from fleetd.protocol.errors import invalid, over_limit
from fleetd.protocol.figures import plural
from fleetd.protocol.results import AttachmentKind
from fleetd.workspace.encoding import BOM, decode
from fleetd.workspace.files import images, notebook_json, notebook_reading, reading
from fleetd.workspace.files.sections import fit
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import (
    HIDDEN_BY_OWNER,
    Workspace,
    added_folders,
    hiding_of,
    is_system,
    pin,
    refusal,
    reopen,
)
from fleetd.workspace.paths.names import printable, within
from fleetd.workspace.secrets.masking import Secrets

_PAGES_DRAWN = 5  # a PDF that is no longer than this is shown as pictures too, for its figures and layout
_NEVER_TEXT = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_INTO_WORKSPACE = "Attach a part of it, or put it in the workspace, where the agent can read it in parts"


class Loaded(Struct, frozen=True):
    """The bytes of an attachment. `path` is its real path, if it is a file."""

    name: str
    data: bytes
    path: str = ""
    is_reachable: bool = False  # the agent can read the file by itself
    is_folder: bool = False  # `data` is then its listing

    @property
    def is_image(self) -> bool:
        return bool(images.SIGNATURE.match(self.data))

    @property
    def is_pdf(self) -> bool:
        return reading.is_pdf(self.name, self.data[:1024])

    @property
    def is_document(self) -> bool:
        """A document can take any time or memory to convert, so that is done in the pool."""
        return self.is_pdf or notebook_json.is_notebook(self.name)


class Converted(Struct, frozen=True):
    """`about` is a few words for the person, and `text` has its secrets masked."""

    kind: AttachmentKind
    about: str
    text: str
    images: tuple[tuple[str, str], ...] = ()
    saw: tuple[str, str] | None = None  # a file that is shown whole, and its stamp


def load(ws: Workspace, path: str) -> Loaded:
    """Read a file that the owner has named, wherever it is. This blocks.

    A path in one of the agent's folders is opened as the agent would open it, because a repository or an agent may
    have put a link there that leads to any file of the owner's.
    """
    if "\0" in path:
        raise invalid("A path cannot hold a NUL character. Remove it.")
    given = os.path.normpath(os.path.join(ws.root, os.path.expanduser(path)))
    passed = [os.path.realpath(step) for step in (given, *map(str, PurePosixPath(given).parents))]
    roots = (root for root in (ws.root, ws.project, *added_folders(ws)) if root)
    root, real = next((root for root in roots if any(within(step, root) for step in passed)), None), passed[0]
    if not os.path.exists(given):
        raise invalid(f"{printable(given)} does not exist. Check the path.")
    if root is not None:
        return replace(_opened(replace(ws, root=root), given), is_reachable=True)
    if is_system(real) or any(within(real, os.path.realpath(hidden)) for hidden in ws.hidden):
        raise invalid(f"{printable(path)} is hidden from agents, so it cannot be attached.")
    if any(map(replace(hiding_of(ws), tops=("/",)).matches, (given, real))):
        raise invalid(f"{printable(path)} is {HIDDEN_BY_OWNER}.")
    loaded = _opened(Workspace(os.path.dirname(real)), real)
    if real.startswith(os.path.join(os.path.realpath(os.path.expanduser("~")), ".")) and not loaded.is_image:
        raise invalid(
            f"{printable(path)} is among the dot-files of your home folder, which often hold credentials. "
            "To attach it all the same, copy it elsewhere."
        )
    return loaded


def _opened(ws: Workspace, path: str) -> Loaded:
    pinned, real, status = pin(ws, path)
    name = printable(os.path.relpath(path, ws.root) if within(path, ws.root) else path)
    try:
        with closing_descriptor(pinned), closing_descriptor(reopen(pinned)) as fd:
            if stat.S_ISDIR(status.st_mode):
                return Loaded(name, reading.listing(ws, name, real, fd).encode(), is_folder=True)
            if status.st_size > sizes.ATTACHMENT_BYTES:
                raise over_limit(f"{name} is larger than {sizes.ATTACHMENT_BYTES >> 20} MiB. Attach a smaller copy.")
            return Loaded(name, reading.contents(fd, status.st_size), real)
    except OSError as error:
        raise refusal(path, error) from None


def convert(loaded: Loaded, secrets: Secrets, sees_images: bool) -> Converted:
    """A long file is cut if the agent can read the rest by itself, and refused if it cannot. This blocks."""
    name = loaded.name
    if loaded.is_image:
        image, about = images.prepare(name, loaded.data)
        return Converted(AttachmentKind.IMAGE, "image", secrets.mask(about), (image,))
    if loaded.is_pdf:
        return _pdf(loaded, secrets, sees_images)
    if name.lower().endswith(_NEVER_TEXT):
        raise invalid(f"{name} is empty or damaged, or is not what its name says. Get or make it again.")
    if (decoded := decode(loaded.data)) is None:
        raise invalid(f"{name} cannot be attached: it is not text, a PDF, or a PNG, JPEG, GIF or WebP image.")
    if loaded.is_document and (notebook := _notebook(loaded, decoded.text, secrets)):
        return notebook
    secrets, most = secrets.for_file(loaded.path or name, decoded), sizes.ATTACHMENT_CHARS
    text = secrets.mask(decoded.text, 0, most).removeprefix(BOM).replace("\r\n", "\n")
    lines = plural(reading.lines_in(decoded.text) if text else 0, "line")
    if len(decoded.text) <= most:
        saw = (printable(loaded.path), reading.stamp_of(loaded.data)) if loaded.path else None
        return Converted(AttachmentKind.TEXT, "folder" if loaded.is_folder else lines, text, saw=saw)
    if not loaded.is_reachable:
        raise over_limit(f"{name} has more than {most:,} characters. {_INTO_WORKSPACE}.")
    text = text.rpartition("\n")[0] or text
    shown = reading.lines_in(text)
    rest = f"[That is the start of {lines}. For more, use `read` with offset {shown + 1}.]"
    return Converted(AttachmentKind.TEXT, f"the first {shown:,} of {lines}", f"{text}\n{rest}")


def _notebook(loaded: Loaded, text: str, secrets: Secrets) -> Converted | None:
    """None for a damaged notebook, which is attached as text."""
    try:
        notebook = notebook_json.parsed(text)
    except ValueError:
        return None
    shown = notebook_reading.show(loaded.name, notebook, 1, None, secrets)
    return Converted(AttachmentKind.TEXT, "notebook", shown.text, shown.images)


def _pdf(loaded: Loaded, secrets: Secrets, sees_images: bool) -> Converted:
    from fleetd.workspace.files import pdf  # The daemon itself never loads PDFium.

    with pdf.all_pages(loaded.name, io.BytesIO(loaded.data), _PAGES_DRAWN * sees_images, secrets) as (total, pages):
        fitted = fit(pages, sizes.ATTACHMENT_CHARS, sizes.ATTACHED_IMAGES, sizes.ATTACHED_IMAGE_CHARS)
    about, text = plural(total, "page"), fitted.text
    if fitted.count < total:
        if not loaded.is_reachable:
            raise over_limit(f"Only {fitted.count:,} of the {about} of {loaded.name} fit. {_INTO_WORKSPACE}.")
        text += f'\n\n[That is the start of {about}. For more, use `read` with pages "{fitted.count + 1}-".]'
        about = f"the first {fitted.count:,} of {about}"
    return Converted(AttachmentKind.PDF, about, text, fitted.images)
