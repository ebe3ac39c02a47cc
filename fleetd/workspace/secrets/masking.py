"""Placeholders: putting them in the place of secrets for the model, and the secrets back for a file."""

import hmac
import re
from collections.abc import Iterable
from functools import cached_property

from fleetd.protocol.errors import invalid, over_limit
from fleetd.workspace.encoding import Decoded, Replacement, spliced
from fleetd.workspace.secrets.values import Secret, in_env_file, is_env_file, is_example, url_secrets

_PLACEHOLDER = re.compile(r"\[secret:([\w.-]+):([0-9a-f]{12})\]")
# The API key in a prompt, or in an older conversation, is "[API key]". A Markdown link with that text is not.
_KEY_MARK = r"\[API key\](?![(\[:])"
_KEY_AS_VALUE = re.compile(rf"""(?:\A|[=:]|Bearer)[ \t]*+["']?{_KEY_MARK}""")
_LOOK_ALIKE = re.compile(rf"\[secret:[^\]\s]{{0,100}}\]?|{_KEY_MARK}")
_CONTEXT_CHARS = 2500  # enough for a URL's user and password
_RESTORED_CHARS = 20 << 20
_USE_THE_VARIABLE = (
    'Let a command read the secret from where it is kept, as in `set -a; . ./.env; set +a; some-tool "$NAME"`.'
)


class Secrets:
    """The secrets that are known at one moment. A URL's password is masked even if it is not among them.

    A placeholder ends in a tag: a hash of the value, then a hash of that hash. Both are keyed with `salt`, so the model
    cannot guess a short password from the first, and the second tells a real placeholder from text that looks like one.
    """

    def __init__(self, known: Iterable[Secret] = (), salt: bytes = b"") -> None:
        self._known, self._salt = tuple(dict.fromkeys(known)), salt

    @cached_property
    def reach(self) -> int:
        """How much text is needed on each side of a cut to recognise a secret that lies across it."""
        return _CONTEXT_CHARS + max((len(secret.value) for secret in self._known), default=0)

    def for_file(self, path: str, file: Decoded | None) -> "Secrets":
        """These and the file's own, since a .env file may be newer than the last scan, or beyond it."""
        if file and is_env_file(path) and not is_example(path):
            return Secrets((*in_env_file(file), *self._known), self._salt)
        return self

    def mask(self, text: str, start: int = 0, end: int | None = None) -> str:
        """`text[start:end]` with placeholders. A secret that lies across either cut is replaced whole."""
        end = len(text) if end is None else end
        before = min(start, self.reach)
        text, start, end = text[start - before : end + self.reach], before, end - start + before
        inside = (
            (max(first - start, 0), last - start, placeholder)
            for first, last, placeholder in self.find(text)
            if first < end and last > start
        )
        return spliced(text[start:end], inside)

    def mask_known(self, text: str) -> str:
        """Mask what a person wrote. A password that is in no file yet stays, so that an agent can write it to one."""
        return spliced(text, self.find(text, in_any_url=False))

    def find(self, text: str, *, in_any_url: bool = True) -> list[Replacement]:
        """Each secret's place and placeholder, in order. Secrets that overlap become one."""
        found: list[tuple[int, int, str]] = []
        for secret in self._known:
            if (place := text.find(secret.value)) >= 0 and secret.pattern:
                found += ((*match.span(1), secret.name) for match in re.finditer(secret.pattern, text))
                continue
            while place >= 0:
                found.append((place, place + len(secret.value), secret.name))
                place = text.find(secret.value, place + len(secret.value))
        found += url_secrets(text) if in_any_url else ()
        merged: list[tuple[int, int, str]] = []
        for start, end, name in sorted(found, key=lambda span: (span[0], -span[1], not _is_named(text, span))):
            if not merged or start >= merged[-1][1]:
                merged.append((start, end, name))
            elif end > merged[-1][1]:
                merged[-1] = (merged[-1][0], end, merged[-1][2])
        distinct = {(name, text[start:end]) for start, end, name in merged}
        placeholders = {(name, value): self._placeholder(name, value) for name, value in distinct}
        return [(start, end, placeholders[name, text[start:end]]) for start, end, name in merged]

    def refuse_placeholders(self, text: str, *, key_mark: bool = True) -> None:
        """For a command, or other text that would be used with the placeholder in the place of the secret."""
        real = (match for match in _PLACEHOLDER.finditer(text) if self.issued(match[2]))
        if match := next(real, None) or (key_mark and re.search(_KEY_MARK, text)):
            raise invalid(f"Not run: {match[0]} is a placeholder, and not the secret itself. {_USE_THE_VARIABLE}")

    def issued(self, tag: str) -> bool:
        return tag[8:] == self._hash(tag[:8])[:4]

    def _placeholder(self, name: str, value: str) -> str:
        digest, label = self._hash(value)[:8], re.sub(r"[^\w.-]", "_", name[:64])
        return f"[secret:{label}:{digest}{self._hash(digest)[:4]}]"

    def _hash(self, text: str) -> str:
        return hmac.digest(self._salt, text.encode(errors="replace"), "sha256").hex()


NO_SECRETS = Secrets()


def without_placeholders(text: str) -> str:
    return _PLACEHOLDER.sub(" ", text)


class FileSecrets:
    """The secrets in one file as it is now. They are the only ones that a change to that file can restore."""

    def __init__(self, secrets: Secrets, path: str, text: str) -> None:
        self._secrets, self._path, self._text = secrets, path, text
        self.places = secrets.find(text)
        self._values = {placeholder[-13:-1]: text[start:end] for start, end, placeholder in self.places}
        self._literal = set(_LOOK_ALIKE.findall(text))

    def restore(self, given: str) -> str:
        """Text from the model with real values. A placeholder that the file holds as plain text stays as it is."""
        restored: list[Replacement] = []
        for match in _PLACEHOLDER.finditer(given):
            if match[2] in self._values:
                restored.append((*match.span(), self._values[match[2]]))
            elif self._secrets.issued(match[2]) and match[0] not in self._literal:
                raise invalid(
                    f"Nothing was changed: {match[0]} stands for a secret that {self._path} does not hold now. "
                    f"Read the file again, or refer to the variable by its name. {_USE_THE_VARIABLE}"
                )
        if sum(len(value) for _, _, value in restored) > _RESTORED_CHARS:
            raise over_limit(f"The secrets in this text come to more than {_RESTORED_CHARS >> 20} MiB. Use bash.")
        return spliced(given, restored)

    def check(self, after: str) -> None:
        """Refuse new content in which a miscopied placeholder, or "[API key]", has taken the place of a secret."""
        added = [mark for mark in _LOOK_ALIKE.findall(after) if mark not in self._literal]
        more = len(_LOOK_ALIKE.findall(after)) > len(_LOOK_ALIKE.findall(self._text)) if self._literal else added
        values = set(self._values.values())
        loses = (added or more) and any(after.count(value) < self._text.count(value) for value in values)
        if loses or ("[API key]" in added and _KEY_AS_VALUE.search(after)):
            raise invalid(
                f"Nothing was changed: a placeholder would be stored in {self._path} in the place of a secret. "
                f"Read the file again, and copy its placeholders exactly. {_USE_THE_VARIABLE}"
            )


def _is_named(text: str, span: tuple[int, int, str]) -> bool:
    """Whether the name comes just before the value, which decides between two variables that share a value."""
    start, _, name = span
    return name in text[max(start - len(name) - 4, 0) : start]
