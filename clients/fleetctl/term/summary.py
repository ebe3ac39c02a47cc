"""What passed, what was merged, what failed and why, and what each cost."""

from __future__ import annotations

from collections import Counter
from itertools import takewhile
from typing import TYPE_CHECKING

from fleetctl.term import layout, sanitise, wording
from fleetctl.term.changes import checks_changed
from fleetctl.term.screen import GREEN, RED, YELLOW, Screen
from fleetd.protocol.figures import plural

if TYPE_CHECKING:
    from fleetd.protocol.agents import Agent

_MERGED_SHOWN = 15
_TASK_CELLS, _WHY_CELLS = 40, 230
_COLUMNS = ("ID", "TASK", "OUTCOME", "COST", "MERGED")


def of_one(agent: Agent, on: Screen) -> list[str]:
    rows = []
    if (check := agent.check) and check.passed is not None:
        word, colour = ("passed", GREEN) if check.passed else ("failed", RED)
        runs = f" (run {check.runs} times)" * (check.runs > 1)
        rows.append(f"{on.paint(colour, f'check {word}:')} {sanitise.one_line(check.command)}{runs}")
    if agent.merge and agent.merge.merged:
        commit = f", as commit {agent.merge.commit[:8]}" if agent.merge.commit else ""
        rows.append(f"{on.paint(GREEN, 'merged')} into {sanitise.exact(agent.merge.folder)}{commit}")
    elif agent.discarded:
        rows.append(f"not merged. `fleetctl diff {agent.id}` shows its work, and `fleetctl merge {agent.id}` takes it")
    return rows


def of_workers(workers: list[Agent], on: Screen, *, whole: bool = False) -> list[str]:
    """What needs the person's attention comes last, where the eye lands."""
    fine = [worker for worker in workers if worker.outcome == "done" and not _checks_changed(worker)]
    left_out = 0 if whole else max(len(fine) - _MERGED_SHOWN, 0)
    ids = {worker.id for worker in fine}
    others = sorted((worker for worker in workers if worker.id not in ids), key=lambda worker: worker.outcome != "done")
    # The lines of a batch follow the same opening words, which say nothing about any one of them.
    columns = zip(*(worker.task.split() for worker in workers), strict=False)
    shared = len(list(takewhile(lambda words: len(set(words)) == 1, columns))) if workers[1:] else 0
    shown = [*fine[left_out:], *others]
    rows: list[list[layout.Cell]] = [
        [
            worker.id,
            layout.clip(sanitise.one_line(" ".join(worker.task.split()[shared:]) or worker.name), _TASK_CELLS),
            _outcome(worker),
            wording.amount(worker.subtree_spent.usd, worker.subtree_spent.tokens),
            _arrived(worker),
        ]
        for worker in shown
    ]
    header, *lines = layout.table(_COLUMNS, rows, right=["COST"], flexible="TASK", on=on).split("\n")
    table = [header]
    for worker, line in zip(shown, lines, strict=True):
        table.append(line)
        if why := sanitise.one_line(worker.error or "".join(checks_changed(_checks_changed(worker)))):
            table += [f"  {row}" for row in layout.wrap(layout.clip(why, _WHY_CELLS), (on.width or _WHY_CELLS) - 2)]
    if left_out:
        table.insert(1, on.dim(f"and {left_out:,} more that are done: `fleetctl summary {workers[0].parent} --all`"))
    counts = Counter(_outcome(worker)[0] for worker in workers)
    table.append(", ".join(f"{count:,} {word}" for word, count in counts.most_common()))
    if any(worker.discarded for worker in workers):
        table.append(on.dim("`fleetctl diff ID` shows unmerged work, and `fleetctl merge ID` takes it"))
    return table


def _checks_changed(worker: Agent) -> list[str]:
    return worker.merge.checks_changed if worker.merge and worker.merge.merged else []


def _outcome(worker: Agent) -> tuple[str, str]:
    if worker.merge and worker.merge.merged and worker.outcome == "done":
        return "merged", YELLOW if _checks_changed(worker) else GREEN
    return ("passed", GREEN) if worker.outcome == "done" and worker.check else wording.state(worker)


def _arrived(worker: Agent) -> str:
    if not (worker.merge and worker.merge.merged):
        return ""
    return ", ".join(filter(None, [plural(worker.merge.files, "file"), (worker.merge.commit or "")[:8]]))
