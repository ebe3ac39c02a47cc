"""What counts as a secret: values in .env files and variables whose names say so, and passwords in URLs."""

import io
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from msgspec import Struct

from fleetd.workspace.encoding import BOM, UTF_8, Decoded

SHORTEST = 12
"""A shorter value could be any word or number, so it is masked only in its own assignment or URL."""
ENV_FILE_BYTES = 1 << 20

_ENV_FILE = re.compile(r"\.env(?:rc)?(?:[._~-].*)?|.*\.env", re.IGNORECASE)
_EXAMPLE = re.compile(r"(?<![a-z])(?:example|sample|template|tmpl|dist)(?![a-z])", re.IGNORECASE)
_WORDS = r"(?i:KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|(?<![a-z])PASS\b|_PWD\b)"
_REFERENCE = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$\{\w+\}|\$\(.*\)")
_TO_FILL_IN = re.compile(r"your[-_ ][a-z_ -]+|change[-_]?me|<[a-z_ -]+>|x+", re.IGNORECASE)
_SETTING = re.compile(r"\d+|true|false", re.IGNORECASE)
# The parser gives values as programs see them. This gives them as they are spelled, also in a line that is commented
# out, overridden by a later one, or meant for a shell.
_SPELLED = re.compile(
    rf"""(?<![\w.-])(?=[\w.-]*?{_WORDS})([\w.-]++)["']?[ \t]*+=(?![ \t]+\#)[ \t]*+
    (?: (["'`])((?:\\.|(?!\2)[^\\])*+)\2(?![^\s;])
      | ["']?((?:(?![ \t](?:\#|\w+=)|;(?!\S))[^\r\n])*+) )""",
    re.VERBOSE | re.DOTALL,
)
_PRINTED = re.compile(r"""\b([A-Z][A-Z0-9_]*+)=["']?(?=[^\s=]*\d)([\w+/.~-]{12,}+=*+)["']?\r?$""", re.MULTILINE)
# People leave "@" and "/" unescaped in passwords. Digits that end where a host does are a port.
_URL = re.compile(
    r"""://(?: ([^\s/:"'<>()\[\]\\]{0,256}+) : (?!\d+[/?\#,;]) ([^\s/"'<>]{1,2048})
             | ([^\s/:@"'<>()\[\]\\]{1,256}+) (?: : (?!\d+[/?\#,;]) ((?:(?!://)[^\s@"'<>]){1,2048}+) (?<!/) | :)?
        )@(?!sha256:)""",
    re.VERBOSE,
)
_TOKEN = re.compile(r"(?:gh[pousr]_|github_pat_|glpat-)[\w.-]{8,}|(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9]{20,}")
_DUMMY = re.compile(
    r"(?:(?:your|my|db)[_-]?)?(?:password|passwd|pass|pwd|token)|change_?me|x-oauth-basic|[x*.…]+", re.IGNORECASE
)
_TEMPLATE = re.compile(r"\$[A-Za-z_]+|\$\d|[$#]?\{.*\}|\[.*\]|%[sv]|%\(\w+\)s|%\w+%|`.*`")

logging.getLogger("dotenv").setLevel(logging.ERROR)  # It warns of each line of a .envrc that is no assignment.


class Secret(Struct, frozen=True):
    """`value` is one line. A short one has a `pattern`, whose first group is the value where it is to be masked."""

    name: str
    value: str
    pattern: str | None = None


def is_env_file(path: str) -> bool:
    return ".env" in path.lower() and bool(_ENV_FILE.fullmatch(os.path.basename(path)))


def is_example(path: str) -> bool:
    return bool(_EXAMPLE.search(os.path.basename(path)))


def in_env_file(file: Decoded) -> list[Secret]:
    from dotenv import dotenv_values  # Helper processes start faster without it.

    text = file.text[:ENV_FILE_BYTES].removeprefix(BOM)
    parsed = dotenv_values(stream=io.StringIO(text), interpolate=False)
    found = in_variables({name: value for name, value in parsed.items() if value})
    for name, _, quoted, bare in _SPELLED.findall(text):
        found += _assigned(name, quoted or bare.strip())
    found += in_urls(text)
    if file.encoding != UTF_8:
        # A command prints the file's own bytes, and its output is taken for UTF-8.
        for secret in tuple(found):
            name, value = (_as_printed(part, file.encoding) for part in (secret.name, secret.value))
            assignment = f"{re.escape(name)}.{{1,10}}?({re.escape(value)})"
            found.append(Secret(secret.name, value, assignment if secret.pattern else None))
    return found


def _as_printed(text: str, encoding: str) -> str:
    return text.encode(encoding, "replace").decode(errors="replace").strip("\0")


def in_variables(variables: Mapping[str, str]) -> list[Secret]:
    return [secret for name, value in variables.items() for secret in (*_assigned(name, value), *in_urls(value, name))]


def in_printed_env_file(output: str) -> list[Secret]:
    """The lines of a command's output that look as if they came from a .env file, and not from source code."""
    return [secret for name, value in _PRINTED.findall(output) for secret in _assigned(name, value)]


def in_urls(text: str, name: str = "password") -> list[Secret]:
    """For a text that is configuration, where a password is real even if it looks like a template."""
    found: list[Secret] = []
    for start, end, _ in url_secrets(text, templates=False):
        value = text[start:end]
        found += (Secret(name, form) for form in (value, unquote(value)) if len(form) >= SHORTEST)
        if len(value) < SHORTEST:
            found.append(Secret(name, value, f":({re.escape(value)})@"))
    return found


def url_secrets(text: str, *, templates: bool = True) -> Iterator[tuple[int, int, str]]:
    """The start, the end and a name for each URL's password, and for each token that is a URL's user."""
    for match in _URL.finditer(text):
        user, password = (1, 2) if match[2] else (3, 4)
        if _TOKEN.fullmatch(match[user]):
            yield *match.span(user), "token"
        if (value := match[password]) and value != match[user]:
            stands_in = _DUMMY.fullmatch(value) or _REFERENCE.fullmatch(value)
            if not (stands_in or (templates and _TEMPLATE.fullmatch(value))):
                yield *match.span(password), "password"


def _assigned(name: str, value: str) -> Iterator[Secret]:
    if not re.search(_WORDS, name) or _REFERENCE.fullmatch(value) or _TO_FILL_IN.fullmatch(value):
        return
    if _SETTING.fullmatch(value) and not re.search(f"{_WORDS}$", name):  # as in MAX_TOKENS=4096
        return
    # Each line is a secret of its own, so that masking keeps line numbers, and a line that grep shows alone is found.
    lines = [line.strip() for line in value.strip().splitlines()]
    for line in lines:
        if len(lines) > 1 and (len(line) < 4 or line.startswith("-----")):
            continue
        exact = re.escape(line)
        if len(line) >= SHORTEST:
            yield from (Secret(name, form) for form in (line, json.dumps(line, ensure_ascii=False)[1:-1]))
        elif len(lines) > 1:
            yield Secret(name, line, rf"""(?m)({exact})(?<![\w+/]{exact})["']?\r?$""")
        else:
            # The quotes are escaped where the assignment is itself in a string, as in a notebook's JSON.
            assignment = rf"""{re.escape(name)}(?:\\?["'])?[ \t]*+[=:][ \t]*+\$?(?:\\?["'`])?"""
            yield Secret(name, line, rf"{assignment}({exact})(?![\w(\[]|\.\w)")
