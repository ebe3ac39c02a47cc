"""The owner's allow rules: commands that need no approval.

A rule only ever matches one simple command made of literal words. Anything that bash would expand, redirect or
chain is outside that grammar, so it matches nothing and goes to the owner.
"""

import re
import shlex
from collections.abc import Sequence

from msgspec import Struct

LONGEST_COMMAND = 10_000

_WORD = r"""(?:[A-Za-z0-9_@%+=:,./^-]|'[^']*'|"[^"$`\\!]*")+"""
_SIMPLE_COMMAND = re.compile(rf"[A-Za-z0-9_./][A-Za-z0-9_./+-]*(?: +{_WORD})*")

# bash's keywords, and the builtins that run or evaluate their arguments.
_SHELL_WORDS = frozenset((
    "case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for", "function", "if", "in", "select", "then",
    "time", "until", "while",
    ".", "builtin", "command", "compgen", "declare", "enable", "eval", "exec", "export", "fc", "getopts", "jobs", "let",
    "local", "mapfile", "printf", "read", "readarray", "readonly", "source", "test", "trap", "typeset", "unset", "wait",
))  # fmt: skip


class Rule(Struct, frozen=True):
    """The words that a command must start with, and whether more may follow."""

    words: tuple[str, ...]
    open_ended: bool


def parse_rule(text: str) -> Rule:
    """`git fetch` allows exactly that. `npm install *` also allows any further arguments. Raises ValueError."""
    written = text.strip()
    fixed = written.removesuffix(" *")
    words = _words(fixed)
    if words is None:
        raise ValueError(f"the rule {text[:80]!r} {_fault(fixed)}")
    if words[0] in _SHELL_WORDS:
        raise ValueError(f"the rule {text[:80]!r} starts with {words[0]!r}, which can run any command: name a program")
    return Rule(words, open_ended=fixed != written)


def allows(rules: Sequence[Rule], command: str) -> bool:
    words = _words(command) if rules else None
    return words is not None and any(
        (words[: len(rule.words)] if rule.open_ended else words) == rule.words for rule in rules
    )


def _words(command: str) -> tuple[str, ...] | None:
    """The arguments that bash would run, if they can be read off the text."""
    line = command.strip(" \n")
    if len(line) > LONGEST_COMMAND or not line.isprintable() or not _SIMPLE_COMMAND.fullmatch(line):
        return None
    return tuple(shlex.split(line))


def _fault(fixed: str) -> str:
    if fixed in ("", "*"):
        return "names no program: write one, as in 'npm install *'"
    if "*" in fixed:
        return "has a * that is not its last word: write it last and apart, as in 'npm install *'"
    return "is not one plain command: leave out operators, redirections, variables, ~ and globs, and close each quote"
