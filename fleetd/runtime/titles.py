"""A tool call in one line, for people."""

from fleetd.model.entries import Call

_SUBJECTS = ("command", "pattern", "file_path", "name", "id", "prompt", "note")
_CHARS = 200


def title(call: Call) -> str:
    subject = next((value for key in _SUBJECTS if isinstance(value := call.input.get(key), str)), "")
    line = " ".join(f"{call.name} {subject[: 2 * _CHARS]}".split())
    return line if len(line) <= _CHARS else f"{line[: _CHARS - 1]}…"
