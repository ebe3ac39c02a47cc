"""An editor's prompt, as the text and the attachments of a message."""

import os
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from acp import schema
from msgspec import Struct

from fleetctl.term.attachments import is_image_or_pdf
from fleetd.protocol import sizes
from fleetd.protocol.errors import invalid
from fleetd.protocol.params import Attachment

Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
_NAME_CHARS = 1_000
_INLINE_CHARS = 16_000_000  # This is 12 MB as base64, which fits in one call to the daemon.


class Prompt(Struct, frozen=True):
    text: str
    attachments: Sequence[Attachment] = ()


def prompt_of(blocks: Sequence[Block], workspace: str) -> Prompt:
    """The name of each attachment goes where the person put it among their words. This looks at linked files."""
    words: list[str] = []
    attachments: list[Attachment] = []
    images = 0
    for block in blocks:
        attachment = None
        match block:
            case schema.TextContentBlock():
                piece = block.text
            case schema.ImageContentBlock():
                images += 1
                piece = _place(block.uri) if block.uri and _path(block.uri) else f"[image {images}]"
                attachment = Attachment(data=block.data, media_type=block.mime_type, name=piece.strip("[]"))
            case schema.ResourceContentBlock():
                piece, attachment = _place(block.uri), _linked(block.uri, workspace)
            case schema.EmbeddedResourceContentBlock():
                piece, attachment = _place(block.resource.uri), _embedded(block.resource)
            case _:
                raise invalid("audio cannot be sent. A prompt can hold text, images, PDFs and links to files")
        if attachment is not None and attachment not in attachments:
            attachments.append(attachment)
        touches = words and words[-1][-1:].strip() and piece[:1].strip()
        words.append(f" {piece}" if touches else piece)
    if len(attachments) > sizes.ATTACHMENTS:
        raise invalid(f"{len(attachments)} files are attached, and the most is {sizes.ATTACHMENTS}: send them in parts")
    if sum(len(each.data or each.text or "") for each in attachments) > _INLINE_CHARS:
        raise invalid("the attachments come to more than 12 MB. Link to the files, or send them in parts")
    return Prompt("".join(words), attachments)


def _linked(uri: str, workspace: str) -> Attachment | None:
    """Text in the workspace is left for the agent to read, because some editors link the open file in every prompt."""
    if (path := _path(uri)) is None or not os.path.isfile(path):
        return None
    is_inside = any(f"{each}/".startswith(f"{workspace}/") for each in (path, os.path.realpath(path)))
    return Attachment(path=path) if not is_inside or is_image_or_pdf(path) else None


def _embedded(resource: schema.TextResourceContents | schema.BlobResourceContents) -> Attachment | None:
    """A binary file that no model can read is only named, so that the agent can still run a command on it."""
    name, kind = _place(resource.uri)[:_NAME_CHARS], resource.mime_type or ""
    if isinstance(resource, schema.TextResourceContents):
        return Attachment(text=resource.text, name=name)
    path = _path(resource.uri)
    if path and not (kind.startswith(("image/", "text/", "application/pdf")) or is_image_or_pdf(path)):
        return None
    return Attachment(data=resource.blob, media_type=kind or None, name=name)


def _path(uri: str) -> str | None:
    path = unquote(urlsplit(uri).path) if uri.startswith(("file:///", "file://localhost/")) else ""
    return os.path.normpath(path) if path and "\0" not in path else None


def _place(uri: str) -> str:
    """A file's URI as a path that the tools take. A fragment, such as a range of lines, is kept."""
    if (path := _path(uri)) is None:
        return uri
    fragment = unquote(urlsplit(uri).fragment)
    return f"{path} ({fragment})" if fragment else path
