"""Git's configuration, read without running git, which may be missing and would obey the workspace."""

import os
import re
import stat
from collections.abc import Iterator

from fleetd.workspace.paths import lookups

_FILE_BYTES = 1 << 20
_MOST_FILES = 100
_ITEM = re.compile(
    r"""\[\s*(?P<section>[\w.-]+)\s*(?:"(?:\\.|[^"\\\n])*")?\]
      | (?P<key>[A-Za-z][\w-]*)[ \t]*(?:=(?P<value>(?:\\.|"(?:\\.|[^"\\\n])*"|[^\\"\#;\n])*))?
      | [\#;][^\n]*""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "\n": "", None: ""}


def small_text(path: str, folder: int | None = None) -> str:
    """The start of one of git's own files, or "" if it is missing or is no regular file."""
    if folder is None:
        lookups.depend_on_content(path)
    try:
        if not stat.S_ISREG(os.stat(path, dir_fd=folder, follow_symlinks=folder is None).st_mode):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
            data = file.read(_FILE_BYTES) or b""
    except OSError as error:
        lookups.note_failure(error)
        return ""
    return data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").replace("\0", "")


def personal_file(name: str) -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git", name)


def personal_configs() -> list[str]:
    return ["/etc/gitconfig", personal_file("config"), os.path.expanduser("~/.gitconfig")]


class Config:
    """The settings of some files and of all that they include, whatever the condition. Subsections are dropped."""

    def __init__(self, files: list[str]) -> None:
        self.files = list(files)
        self._settings: list[tuple[str, str]] = []
        for file in self.files:
            for key, value in _settings(small_text(file)):
                self._settings.append((key, value))
                if key in ("include.path", "includeif.path") and value and len(self.files) < _MOST_FILES:
                    self.files.append(os.path.join(os.path.dirname(file), os.path.expanduser(value)))

    def paths(self, key: str, base: str) -> list[str]:
        """Each value of a lower-case key, as a path from `base`."""
        values = (value for name, value in self._settings if name == key and value)
        return [os.path.join(base, os.path.expanduser(value)) for value in values]


def _settings(text: str) -> Iterator[tuple[str, str]]:
    section = ""
    for item in _ITEM.finditer(text):
        if item["section"]:
            section = item["section"].lower()
        elif item["key"]:
            raw = (item["value"] or "").strip()
            value = re.sub(r'(?s)\\(.)|"', lambda match: _ESCAPES.get(match[1], match[1]), raw)
            yield f"{section}.{item['key'].lower()}", value
