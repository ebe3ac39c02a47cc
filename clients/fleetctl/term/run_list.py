"""Runs as a list: when and where each was started, what it was asked, how it ended and what it cost."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fleetctl.term import layout, sanitise, wording
from fleetctl.term.layout import cells, clip, clip_start
from fleetctl.term.screen import BOLD, DIM, GREEN, PLAIN, RED, YELLOW, Screen
from fleetd.protocol.figures import dollars

if TYPE_CHECKING:
    from fleetd.protocol.agents import Agent, Match

_FACTS = ("ID", "WHEN", "STATE", "CHECK", "COST")
_ONE_ROW_FROM, _FOLDER_COLUMN_FROM = 120, 70
_FOLDER_CELLS = 28
_INDENT = "  "


def rows_per_run(width: int, *, with_matches: bool) -> int:
    return 1 + (width < _ONE_ROW_FROM) + with_matches


def run_rows(listed: Sequence[tuple[Agent, str]], on: Screen, width: int, now: float) -> list[str]:
    """Each agent comes with the lines that draw its place in a tree. In a narrow window, its task gets a second row."""
    has_folders, is_wide = width >= _FOLDER_COLUMN_FROM, width >= _ONE_ROW_FROM
    grid = [_facts(agent, now) for agent, _ in listed]
    columns = [title for title in _FACTS if title != "CHECK" or any(agent.check for agent, _ in listed)]
    used = sum(max(len(title), *(cells(row[title][0]) for row in grid)) + 2 for title in columns)
    for row, (agent, branches) in zip(grid, listed, strict=True):
        room = _FOLDER_CELLS if is_wide else max(width - used, 8)
        row["FOLDER"] = ("" if branches else clip_start(folder(agent), room), PLAIN)
        row["TASK"] = (branches + _subject(agent, branches), PLAIN)
    columns += ["FOLDER"] * has_folders + ["TASK"] * is_wide
    table = [[row[title] for title in columns] for row in grid]
    header, *lines = layout.table(columns, table, right=["COST"], spare=["CHECK"], on=on, room=width).split("\n")
    rows = [header]
    for line, row, (agent, branches) in zip(lines, grid, listed, strict=True):
        rows.append(line)
        if not is_wide:
            place = "" if has_folders or branches else clip(os.path.basename(folder(agent)) or "/", width // 4) + "  "
            rows.append(_INDENT + on.dim(place) + clip(row["TASK"][0], width - len(_INDENT) - cells(place)))
        if agent.match:
            rows.append(match_row(agent, agent.match, on, width))
    return rows


def _facts(agent: Agent, now: float) -> dict[str, tuple[str, str]]:
    usd = agent.subtree_spent.usd
    cost = dollars(round(usd, 2)) if usd >= 0.005 else "<$0.01" if usd else "-"
    values = ((agent.id, BOLD), (when(agent.created, now), PLAIN), wording.state(agent), check(agent), (cost, PLAIN))
    return dict(zip(_FACTS, values, strict=True))


def when(moment: float, now: float) -> str:
    """The local time, with as much of the date as is needed."""
    local = time.localtime(moment)
    if local[:3] == time.localtime(now)[:3]:
        return time.strftime("today  %H:%M", local)
    return time.strftime("%b %d %H:%M" if 0 < now - moment < 300 * 86_400 else "%Y-%m-%d", local)


def check(agent: Agent) -> tuple[str, str]:
    passed = agent.check.passed if agent.check else None
    return ("-", DIM) if passed is None else ("passed", GREEN) if passed else ("failed", RED)


def folder(agent: Agent) -> str:
    path, home = agent.folder or agent.cwd, os.path.expanduser("~").rstrip("/")
    return sanitise.exact("~" + path.removeprefix(home) if home and f"{path}/".startswith(f"{home}/") else path)


def _subject(agent: Agent, branches: str) -> str:
    """The task. A trunk's name is left out if it only repeats words of the task, as a default name does."""
    task = agent.task or ""
    is_default = agent.name == agent.kind or all(word in task.lower() for word in agent.name.split("-"))
    name = "" if is_default and not branches else f"{agent.name}: "
    kind = "" if agent.kind == "worker" or (agent.kind == "guest" and task) else f"({agent.kind}) "
    return sanitise.one_line(kind + name + task).removesuffix(":")


def match_row(listed: Agent, match: Match, on: Screen, width: int | None) -> str:
    """What a search found, with as much of the text around it as fits. It names the agent, if that is another."""
    start = f"{_INDENT}> " + (f"{match.agent}: " if match.agent != listed.id else "")
    before, text, after = (sanitise.one_line(f"|{part}|")[1:-1] for part in (match.before, match.text, match.after))
    if width is not None:
        text = clip(text, width - len(start))
        room = width - len(start) - cells(text)
        before = clip_start(before, max(room // 3, room - cells(after))) if room > 5 else ""
        after = clip(after, room - cells(before)) if room > 5 else ""
    return on.dim(start + before) + on.paint(YELLOW, text) + on.dim(after)
