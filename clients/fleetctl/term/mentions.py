"""The files that a person names in what they type: `@path`, or a path that was dragged into the terminal.

Only typed text is searched. A log or a diff that is piped in must not be able to attach a file.
"""

import os
import re
from collections.abc import Iterator, Sequence

from fleetctl.exits import UsageError
from fleetd.protocol import sizes

NEVER_TEXT = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_WORD = r"""(?:"(?:\\.|[^"\\\n])+"|'[^'\n]+'(?:\\''[^'\n]*')*|(?:\\.|[^\s\\])+)"""
# Code comes first, so that whatever is inside it is passed over.
_NAMED = re.compile(
    rf"""(?s:```.*?(?:```|\Z))|`[^`\n]*`|(?<![^\s(\[])(?:@(?P<at>{_WORD})|(?=['"]?(?:~?/|file://))(?P<bare>{_WORD}))"""
)
_ENDING = re.compile(r"""(?:[.,;:!?)\]'"]|'s|(?::\d+(?:-\d+)?)+)\Z""")
_PATH_CHARS = 4096


def mentioned(text: str, folders: Sequence[str], *, dragged: bool = False, line: str | None = None) -> list[str]:
    """The absolute path of each file that the text names. A relative one is looked for in each of the `folders`.

    With `dragged`, the whole path of an image or a PDF needs no `@`. A batch's `line` takes the place of `{}`.
    """
    found: list[str] = []
    for match in _NAMED.finditer(text):
        if len(word := match["at"] or (match["bare"] if dragged else None) or "") > _PATH_CHARS or not word:
            continue
        names = [name if line is None else name.replace("{}", line) for name in _readings(word)]
        names = names if match["at"] else [name for name in names if name.lower().endswith(NEVER_TEXT)]
        if path := next((path for name in names for path in _existing(name, folders)), None):
            found.append(path)
        elif match["at"] and names[-1].lower().endswith(NEVER_TEXT):
            raise UsageError(f"there is no file {names[-1]} to attach. Check the path, or leave out the @")
    if len(paths := list(dict.fromkeys(found))) > sizes.ATTACHMENTS:
        raise UsageError(
            f"this names {len(paths)} files to attach, and the most is {sizes.ATTACHMENTS}. "
            "Text between backticks attaches nothing"
        )
    return paths


def as_mention(path: str) -> str:
    return "@" + re.sub(r"""([\s\\'"`])""", r"\\\1", path)


def dropped(pasted: str) -> str | None:
    """A paste as `@path` words, if it is what a terminal types for files that are dragged into it.

    Terminals quote or escape such a path, or end it with a space. A plain path that was copied stays as it is, unless
    it is an image or a PDF.
    """
    text = pasted.strip()
    if not text or len(text) > _PATH_CHARS:
        return None
    for paths in ([text], [_unquoted(word) for word in re.findall(_WORD, text)]):
        if paths and all(path.startswith(("/", "~/")) and os.path.isfile(os.path.expanduser(path)) for path in paths):
            is_dragged = pasted.endswith(" ") or " ".join(paths) != text
            if is_dragged or all(path.lower().endswith(NEVER_TEXT) for path in paths):
                return "".join(f"{as_mention(path)} " for path in paths)
    return None


def _readings(word: str) -> Iterator[str]:
    """The name as it is written, and then without the punctuation of its sentence or a line number."""
    name = _unquoted(word)
    yield name
    while not word.startswith(("'", '"')) and (shorter := _ENDING.sub("", name)) not in ("", name):
        yield (name := shorter)


def _unquoted(word: str) -> str:
    if len(word) > 2 and word[0] == word[-1] == "'":
        name = word[1:-1].replace("'\\''", "'")
    else:
        name = re.sub(r"\\(.)", r"\1", word[1:-1] if len(word) > 2 and word[0] == word[-1] == '"' else word)
    if name.startswith("file://"):
        from urllib.parse import unquote

        return unquote(name.removeprefix("file://").removeprefix("localhost"))
    return name


def _existing(name: str, folders: Sequence[str]) -> Iterator[str]:
    """A folder needs a slash, so that `@test` or `@docs` in a sentence stays a word."""
    for folder in folders if "\0" not in name else ():
        path = os.path.join(folder, os.path.expanduser(name))
        if os.path.isfile(path) or ("/" in name and name.strip("/") and os.path.isdir(path)):
            yield os.path.normpath(path)
