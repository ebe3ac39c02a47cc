"""Images in a form that the API accepts. One that it refused would fail every later request of the conversation."""

import base64
import io
import re
import zlib

from fleetd.protocol.errors import invalid, over_limit

MOST_PIXELS = 40_000_000
# The API takes larger images, but not once a request holds more than twenty, and a conversation only grows.
SENT_SIDE = 2000
SENT_BYTES = 750_000
SIGNATURE = re.compile(rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff|GIF8[79]a.{0,20}\0|RIFF.{4}WEBP", re.DOTALL)
_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}


def prepare(name: str, data: bytes) -> tuple[tuple[str, str], str]:
    """The media type and base64 data, and a line that describes the image. It is checked, and shrunk if need be."""
    import PIL.Image  # Most daemons never see an image.
    import PIL.ImageOps

    data = _without_bad_metadata(data) if data.startswith(b"\x89PNG") else data
    too_large = over_limit(f"{name} has more than {MOST_PIXELS:,} pixels. Make a smaller copy, and use that.")
    try:
        with PIL.Image.open(io.BytesIO(data), formats=list(_MEDIA_TYPES)) as picture:
            picture.verify()
        with PIL.Image.open(io.BytesIO(data), formats=list(_MEDIA_TYPES)) as picture:
            width, height = picture.size
            if width * height > MOST_PIXELS:
                raise too_large
            scale = min(SENT_SIDE / max(width, height), 1)
            # A JPEG is decoded much faster at a fraction of its size.
            picture.draft(None, (max(int(width * scale), 1), max(int(height * scale), 1)))
            picture.load()
            about = f"{name} is a {picture.format} image of {width} x {height} pixels."
            media_type = _MEDIA_TYPES.get(picture.format or "")
            still = not getattr(picture, "is_animated", False)
            if media_type and still and scale == 1 and len(data) <= SENT_BYTES:
                return (media_type, base64.b64encode(data).decode()), about
            copy = PIL.ImageOps.exif_transpose(picture).convert("RGBA" if picture.has_transparency_data else "RGB")
            kinds = ("JPEG",) if picture.format in ("JPEG", "MPO") else ("PNG", "JPEG")
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise too_large from None
    except (OSError, SyntaxError, ValueError, EOFError, IndexError):
        raise invalid(f"{name} starts like an image but is damaged or incomplete. Make it again.") from None

    side = SENT_SIDE
    while True:
        copy.thumbnail((side, side))
        flat = PIL.Image.new("RGB", copy.size, "white")
        flat.paste(copy, mask=copy if copy.mode == "RGBA" else None)
        for kind in kinds:
            flat.save(buffer := io.BytesIO(), kind, quality=85)
            if buffer.tell() <= SENT_BYTES:
                image = (_MEDIA_TYPES[kind], base64.b64encode(buffer.getvalue()).decode())
                return image, f"{about} It is shown at {flat.width} x {flat.height}."
        side = max(copy.size) * 3 // 4


def _without_bad_metadata(png: bytes) -> bytes:
    """Browsers pass over an optional chunk whose checksum is wrong, so such files are about. Pillow refuses them."""
    kept, start = bytearray(png[:8]), 8
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        chunk, start = png[start:end], end
        if not chunk[4:5].islower() or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept += chunk
    return bytes(kept)
