"""What a tool gives back to the model."""

from msgspec import Struct


class ToolResult(Struct):
    """A tool that cuts its text masks the secrets first, and sets `masked`. The agent loop masks every other result."""

    text: str
    is_error: bool = False
    images: tuple[tuple[str, str], ...] = ()  # each is a media type, and base64 data
    saw: tuple[str, str] | None = None  # a file that the tool showed or wrote, and its stamp
    masked: bool = False
    changed: dict[str, str] = {}  # new stamps for the seen files that a command changed
    diff: str = ""  # the start of an edit, which is for the person and not for the model
