"""What `read` does with a notebook or a PDF. One can take any time or memory, so run this through the pool."""

from typing import BinaryIO

from msgspec.structs import replace

from fleetd.protocol.errors import invalid, over_limit
from fleetd.workspace.encoding import decode
from fleetd.workspace.files import notebook_json, notebook_reading, reading
from fleetd.workspace.files.reading import WHOLE_BYTES, Document, stamp_of
from fleetd.workspace.paths.atomic import closing_descriptor
from fleetd.workspace.paths.confine import pin, refusal, reopen
from fleetd.workspace.results import ToolResult
from fleetd.workspace.secrets.masking import Secrets

NOTEBOOK_BYTES = 200 << 20
PDF_BYTES = 512 << 20


def read(document: Document, offset: int, limit: int | None, pages: str | None, secrets: Secrets) -> ToolResult:
    """`offset` and `limit` count cells, or pages if `pages` is not given."""
    path, first = document.path, max(offset, 1)
    pinned, _, status = pin(document.workspace, path)
    try:
        with closing_descriptor(pinned), open(reopen(pinned), "rb") as file:
            if status.st_size > (most := PDF_BYTES if document.is_pdf else NOTEBOOK_BYTES):
                raise over_limit(f"{path} is larger than {most >> 20} MiB. Split it in bash, and read a part.")
            stamp = stamp_of(file.read(WHOLE_BYTES)) if status.st_size <= WHOLE_BYTES else "large"
            file.seek(0)
            if document.is_pdf:
                from fleetd.workspace.files import pdf  # Most helpers never see a PDF, and the daemon never does.

                shown = pdf.show(path, file, pages or f"{first}-{first + limit - 1 if limit else ''}", secrets)
            else:
                shown = _notebook(document, file, first, limit, secrets)
    except OSError as error:
        raise refusal(path, error) from None
    return replace(shown, saw=(document.known_as, stamp))


def _notebook(document: Document, file: BinaryIO, first: int, limit: int | None, secrets: Secrets) -> ToolResult:
    if (decoded := decode(file.read(NOTEBOOK_BYTES))) is None:
        raise invalid(f"{document.path} is a binary file, and no notebook. Look at it in bash, with file or xxd.")
    try:
        notebook = notebook_json.parsed(decoded.text)
    except ValueError as error:
        # As text, a merge conflict or a cut-off file can be mended.
        shown = reading.read(document.workspace, document.path, first, limit, secrets, as_text=True)
        assert isinstance(shown, ToolResult)
        return replace(shown, text=f"{shown.text}\n[This is no valid notebook ({error}), so it is shown as text.]")
    return notebook_reading.show(document.path, notebook, first, limit, secrets)
