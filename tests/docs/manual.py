"""The pages of the manual, and what is in them: code blocks, `fleetctl` commands, links and headings."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
_SUBSTITUTION = re.compile(r"\$\(([^()]*)\)")


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return [code for named, code in _BLOCK.findall(text_of(page)) if named == language]


def prose(page):
    return _BLOCK.sub("", text_of(page))


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def table(page, first_heading):
    """The body of each table whose first column has this heading, as rows of cells."""
    bodies = re.findall(rf"^\| {first_heading} \|.*\n\|[-:| ]+\n((?:\|.*\n)+)", prose(page), re.MULTILINE)
    return [[cell.strip(" `") for cell in row.split("|")[1:-1]] for body in bodies for row in body.splitlines()]


def fleetctl_commands(script):
    """The arguments of each `fleetctl` in a shell script, also in a pipeline, in `$(...)` or in a quoted command."""
    for line in script.replace("\\\n", "").splitlines():
        while inner := _SUBSTITUTION.search(line):
            yield from fleetctl_commands(inner[1])
            line = line.replace(inner[0], "substituted")
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = iter(lexer)
        for word in words:
            if word == "fleetctl":
                yield list(takewhile(lambda word: word.strip("();<>|&"), words))
            elif word.startswith("fleetctl "):
                yield from fleetctl_commands(word)
