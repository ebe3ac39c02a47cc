"""Fitting a notebook's cells or a PDF's pages, with their images, into one answer."""

from collections.abc import Iterable

from msgspec import Struct

from fleetd.fleet.findings import clip
from fleetd.protocol.errors import FleetError
from fleetd.workspace.files.images import prepare
from fleetd.workspace.files.reading import MOST_CHARS
from fleetd.workspace.paths.names import printable

MOST_IMAGES = 10
MOST_IMAGE_CHARS = 3_000_000  # of base64

# A cell or a page: texts whose secrets are masked, and the contents of image files.
Section = list[str | bytes]


class Fitted(Struct, frozen=True):
    text: str
    images: tuple[tuple[str, str], ...]
    count: int  # of the sections that it holds


def fit(
    sections: Iterable[Section], room: int = MOST_CHARS, most_images: int = MOST_IMAGES, image_chars: int = 0
) -> Fitted:
    """As many whole sections as there is room for. The first is always taken, and is cut if it must be."""
    texts: list[str] = []
    images: list[tuple[str, str]] = []
    for section in sections:
        text, added, is_whole = _laid_out(section, images, most_images, image_chars or MOST_IMAGE_CHARS)
        if texts and (len(text) > room or not is_whole):
            break
        if len(text) > room:
            text = f"{clip(text, room)}\n[This is too long to show whole. Use bash for the part that is cut.]"
        texts.append(text)
        images += added
        room -= len(text) + 2
    return Fitted("\n\n".join(texts), tuple(images), len(texts))


def _laid_out(
    section: Section, earlier: list[tuple[str, str]], most_images: int, image_chars: int
) -> tuple[str, list[tuple[str, str]], bool]:
    lines, images, left_out = [], list(earlier), 0
    for piece in section:
        if isinstance(piece, str):
            lines.append(printable(piece))
        elif left_out or len(images) == most_images:
            left_out += 1
        else:
            try:
                image, _ = prepare("It", piece)
            except FleetError:
                lines.append("[An image that is damaged, or too large to show.]")
                continue
            if sum(len(data) for _, data in (*images, image)) > image_chars:
                left_out += 1
            else:
                images.append(image)
                lines.append(f"[Image {len(images)}]")
    if left_out:
        lines.append(f"[There is no room for {left_out:,} more of its images. Save one to a file in bash to read it.]")
    return "\n".join(lines), images[len(earlier) :], not left_out
