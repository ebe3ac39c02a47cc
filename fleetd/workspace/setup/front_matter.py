"""The YAML between two lines of dashes at the start of a Markdown file, as people type it."""

import json
import re
from functools import lru_cache
from typing import Any

from fleetd.workspace.paths.names import printable
from fleetd.workspace.setup.reader import UnusableError

_MOST_CHARS = 16_000
_OPENING = re.compile(r"---[ \t]*\n")
_CLOSING = re.compile(r"^---[ \t]*$", re.MULTILINE)
_KEYS = (
    "name|description|tools|disallowedTools|allowed-tools|model|effort|maxTurns|skills|isolation|permissionMode|color|"
    "paths|argument-hint|disable-model-invocation|user-invocable|license|metadata|hooks|mcpServers|memory|"
    "disallowed-tools"
)
# Other agents take a description as plain text up to the next key that they know, whatever YAML would make of it.
_PROSE = re.compile(
    rf"""^(description:)[ \t]*(?![|>][-+]?\s*$|\[[^\]]*\Z|"[^"]*\Z|'[^']*\Z|\{{[^}}]*\Z)(\S.*?)(?=^(?:{_KEYS}):|\Z)""",
    re.MULTILINE | re.DOTALL,
)
# A hint such as `[a] [b]`, a glob such as `*.py`, and any other plain value with a colon in it.
_LINE = re.compile(
    r"""^(argument-hint:|[\w-]+:(?=[ \t]+(?:\*|\w.*: ))|[ \t]*-(?=[ \t]+\*))[ \t]+(\S.*)$""", re.MULTILINE
)
NAME = re.compile(r"[^\W_][\w.:-]{0,99}")


class Fields:
    """Every value is a text or a list of texts. A key with nothing after it counts as missing."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __contains__(self, key: str) -> bool:
        return bool(self._values.get(key, "") != "")

    def text(self, key: str) -> str:
        """The value on one line. `[file]` is a list to YAML, and is given back as it was typed."""
        value = self._values.get(key, "")
        text = f"[{', '.join(self.items(key))}]" if isinstance(value, list) else self._plain(key, value)
        return " ".join(text.split())

    def items(self, key: str) -> list[str]:
        """A list, or a text with commas. A comma within braces or brackets separates nothing."""
        value = self._values.get(key, "")
        if not isinstance(value, list):
            value = re.findall(r"(?:\{[^{}]*\}|\([^()]*\)|[^,\n])+", self._plain(key, value))
        return [text for item in value if (text := self._plain(key, item).strip())]

    def flag(self, key: str, default: bool) -> bool:
        return self.text(key).lower() in ("true", "yes", "on", "1") if key in self else default

    @staticmethod
    def _plain(key: str, value: object) -> str:
        if not isinstance(value, str | int):
            raise UnusableError(f"its `{key}` must be text")
        return printable(str(value))


def split(text: str) -> tuple[Fields, str]:
    """The fields, of which there may be none, and the body."""
    if not (opening := _OPENING.match(text)):
        return Fields({}), text
    if not (closing := _CLOSING.search(text, opening.end(), _MOST_CHARS)):
        raise UnusableError(f"its front matter has no closing `---` in the first {_MOST_CHARS:,} characters")
    return Fields(_parsed(text[opening.end() : closing.start()])), text[closing.end() :].strip()


def checked_name(name: str) -> str:
    """A name as it is typed after `/` or `--role`. Its spaces become hyphens."""
    if not NAME.fullmatch(joined := "-".join(name.split())):
        raise UnusableError(f"its name {name[:100]!r} must be up to 100 letters, digits and the signs - _ . :")
    return joined


@lru_cache(maxsize=2048)
def _parsed(source: str) -> dict[str, Any]:
    import yaml  # Many daemons never need it.

    loader = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
    try:
        values = yaml.load(source, loader)
    except yaml.YAMLError as error:
        try:
            values = yaml.load(_LINE.sub(_quoted, _PROSE.sub(lambda match: _quoted(match) + "\n", source)), loader)
        except yaml.YAMLError:
            raise UnusableError(f"its front matter is not valid YAML: {getattr(error, 'problem', error)}") from None
    if not isinstance(values, dict | None):
        raise UnusableError("its front matter must be lines of `key: value`")
    return values or {}


def _quoted(match: re.Match[str]) -> str:
    value = match[2].strip()
    is_quoted = value[0] == value[-1] and value[0] in "\"'" and len(value) > 1
    return f"{match[1]} {json.dumps(value[1:-1] if is_quoted else value, ensure_ascii=False)}"
