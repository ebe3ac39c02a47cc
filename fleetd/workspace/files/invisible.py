"""Texts that look the same and are not: finding one by the other, and saying how they differ."""

import unicodedata
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice

_SPACES = [0xA0, 0x1680, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000]
# The soft hyphen, zero-width characters, marks of direction, variation selectors and the BOM.
_NO_WIDTH = [
    0xAD, 0x34F, 0x61C, 0x180E, *range(0x200B, 0x2010), *range(0x202A, 0x202F), *range(0x2060, 0x2070),
    *range(0xFE00, 0xFE10), 0xFEFF,
]  # fmt: skip
_PLAIN = {
    **dict.fromkeys(_SPACES, " "),
    **dict.fromkeys(_NO_WIDTH, ""),
    **dict.fromkeys((0x2018, 0x2019), "'"),
    **dict.fromkeys((0x201C, 0x201D), '"'),
    **dict.fromkeys((0x2010, 0x2011), "-"),
}
_LONGEST_DECOMPOSITION = 4
_FIRST_IDEOGRAPHIC = "\u2e80"  # From here on, scripts put no spaces between words.
_DIFFERENCES_SHOWN = 5
_WORD_CHARS = 60


def folded(text: str) -> str:
    """The form that all look-alikes of a text share. Its length is the sum of its characters' folded lengths."""
    return text if text.isascii() else unicodedata.normalize("NFD", text.translate(_PLAIN))


def look_alikes(text: str, wanted: str) -> Iterator[tuple[int, str]]:
    """The start and the spelling of each part of `text` that looks like `wanted`."""
    flat, key = folded(text), folded(wanted)
    start, reached, found = 0, 0, flat.find(key) if key else -1
    while found >= 0:
        start, passed = _advance(text, start, found - reached)
        reached += passed
        end, _ = _advance(text, start, len(key))
        following = flat[found + len(key) : found + len(key) + 1]
        # Folding puts accents in a fixed order, so a part of the folded text need not be the same part of the text.
        is_same = reached == found and folded(text[start:end]) == key
        # "cafe" is the start of a folded "café", but does not look like it.
        if is_same and not (following and _continues(following)):
            first = start
            while folded(wanted[0]) and not folded(text[first]):
                first += 1
            while not folded(wanted[-1]) and end < len(text) and not folded(text[end]):
                end += 1
            yield first, text[first:end]
        found = flat.find(key, found + 1)


def respelled(old: str, actual: str, new: str) -> str:
    """`new`, with the characters of `actual` wherever it repeats `old`. `actual` is a look-alike of `old`."""
    return "".join(_merged(_words(old), _words(actual), _words(new)))


def difference(given: str, actual: str) -> str:
    """A phrase that gives the words in which two look-alikes differ, with escapes for what cannot be seen."""
    pairs = dict.fromkeys(pair for pair in zip(_words(given), _words(actual), strict=False) if pair[0] != pair[1])
    shown = (f"{_spelled(real, mine)} for your {_spelled(mine, real)}" for mine, real in pairs)
    return ", ".join(islice(shown, _DIFFERENCES_SHOWN)) + ", and more" * (len(pairs) > _DIFFERENCES_SHOWN)


def _spelled(word: str, other: str) -> str:
    unusual = next((each for each in word if not each.isascii() and each not in other), None)
    name = f" (U+{ord(unusual):04X} {unicodedata.name(unusual, 'unnamed').lower()})" if unusual else ""
    return ascii(word[:_WORD_CHARS]) + name


def _advance(text: str, start: int, count: int) -> tuple[int, int]:
    """Go on until `count` folded characters are passed. Returns the place, and how many were really passed."""
    passed = 0
    while passed < count and start < len(text):
        step = max((count - passed) // _LONGEST_DECOMPOSITION, 1)
        passed += len(folded(text[start : start + step]))
        start += step
    return start, passed


def _continues(character: str) -> bool:
    """Whether it is drawn as a part of the character before it, like an accent or the vowel of a Korean syllable."""
    return unicodedata.category(character).startswith("M") or "\u1160" <= character <= "\u11ff"


def _words(text: str) -> list[str]:
    """Words and single other characters, cut so that look-alikes have the same number. The first may be empty."""
    starts, in_word = [0], False
    for place, character in enumerate(text):
        if (base := folded(character)[:1]) and not _continues(base):
            was_in_word, in_word = in_word, base.isalnum() and base < _FIRST_IDEOGRAPHIC
            if not (was_in_word and in_word):
                starts.append(place)
    return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]


def _merged(old: list[str], actual: list[str], new: list[str]) -> Iterator[str]:
    tail = 0
    while tail < min(len(old), len(new)) and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    matcher = SequenceMatcher(str.isspace, old[: len(old) - tail], new[: len(new) - tail])
    for kind, start, end, new_start, new_end in matcher.get_opcodes():
        if kind == "equal":
            yield from actual[start:end]
        elif kind == "replace" and end - start < len(old):
            # In a long text the matcher passes over the commonest words. In this shorter part it may find them.
            yield from _merged(old[start:end], actual[start:end], new[new_start:new_end])
        else:
            yield from new[new_start:new_end]
    yield from actual[len(old) - tail :]
