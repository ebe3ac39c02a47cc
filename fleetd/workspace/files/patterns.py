"""What a Python regular expression needs in order to match, and how to say it to ripgrep.

The two read many patterns differently, so ripgrep never gets the pattern as it was written. Python is asked which
ASCII characters each part matches, and the parts are written out again in a form that has only one meaning.
"""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import groupby

from msgspec import Struct

_TOKEN = re.compile(
    r"""(?P<ignored>\(\?\#(?:\\.|[^)\\])*\)|\(\?[aiLmsux]+\))
      | (?P<repeat>(?:[*+?]|\{(?:[0-9]+|[0-9]*,[0-9]*)\})[?+]?)
      | (?P<reference>\\(?![0-7]{3})[1-9][0-9]?|\(\?P=[^)]+\))
      | (?P<group>\((?:\?(?:P<[^>]+>|<?[=!]|>|(?P<on>[aiLmsux]*)(?:-(?P<off>[imsx]+))?:|\())?)
      | (?P<position>[$^]|\\[AbBzZ])
      | (?P<end>[|)])
      | \[\^?\]?(?:\\.|[^\]\\])*\]
      | \\(?:x..|u.{4}|U.{8}|N\{[^}]*\}|0[0-7]{0,2}|[0-7]{3}|.)
      | .""",
    re.VERBOSE | re.DOTALL,
)
_SPACING = re.compile(r"(?:[ \t\n\r\v\f]|#(?:\\.|[^\n\\])*)*", re.DOTALL)
_OPTIONAL = re.compile(r"[*?]|\{0*[,}]")
# The usual engine of ripgrep 13 misses the start of a line that comes straight after another test of the position.
_TRIPS_RIPGREP_13 = re.compile(r"(?:\\[bB]|\$)[^\0]*+\0.*?(?:\^|\\A)")
_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
_ASCII = "".join(map(chr, range(128)))
_MOST_LITERALS = 200
_LONG_ENOUGH = 12


class Literal(Struct, frozen=True):
    """Text within a match. `before` and `after` are expressions like `Pattern.on_ascii`, for the rest of the match."""

    before: str
    letters: tuple[str, ...]  # for each place, the characters that may stand there: one, or a letter in each case
    after: str


class Pattern(Struct, frozen=True):
    """`on_ascii` is an expression for ripgrep that matches ASCII text exactly where the Python one does.

    Every match holds one of the `literals`, if there are any. A pattern that `backtracks` needs ripgrep's PCRE2 engine.
    """

    on_ascii: str
    literals: tuple[Literal, ...]
    backtracks: bool


class _Part(Struct):
    source: str
    letters: str = ""  # if it is one literal character
    branches: "list[list[_Part]]" = []  # if it is a group that each match passes through
    again: str = ""  # what may follow the first pass through it


class _UnsupportedError(Exception):
    pass


@lru_cache(maxsize=64)
def analyse(expression: re.Pattern[str], multiline: bool) -> Pattern | None:
    """None stands for a pattern with a conditional group, or one that is nested too deeply."""
    parser = _Parser(expression, multiline)
    try:
        branches = parser.branches(expression.flags)
        # Before Python 3.14, `\B` does not match an empty line, so `(?!\B)` does.
        empty_line = "|^$" * bool(parser.backtracks and not multiline and expression.search(""))
        return Pattern(_either(branches) + empty_line, tuple(_literals(branches)), parser.backtracks)
    except (_UnsupportedError, RecursionError):
        return None


def one_of(codes: Iterable[int]) -> str:
    """An expression for any one of these bytes, which are in order."""
    runs = [[code for _, code in run] for _, run in groupby(enumerate(codes), lambda pair: pair[1] - pair[0])]
    inside = "".join(f"\\x{run[0]:02x}" + f"-\\x{run[-1]:02x}" * (len(run) > 1) for run in runs)
    return inside if len(runs) == len(runs[0]) == 1 else f"[{inside}]"


class _Parser:
    """It reads only patterns that Python has compiled, so it looks for no errors."""

    def __init__(self, expression: re.Pattern[str], multiline: bool) -> None:
        self._expression, self._multiline = expression, multiline
        self._place = 0
        self.backtracks = False

    def branches(self, flags: int) -> list[list[_Part]]:
        """The alternatives up to the end of the present group."""
        text, found = self._expression.pattern, [list[_Part]()]
        while True:
            if flags & re.VERBOSE and (spacing := _SPACING.match(text, self._place)):
                self._place = spacing.end()
            if not (token := _TOKEN.match(text, self._place)):
                break
            self._place = token.end()
            if token[0] == ")":
                break
            if token[0] == "|":
                found.append([])
            elif token["repeat"]:
                found[-1].append(self._repeated(found[-1].pop(), token[0]))
            elif token["group"]:
                found[-1].append(self._group(token, flags))
            elif token["reference"]:
                found[-1].append(self._reference(token[0], flags))
            elif token["position"]:
                found[-1].append(self._position(token[0], flags))
            elif not token["ignored"]:
                found[-1].append(_character(token[0], flags & ~re.VERBOSE, self._multiline))
        self.backtracks |= any(_TRIPS_RIPGREP_13.search("\0".join(part.source for part in parts)) for parts in found)
        return found

    def _repeated(self, part: _Part, repeat: str) -> _Part:
        self.backtracks |= len(repeat) > 1 and repeat.endswith("+")
        self.backtracks |= bool(_TRIPS_RIPGREP_13.search(f"{part.source}\0{part.source}"))
        source = f"(?:{part.source}){repeat.replace('{,', '{0,')}"
        return _Part(source) if _OPTIONAL.match(repeat) else _Part(source, "", [[part]], f"(?:{part.source})*")

    def _group(self, token: re.Match[str], flags: int) -> _Part:
        opening, on, off = token[0], token["on"] or "", token["off"] or ""
        if opening == "(?(":
            raise _UnsupportedError
        flags = flags & ~(re.ASCII | re.UNICODE) if {"a", "u"} & set(on) else flags
        flags = (flags | sum(_FLAGS.get(name, 0) for name in set(on))) & ~sum(_FLAGS[name] for name in set(off))
        branches = self.branches(flags)
        if opening in ("(?=", "(?!", "(?<=", "(?<!", "(?>"):
            self.backtracks = True
            return _Part(f"{opening}{_either(branches)})", "", branches if opening == "(?>" else [])
        return _Part(f"{'(?:' if opening.endswith(':') else '('}{_either(branches)})", "", branches)

    def _reference(self, token: str, flags: int) -> _Part:
        self.backtracks = True
        number = self._expression.groupindex[token[4:-1]] if token.startswith("(") else token[1:]
        return _Part(f"(?{'i' if flags & re.IGNORECASE else ''}:\\g{{{number}}})")

    def _position(self, token: str, flags: int) -> _Part:
        if token in (r"\b", r"\B"):
            return _Part(token)
        if not self._multiline or (token in "^$" and flags & re.MULTILINE):
            return _Part("^" if token in ("^", r"\A") else "$")
        if token == "$":
            raise _UnsupportedError
        return _Part(r"\A" if token in ("^", r"\A") else r"\z")


@lru_cache(maxsize=1024)
def _character(token: str, flags: int, multiline: bool) -> _Part:
    plain = token[-1] if len(token) == 2 and token[0] == "\\" and not token[1].isalnum() else ""
    plain = token if len(token) == 1 and token != "." else plain
    if plain.isascii() and plain:
        # Python would also take the Turkish dotted and dotless i, the long s and the Kelvin sign for ASCII letters.
        letters = "".join(sorted({plain.upper(), plain.lower()})) if flags & re.IGNORECASE else plain
    elif plain and flags & re.IGNORECASE and plain.upper() + plain.lower() != plain * 2:
        letters = "".join(re.findall(token, _cased_characters(), flags))
    else:
        letters = plain
    in_ascii = re.findall(token, _ASCII, flags) if not letters else filter(str.isascii, letters)
    codes = [ord(each) for each in in_ascii if multiline or each != "\n"]
    # A byte that ASCII text never has stands for a part that cannot match there.
    return _Part(one_of(codes or [0xFF]), "" if plain in "\0\n\r\ufffd" else letters)


@cache
def _cased_characters() -> str:
    return "".join(each for each in map(chr, range(0x1F000)) if each.upper() != each.lower())


def _either(branches: list[list[_Part]]) -> str:
    return "|".join(map(_joined, branches))


def _joined(parts: list[_Part]) -> str:
    return "".join(part.source for part in parts)


def _literals(branches: list[list[_Part]]) -> list[Literal]:
    found = [_best_literals(parts) for parts in branches]
    return [each for some in found for each in some] if all(found) and sum(map(len, found)) <= _MOST_LITERALS else []


def _best_literals(parts: list[_Part]) -> list[Literal]:
    """Of the runs of plain characters and the groups in one alternative, the one whose shortest text is the longest."""
    best, best_score, start = list[Literal](), 0.0, 0
    for is_plain, members in groupby(parts, lambda part: bool(part.letters)):
        run = list(members)
        for stretch in [run] if is_plain else ([part] for part in run):
            end, first = start + len(stretch), stretch[0]
            letters = tuple(part.letters for part in stretch)
            inside = [Literal("", letters, "")] if is_plain else _literals(first.branches)
            score = min((min(len(each.letters), _LONG_ENOUGH) for each in inside), default=0) - len(inside) / 1000
            if score > best_score:
                before, after = _joined(parts[:start]), first.again + _joined(parts[end:])
                best, best_score = [Literal(before + x.before, x.letters, x.after + after) for x in inside], score
            start = end
    return best
