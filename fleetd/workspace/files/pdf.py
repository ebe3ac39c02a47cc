"""A PDF's pages as text, and as images where text is not enough. PDFium is not thread-safe, so use the pool.

The file itself is never sent. The API would bill pages by a rule that no reservation could bound, other servers do not
take PDFs, and secrets in one could not be masked.
"""

import io
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import BinaryIO

import pypdfium2
import pypdfium2.raw

from fleetd.protocol.errors import invalid
from fleetd.protocol.figures import plural
from fleetd.workspace.encoding import plain, spliced
from fleetd.workspace.files.sections import Section, fit
from fleetd.workspace.results import ToolResult
from fleetd.workspace.secrets.masking import Secrets

MOST_PAGES = 50
PAGE_SIDE = 1568  # pixels
_FEW_CHARS = 100
_OBJECTS_TRIED = 200
_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:(-)\s*(\d{1,9})?\s*)?")
_LINE_END_HYPHEN = re.compile("[\x02\ufffe]")  # how PDFium marks one
_UNREADABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd]")


def show(path: str, file: BinaryIO, pages: str, secrets: Secrets) -> ToolResult:
    """`pages` is such as "3", "1-5", "7-" or "1,4-6"."""
    with closing(_opened(path, file)) as document:
        total = len(document)
        wanted = _numbers(path, pages, total)
        # What is filled into a form is no part of a page's text.
        always_drawn = len(wanted) == 1 or bool(document.get_formtype())
        fitted = fit(_page(document, number, always_drawn, secrets) for number in wanted[:MOST_PAGES])
    advice = "" if always_drawn else " To see a page's figures and layout, read that page alone."
    text = f"[A PDF of {plural(total, 'page')}.{advice}]\n\n{fitted.text}"
    if rest := wanted[fitted.count :]:
        text += f'\n\n[That is all that fits. For more, read again with pages "{_as_ranges(rest)}".]'
    return ToolResult(text, images=fitted.images, masked=True)


@contextmanager
def all_pages(path: str, file: BinaryIO, most_drawn: int, secrets: Secrets) -> Iterator[tuple[int, Iterator[Section]]]:
    """The number of pages, and the pages. Each has its image if there are at most `most_drawn`, or if it needs it."""
    with closing(_opened(path, file)) as document:
        total = len(document)
        always_drawn = total <= most_drawn or bool(document.get_formtype())
        yield total, (_page(document, number, always_drawn, secrets) for number in range(1, total + 1))


def _opened(path: str, file: BinaryIO) -> pypdfium2.PdfDocument:
    try:
        document = pypdfium2.PdfDocument(file)
        document.init_forms()
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise invalid(f"{path} is an encrypted PDF that needs a password. Ask for a decrypted copy.") from None
        raise invalid(f"{path} starts like a PDF but is damaged or incomplete. Get or make it again.") from None
    return document


def _numbers(path: str, pages: str, total: int) -> list[int]:
    """A range may end past the last page, but not start there."""
    numbers: set[int] = set()
    for part in pages.split(","):
        if not (match := _RANGE.fullmatch(part)) or not 1 <= int(match[1]) <= int(match[3] or match[1]):
            raise invalid(f'pages is {pages!r}. Give pages that count from 1, such as "3", "1-5", "7-" or "1,4-6".')
        if (first := int(match[1])) > total:
            raise invalid(f"{path} has {plural(total, 'page')}, so page {first:,} is past its end. Use a smaller one.")
        numbers.update(range(first, min(int(match[3] or (total if match[2] else first)), total) + 1))
    return sorted(numbers)


def _as_ranges(numbers: list[int]) -> str:
    among = set(numbers)
    firsts, lasts = ([number for number in numbers if number + step not in among] for step in (-1, 1))
    return ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def _page(document: pypdfium2.PdfDocument, number: int, always_drawn: bool, secrets: Secrets) -> Section:
    title = f"[Page {number}]"
    try:
        with closing(document[number - 1]) as page:
            text = _LINE_END_HYPHEN.sub("-\n", plain(page.get_textpage().get_text_bounded())).strip()
            masked = _masked(text, secrets)
            section: Section = [f"{title}\n{_UNREADABLE.sub(chr(0xFFFD), masked)}".strip()]
            if always_drawn or _needs_image(page, text):
                section.append(_drawn(page) if masked == text else "[It holds a secret, so its image is not shown.]")
            return section
    except pypdfium2.PdfiumError:
        return [f"{title}\n[This page is damaged.]"]


def _masked(text: str, secrets: Secrets) -> str:
    """A secret that is too long for its line goes on in the next, so the text is also searched without line ends."""
    text = secrets.mask(text)
    if not (found := secrets.find(text.replace("\n", ""), in_any_url=False)):
        return text
    places = [place for place, character in enumerate(text) if character != "\n"]
    return spliced(text, ((places[start], places[end - 1] + 1, placeholder) for start, end, placeholder in found))


def _needs_image(page: pypdfium2.PdfPage, text: str) -> bool:
    """Whether the page has next to no text, has a font whose letters are unknown, or is mostly a picture."""
    if len(text) < _FEW_CHARS or len(_UNREADABLE.findall(text)) > len(text) // 10:
        return True
    objects = islice(page.get_objects(), _OBJECTS_TRIED)
    boxes = (each.get_bounds() for each in objects if each.type == pypdfium2.raw.FPDF_PAGEOBJ_IMAGE)
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return bool(covered > page.get_width() * page.get_height() / 2)


def _drawn(page: pypdfium2.PdfPage) -> bytes:
    # The size in pixels is rounded up, so the scale aims just below it.
    picture = page.render(scale=(PAGE_SIDE - 0.5) / max(*page.get_size(), 1)).to_pil()
    picture.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=80)
    return buffer.getvalue()
