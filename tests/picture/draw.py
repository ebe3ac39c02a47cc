"""Run the demo on a pseudo-terminal, and save the busiest moment of its first scene as SVG."""

import os
import sys
from html import escape
from itertools import groupby
from pathlib import Path

import pexpect
import pyte

COLUMNS, LINES = 96, 80
CELL, ROW, MARGIN, TITLE_BAR = 8.4, 20, 18, 30
FONTS = "ui-monospace, SFMono-Regular, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
COLOURS = {"default": "#e6edf3", "cyan": "#56d4dd", "green": "#56d364", "brown": "#e3b341", "red": "#ff7b72"}
FAINT = "#8b949e"
END_OF_FRAME = "\x1b[?7h"


class Screen(pyte.Screen):
    def select_graphic_rendition(self, *attributes, **options):
        """pyte has no faint text, so italics stand for it."""
        super().select_graphic_rendition(*(3 if code == 2 else code for code in attributes), **options)


def record():
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    demo = pexpect.spawn(
        str(Path(sys.executable).with_name("fleetctl")),
        ["demo"],
        env=env | {"TERM": "xterm", "LC_ALL": "C.UTF-8"},
        dimensions=(LINES, COLUMNS),
        encoding="utf-8",
        timeout=None,
    )
    with demo:
        output = demo.read()
    if demo.exitstatus != 0:
        sys.exit(f"the demo failed:\n{output[-2000:]}")
    return output


def busiest(output):
    """The rows of the frame that has both finished and running agents, and the most of them between two tool calls."""
    screen, frames = Screen(COLUMNS, LINES), []
    stream = pyte.Stream(screen)
    for piece in output.partition("✓")[0].split(END_OF_FRAME)[:-1]:
        stream.feed(piece + END_OF_FRAME)
        text = "\n".join(screen.display).rstrip()
        score = sum(f" {state} " in text for state in ("running", "done")), text.count(", after ")
        rows = [[screen.buffer[y][x] for x in range(COLUMNS)] for y in range(text.count("\n") + 1)]
        frames.append((score, rows))
    return max(frames, key=lambda frame: frame[0])[1]


def shapes(row, top):
    """Each word is placed on the grid and each bar or branch is drawn, so no font can shift the columns."""

    def look(cell):
        char = cell[1]
        kind = char.data if char.data in " █░├└│" else "word"
        return kind, FAINT if char.italics else COLOURS[char.fg], char.bold

    for (kind, colour, bold), run in groupby(enumerate(row), look):
        columns, chars = zip(*run, strict=True)
        x, width = MARGIN + columns[0] * CELL, len(chars) * CELL
        if kind == "word":
            weight, text = ' font-weight="bold"' * bold, escape("".join(char.data for char in chars))
            yield f'<text x="{x:.1f}" y="{top + 14}" textLength="{width:.1f}" fill="{colour}"{weight}>{text}</text>'
        elif kind in "█░":
            fill = colour if kind == "█" else "#30363d"
            yield f'<rect x="{x:.1f}" y="{top + 3}" width="{width:.1f}" height="13" fill="{fill}"/>'
        elif kind != " ":
            down, across = ROW // 2 if kind == "└" else ROW, 0 if kind == "│" else 7
            path = f"M{x + CELL / 2:.1f} {top}v{down}M{x + CELL / 2:.1f} {top + ROW // 2}h{across}"
            yield f'<path d="{path}" stroke="{FAINT}" fill="none"/>'


def svg(rows):
    width, height = round(COLUMNS * CELL + 2 * MARGIN), TITLE_BAR + len(rows) * ROW + 2 * MARGIN
    middle = f'x="{width // 2}" y="20" text-anchor="middle"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="{FONTS}" font-size="14" role="img">',
            "<title>The live tree of fleetctl: each agent's state, fuel, steps and spend, under the wallet</title>",
            f'<rect width="{width}" height="{height}" rx="8" fill="#0d1117"/>',
            f'<text {middle} fill="{FAINT}">fleetctl demo</text>',
            f'<path d="M0 {TITLE_BAR}h{width}" stroke="#30363d"/>',
            *(shape for y, row in enumerate(rows) for shape in shapes(row, TITLE_BAR + MARGIN + y * ROW)),
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(svg(busiest(record())), encoding="utf-8")
