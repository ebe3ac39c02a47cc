"""Text files in their own encodings and line ends: decoding them, and changing them so that every other byte stays."""

import codecs
import re
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate, count, islice
from operator import add
from typing import BinaryIO

from msgspec import Struct

from fleetd.protocol.errors import FleetError, invalid

UTF_8 = "utf-8"
BOM = "\ufeff"
UNDECODED = "\ufffd"
HEAD_BYTES = 8000
# The start and the end of a part of a text, and what takes its place.
Replacement = tuple[int, int, str]

_LIKELY = "cp1252"
# UTF-32 comes first, because its little-endian BOM begins with that of UTF-16.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_BOMS = {BOM.encode(name): name for name in _WIDE}
_MULTI_BYTE = ("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949")
_SINGLE_BYTE = (*(f"cp{page}" for page in (866, 874, *range(1250, 1259))), "koi8-r", "iso8859-1", "iso8859-2")
# A few accented letters fit many code pages about equally well, so the likelier encodings get more confidence.
_HEAD_START = dict.fromkeys((_LIKELY, "iso8859-1", *_MULTI_BYTE), 0.04)
_SAMPLE_LINES, _SAMPLE_BYTES = 200, 20_000
_BLOCK_BYTES = 1 << 19
_DECLARATION = re.compile(rb".*(?:coding[:=]|charset=).*")
_CONTROL = re.compile("[\0-\x08\x0e-\x19]")
_ESCAPED = re.compile("[\udc80-\udcff]")


class Decoded(Struct, frozen=True):
    """`text` keeps a BOM as U+FEFF, and has U+FFFD for each byte that is no character. `encoding` names a codec."""

    text: str
    encoding: str
    data: bytes

    def has_stray_bytes(self) -> bool:
        return UNDECODED in self.text and self.data.decode(self.encoding, "ignore") != self.text

    def replaced(self, replacements: list[Replacement]) -> "Decoded":
        """The file after these replacements, which are in order. Text that it cannot hold is refused."""
        text = spliced(self.text, replacements)
        try:
            if self.encoding == UTF_8 and UNDECODED not in self.text:
                return Decoded(text, UTF_8, text.encode())
            if self.text.encode(self.encoding, "replace") == self.data:
                data = text.encode(self.encoding)
            else:
                data = b"".join(self._pieces(replacements))
        except UnicodeEncodeError as error:
            raise self._cannot_hold(error.object[error.start]) from None
        # Some codecs store a look-alike for a character that they lack, and a stray byte can join the text beside it.
        if (stored := _text(data, self.encoding)) != text:
            raise self._cannot_hold(text[shared_start(stored, text) :][:1] or UNDECODED)
        return Decoded(text, self.encoding, data)

    def _pieces(self, replacements: list[Replacement]) -> Iterator[bytes]:
        """For a file that encoding does not give back: it has stray bytes, or a character that has two codes."""
        errors, stray = _errors(self.encoding), self.has_stray_bytes()
        escaped = self.data.decode(self.encoding, errors)
        chars = size = 0

        def bytes_up_to(end: int) -> bytes:
            nonlocal chars, size
            start = size
            chars, size = end, size + len(escaped[chars:end].encode(self.encoding, errors))
            return self.data[start:size]

        for start, end, new in replacements:
            head = shared_start(self.text[start:end], new)
            tail = shared_end(self.text[start + head : end], new[head:])
            yield bytes_up_to(start + head)
            unchanged: dict[str, deque[bytes]] = defaultdict(deque)
            for line in self.text[start + head : end - tail].splitlines(keepends=True):
                unchanged[line].append(bytes_up_to(chars + len(line)))
            for line in new[head : len(new) - tail].splitlines(keepends=True):
                if unchanged.get(line):
                    yield unchanged[line].popleft()
                elif stray and UNDECODED in line:
                    raise self._cannot_hold(UNDECODED)
                else:
                    yield line.encode(self.encoding)
        yield self.data[size:]

    def _cannot_hold(self, character: str) -> FleetError:
        if character == UNDECODED:
            return invalid(
                f"Nothing was changed: {UNDECODED} stands for a byte that is not {self.encoding}, which would be lost. "
                "Use edit on the text before it or after it."
            )
        return invalid(
            f"Nothing was changed: the file is in {self.encoding}, which cannot hold {character!r} "
            f"(U+{ord(character):04X}). Use an escape or another character, or convert the file with iconv in bash."
        )


def decode(data: bytes) -> Decoded | None:
    """A file's text, or None if it is binary."""
    if encoding := _wide_encoding(data):
        return Decoded(_text(data, encoding), encoding, data)
    return None if _has_nul(data) else _decode_narrow(data)


def decode_blocks(file: BinaryIO) -> Iterator[str] | None:
    """The text of a file that is too large to hold, in parts, or None if it is binary."""
    head = file.read(HEAD_BYTES)
    file.seek(0)
    if encoding := _wide_encoding(head):
        return codecs.iterdecode(iter(lambda: file.read(_BLOCK_BYTES), b""), encoding, "replace")
    return None if _has_nul(head) else _narrow_blocks(file)


def is_binary(head: bytes) -> bool:
    """What `decode` will find, from a file's first `HEAD_BYTES`."""
    return _has_nul(head) and not _wide_encoding(head)


def spellings(character: str) -> set[bytes]:
    """The bytes that can stand for a character in a file that is not UTF-16 or UTF-32."""
    found = set()
    for encoding in (UTF_8, *_MULTI_BYTE, *_SINGLE_BYTE):
        with suppress(UnicodeEncodeError):
            found.add(character.encode(encoding))
    # Some characters have two codes. A few codes stand for a letter and its accent, and then each gets one byte.
    for encoding in _MULTI_BYTE:
        codes, table = _code_table(encoding)
        for match in re.finditer(re.escape(character), table):
            start = table.rfind("\n", 0, match.start()) + 1
            text, code = table[start : table.index("\n", start)], codes[table.count("\n", 0, start)]
            if UNDECODED not in text:
                found.add(code if len(text) == 1 else code[match.start() - start :][:1])
    return found


@cache
def _code_table(encoding: str) -> tuple[list[bytes], str]:
    """The codes of two and three bytes, and a line of text for each."""
    firsts = [first for byte in range(0x81, 0xFF) if not (first := bytes([byte])).decode(encoding, "ignore")]
    firsts += [b"\x8f" + first for first in firsts] if encoding.startswith("euc") else []
    lasts = [bytes([byte]) for byte in range(0x40, 0xFF)]
    codes = [first + last for first in firsts for last in lasts]
    return codes, b"\n".join((*codes, b"\n" * 4)).decode(encoding, "replace")


def spliced(text: str, replacements: Iterable[Replacement]) -> str:
    parts: list[str] = []
    done = 0
    for start, end, new in replacements:
        parts += (text[done:start], new)
        done = end
    return "".join((*parts, text[done:]))


def shared_start(one: Sequence[str], other: Sequence[str]) -> int:
    """The length of the start that two texts, or two lists of lines, have in common."""
    return _run_length(lambda a, b: one[a:b] == other[a:b], min(len(one), len(other)))


def shared_end(one: Sequence[str], other: Sequence[str]) -> int:
    return _run_length(lambda a, b: one[-b : -a or None] == other[-b : -a or None], min(len(one), len(other)))


def _run_length(is_same: Callable[[int, int], bool], most: int) -> int:
    """It compares whole stretches, which is many times faster than one character after another."""
    done, step = 0, 1 << 16
    while step:
        if done + step <= most and is_same(done, done + step):
            done += step
        else:
            step //= 2
    return done


def _narrow_blocks(file: BinaryIO) -> Iterator[str]:
    found = None
    while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
        decoded = _decode_narrow(block, found)
        found = found if decoded.encoding == UTF_8 else decoded.encoding
        yield decoded.text


def _decode_narrow(data: bytes, found: str | None = None) -> Decoded:
    try:
        return Decoded(data.decode(), UTF_8, data)
    except UnicodeDecodeError:
        encoding = UTF_8 if _is_mostly_utf_8(data) else found or _code_page(data)
        return Decoded(_text(data, encoding), encoding, data)


def _is_mostly_utf_8(data: bytes) -> bool:
    """Other encodings seldom form a UTF-8 character by chance, so they have more stray bytes than characters."""
    valid = data.decode(errors="ignore")
    characters, stray = len(valid) - len(valid.encode("ascii", "ignore")), len(data) - len(valid.encode())
    return characters > stray or characters == stray == 1 or valid.startswith(BOM)


def _code_page(data: bytes) -> str:
    # Source code is nearly all ASCII, which would drown the few lines that tell encodings apart.
    lines = islice((line for line in data.split(b"\n") if not line.isascii()), _SAMPLE_LINES)
    sample = b"\n".join((*_DECLARATION.findall(data[:300]), *lines, b""))
    found = _detect(sample, (*_MULTI_BYTE, *_SINGLE_BYTE))
    # Latin-1 is a candidate only because it accepts the five bytes that Windows-1252 leaves undefined.
    return _LIKELY if found in (None, "iso8859-1") else found


def _wide_encoding(data: bytes) -> str | None:
    head = data[:1000]
    found = next((name for bom, name in _BOMS.items() if head.startswith(bom)), None)
    # UTF-16 has many NULs but never three in a row. Few binary files pass this, so they cost no detection.
    if found is None and b"\0\0\0" not in head and head.count(0) > len(head) // 10:
        found = _detect(head, _WIDE)
        if found and not re.search("[ -~]{2}", head.decode(found, "replace")):
            return None  # A table of small numbers has the same NULs as text.
    return found if found and not _CONTROL.search(head.decode(found, "replace")) else None


def _detect(sample: bytes, candidates: tuple[str, ...]) -> str | None:
    import chardet  # It takes 0.1 s to load, and most projects never need it.

    ranked = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=_SAMPLE_BYTES,
        prefer_superset=False,
        compat_names=False,
        include_encodings=candidates,
        no_match_encoding=None,
    )
    return max(ranked, key=lambda guess: guess["confidence"] + _HEAD_START.get(guess["encoding"] or "", 0))["encoding"]


def _has_nul(data: bytes) -> bool:
    return data.find(b"\0", 0, HEAD_BYTES) >= 0


def _text(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return _ESCAPED.sub(UNDECODED, data.decode(encoding, _errors(encoding)))


def _errors(encoding: str) -> str:
    """The error handler with which undecodable bytes take the same room when they are encoded again."""
    return "replace" if encoding in _WIDE else "surrogateescape"


def plain(text: str) -> str:
    return text.replace("\r\n", "\n") if "\r" in text else text


def ending_like(old: str, new: str, otherwise: str = "\n") -> str:
    """`new`, where a line that was in `old` ends as it did there, and another ends like the line before it."""
    if "\r" not in old and otherwise == "\n":
        return new
    crlf, lf = old.count("\r\n"), old.count("\n")
    if not crlf and (lf or otherwise == "\n"):
        return new
    if crlf == lf:
        return plain(new).replace("\n", "\r\n")
    before = [(line.removesuffix("\r"), "\r\n" if line.endswith("\r") else "\n") for line in old.split("\n")[:-1]]
    *lines, unended = plain(new).split("\n")
    if len(lines) == len(before):
        return "".join(line + end for line, (_, end) in zip(lines, before, strict=True)) + unended
    tail = [unended]
    while lines and len(before) > 1 and lines[-1] == before[-1][0]:
        tail.append(lines.pop() + before.pop()[1])
    ends: dict[str, deque[str]] = defaultdict(deque)
    for line, end in before:
        ends[line].append(end)
    head, end = [], before[0][1]
    for line in lines:
        end = ends[line].popleft() if ends.get(line) else end
        head.append(line + end)
    return "".join((*head, *reversed(tail)))


def replacements(text: str, old: str, new: str) -> Iterator[Replacement]:
    """Each place of `old`, which is plain and matches either line end, and `new` with the line ends of that place."""
    flat = plain(text)
    # Where in `flat` a CR was dropped, so that a place in it can be found again in `text`.
    lengths = map(len, text.split("\r\n")[:-1] if len(flat) < len(text) else ())
    dropped = list(map(add, accumulate(lengths), count()))
    line_end, last_line_end = -1, text.rfind("\n")
    found = flat.find(old)
    while found >= 0:
        start, end, put = found, found + len(old), new
        if dropped:
            start, end = start + bisect_left(dropped, start), end + bisect_left(dropped, end)
            if line_end < min(start, last_line_end):
                line_end = text.find("\n", min(start, last_line_end))
            put = ending_like(text[start:end], new, "\r\n" if text.endswith("\r", 0, line_end) else "\n")
        yield start, end, put
        found = flat.find(old, found + len(old))
