"""A Jupyter notebook as cells and outputs, with its plots as images."""

import base64
import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from fleetd.fleet.findings import clip
from fleetd.protocol.errors import invalid
from fleetd.protocol.figures import plural
from fleetd.workspace.encoding import plain
from fleetd.workspace.files.notebook_json import joined
from fleetd.workspace.files.sections import Section, fit
from fleetd.workspace.results import ToolResult
from fleetd.workspace.secrets.masking import Secrets

OUTPUT_CHARS = 4_000
LONE_OUTPUT_CHARS = 40_000  # when one cell is read alone
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT_TYPES = ("text/markdown", "text/plain", "text/latex", "application/json", "text/html")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_EMBEDDED = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=]{200,}")
_ONLY_A_NAME = re.compile(r"<[^\n]*>\s*")  # such as <Figure size 640x480 with 1 Axes>


def show(path: str, notebook: dict[str, Any], first: int, limit: int | None, secrets: Secrets) -> ToolResult:
    """The cells from number `first` on."""
    cells = notebook["cells"]
    if first > max(len(cells), 1):
        raise invalid(f"{path} has {plural(len(cells), 'cell')}, so offset {first:,} is past its end. It counts cells.")
    chosen, most = cells[first - 1 :][:limit], LONE_OUTPUT_CHARS if limit == 1 else OUTPUT_CHARS
    fitted = fit(_cell(number, cell, most, secrets) for number, cell in enumerate(chosen, first))
    metadata = _object(notebook.get("metadata"))
    language = _object(metadata.get("language_info")).get("name") or _object(metadata.get("kernelspec")).get("language")
    in_language = f", in {language}" if isinstance(language, str) and re.fullmatch(r"[\w+# -]{1,30}", language) else ""
    text = secrets.mask(f"[A notebook of {plural(len(cells), 'cell')}{in_language}.]") + f"\n\n{fitted.text}"
    if (last := first + fitted.count - 1) < len(cells):
        text += f"\n\n[Cells {first:,} to {last:,} of {len(cells):,}. For more, read again with offset {last + 1}.]"
    return ToolResult(text, images=fitted.images, masked=True)


def _cell(number: int, cell: dict[str, Any], most: int, secrets: Secrets) -> Section:
    count = cell.get("execution_count")
    run = f", In [{count}]" if isinstance(count, int) else ""
    source = f"[Cell {number}: {cell.get('cell_type')}{run}]\n{joined(cell['source'])}"
    section: Section = [_without_embedded(plain(secrets.mask(source)))]
    attached = [piece for each in _object(cell.get("attachments")).values() for piece in _bundle(_object(each))]
    for title, pieces in (("Attachments", attached), ("Output", list(_outputs(cell.get("outputs"))))):
        section += [f"[{title}]"] * bool(pieces)
        section += (piece if isinstance(piece, bytes) else _tidied(piece, most, secrets) for piece in pieces)
    return section


def _outputs(outputs: Any) -> Iterator[str | bytes]:
    listed = map(_object, outputs if isinstance(outputs, list) else ())
    for kind, group in groupby(listed, key=lambda output: output.get("output_type")):
        if kind == "stream":
            # What a program printed is stored in as many pieces as it was flushed in.
            yield "".join(joined(output.get("text")) or "" for output in group)
            continue
        for output in group:
            if kind != "error":
                yield from _bundle(_object(output.get("data")))
            elif isinstance(lines := output.get("traceback"), list) and lines:
                yield "\n".join(map(str, lines))
            else:
                yield f"{output.get('ename')}: {output.get('evalue')}"


def _bundle(forms: dict[str, Any]) -> Iterator[str | bytes]:
    """One result is stored in several forms. This gives its image, and the plainest text that says something."""
    image = next((kind for kind in _IMAGE_TYPES if kind in forms), None)
    texts = [_as_text(forms[kind]) for kind in _TEXT_TYPES if kind in forms]
    telling = next((text for text in texts[:1] if not _ONLY_A_NAME.fullmatch(text)), None)
    if image is not None:
        try:
            yield base64.b64decode(joined(forms[image]) or "")
        except ValueError:
            yield b""  # It is reported as damaged.
        yield from [telling] if telling else ()
    elif telling is not None:
        yield telling
    else:
        yield from texts[:2]
        if others := [kind for kind in forms if kind not in _TEXT_TYPES]:
            yield f"[Not shown: {', '.join(others)}]"


def _tidied(output: str, most: int, secrets: Secrets) -> str:
    lines = plain(secrets.mask(_COLOUR.sub("", output))).rstrip("\n").split("\n")
    # A progress bar draws its line again after each carriage return.
    text = _without_embedded("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))
    advice = "Read this cell with limit 1" if most == OUTPUT_CHARS else "Use bash"
    return text if len(text) <= most else f"{clip(text, most)}\n[{advice} for more of this output.]"


def _without_embedded(text: str) -> str:
    return _EMBEDDED.sub(lambda match: f"[{len(match[0]):,} characters, not shown]", text)


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if (text := joined(value)) is None else text


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
