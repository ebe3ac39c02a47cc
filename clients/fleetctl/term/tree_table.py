"""Agents as a table that fits a given size, with a bar for each tree's wallet."""

from collections import Counter
from collections.abc import Iterable, Mapping

from fleetctl.term import layout, sanitise, wording
from fleetctl.term.layout import Cell, cells, clip
from fleetctl.term.screen import CYAN, DIM, PLAIN, YELLOW, Screen
from fleetd.protocol.agents import Agent, Kind, Outcome, Spend, State, WaitingFor
from fleetd.protocol.figures import dollars, plural
from fleetd_client.state import Wallet

_COLUMNS = ("ID", "AGENT", "STATE", "FUEL", "STEPS", "TOKENS", "SPENT", "DOING")
_FIGURES = _COLUMNS[3:7]
_NARROW, _WIDE = 56, 99
_BAR = 20
_PREVIEW_CHARS = 300
_NEEDS_YOU, _IN_TROUBLE, _AT_WORK, _MORE_TROUBLE, _WAITING, _QUEUED, _OVER = range(7)


def tree_table(
    agents: Mapping[str, Agent], wallets: Mapping[str, Wallet], on: Screen, width: int, height: int, *,
    ids: bool = False, elapsed: str = "",
) -> list[str]:  # fmt: skip
    """Each row shows what that agent alone has spent, so the rows add up to the total in the wallet's bar."""
    trees = {agent.tree for agent in agents.values()}
    fits = len(agents) + len(trees) + 1 <= height
    chosen = set(agents) if fits else _choose(agents, max(height - 2, 2))
    order = _in_order([agent for agent in agents.values() if agent.id in chosen])
    live = (agent for agent in agents.values() if agent.kind is Kind.WORKER and agent.state is not State.ENDED)
    workers = Counter(agent.parent for agent in live)
    hidden = () if width >= _WIDE else ("TOKENS",) if ids else ("ID", "TOKENS")
    columns = [title for title in _COLUMNS[: None if width >= _NARROW else -1] if title not in hidden]
    grid = [_cells(agent, branches, workers[agent.id], width) for agent, branches in order]
    header, *body = layout.table(
        columns, [[row[title] for title in columns] for row in grid],
        right=_FIGURES, spare=("STEPS", "FUEL", "DOING", "SPENT"), flexible="AGENT", on=on, room=width,
    ).split("\n")  # fmt: skip
    rows, tree = [], None
    for (agent, _), row in zip(order, body, strict=True):
        if agent.tree != tree:
            tree = agent.tree
            rows.append(wallet_bar(wallets[tree], on, width, elapsed))
        rows.append(row)
    rows.insert(len(trees) == 1, header)
    if folded := [agent for agent in agents.values() if agent.id not in chosen]:
        rows.append(on.dim(clip(f"… and {len(folded):,} more: {_count_by_state(folded)}", width)))
    return rows[:height]


def wallet_bar(wallet: Wallet, on: Screen, width: int, elapsed: str = "") -> str:
    """The bar shows the token or the dollar limit, whichever is more used. A narrow window gets fewer figures."""
    spent, limits = wallet.spent, wallet.limits
    share, length = wallet.share, min(_BAR, width // 5)
    words = [f"{spent.tokens:,} of {limits.max_tree_tokens:,} tokens"]
    if limits.max_tree_usd:
        words.append(f"{dollars(spent.usd)} of {dollars(limits.max_tree_usd)}")
    nearest = words[share > spent.tokens / limits.max_tree_tokens]
    words += filter(None, [elapsed])
    while len(words) > 1 and length + 1 + len(" · ".join(words)) > width:
        words.remove(next(word for word in reversed(words) if word != nearest))
    colour = YELLOW if wallet.pause or share >= 0.8 else CYAN
    return f"{layout.bar(share, length, on, colour)} {clip(' · '.join(words), width - length - 1)}"


def doing(agent: Agent, workers: int) -> str:
    """What the agent is doing, as one sanitised line."""
    if agent.state in (State.ENDED, State.IDLE):
        text = agent.error or (agent.result if isinstance(agent.result, str) else "")
    elif agent.state is State.PAUSED:
        text = "the wallet is empty"
    elif agent.state is State.QUEUED:
        text = "for a slot"
    elif agent.waiting_for is WaitingFor.MONEY:
        text = "for its turn at the wallet"
    elif agent.waiting_for is WaitingFor.CHILDREN or agent.kind is Kind.GUEST:
        text = f"for {plural(workers, 'worker')}" if workers else ""
    elif agent.waiting_for is WaitingFor.JOB:
        return f"for {jobs(agent)}"
    else:
        text = agent.action or ("thinking" if agent.state is State.RUNNING else "")
    return sanitise.one_line(text[:_PREVIEW_CHARS])


def jobs(agent: Agent) -> str:
    """The agent's running jobs, as one sanitised line."""
    commands = sanitise.one_line(", ".join(job.command for job in agent.jobs)[:_PREVIEW_CHARS])
    return f"{plural(len(agent.jobs), 'job')}: {commands}" if agent.jobs else ""


def _doing_with_jobs(agent: Agent, workers: int) -> str:
    text = doing(agent, workers)
    if not agent.jobs or agent.waiting_for is WaitingFor.JOB:
        return text
    return jobs(agent) if agent.state is State.IDLE else f"[{plural(len(agent.jobs), 'job')}] {text}"


def _in_order(agents: list[Agent]) -> list[tuple[Agent, str]]:
    """Order the agents by tree, each after its parent, and pair each with the lines to draw before its name."""
    by_tree: dict[str, dict[str, Agent]] = {}
    for agent in agents:
        by_tree.setdefault(agent.tree, {})[agent.id] = agent
    return [
        (tree[id], branches)
        for tree in by_tree.values()
        for id, branches in layout.as_tree({id: agent.parent for id, agent in tree.items()})
    ]


def _cells(agent: Agent, branches: str, workers: int, width: int) -> dict[str, Cell]:
    room = min(width * 3 // 10 if width >= _NARROW else max(width - 25, 12), 36)
    if cells(branches) > room // 2:
        branches = "…" + branches[1 - room // 2 :]
    word, colour = wording.state(agent)
    urgent = agent.error or agent.waiting_for in (WaitingFor.APPROVAL, WaitingFor.NETWORK)
    # The padding keeps the columns still while the words in them change.
    return {
        "ID": (agent.id, DIM),
        "AGENT": branches + _shortened(sanitise.one_line(agent.name), room - cells(branches)),
        "STATE": (word.ljust(8 if agent.check else 7), colour),
        "FUEL": str(agent.fuel),
        "STEPS": str(agent.steps),
        "TOKENS": f"{agent.spent.tokens:,}",
        "SPENT": _spent(agent.spent).rjust(7),
        "DOING": (
            _doing_with_jobs(agent, workers),
            colour if urgent else PLAIN if agent.state is State.RUNNING else DIM,
        ),
    }


def _shortened(name: str, room: int) -> str:
    """A long name is cut in the middle, because the names of siblings often differ only at the end."""
    if cells(name) <= room or room < 12:
        return clip(name, room)
    return clip(name, room - cells(name[-4:])) + name[-4:]


def _spent(spent: Spend) -> str:
    if spent.usd:
        return f"${spent.usd:.4f}" if spent.usd < 1 else dollars(spent.usd)
    return f"{spent.tokens:,} tok" if spent.tokens else "-"


def _count_by_state(agents: Iterable[Agent]) -> str:
    counts = Counter(map(wording.state, agents))
    urgent_first = sorted(counts.items(), key=lambda item: (item[0][1] != YELLOW, -item[1]))
    return ", ".join(f"{count:,} {word}" for (word, _), count in urgent_first)


def _choose(agents: Mapping[str, Agent], rows: int) -> set[str]:
    """The agents that get a row when there are more agents than rows.

    Those that need the person come first, then those in trouble, then those at work. Each tree needs a row for its bar.
    """
    chosen: set[str] = set()
    trees: set[str] = set()
    for agent in _by_urgency(agents, rows):
        if (left := rows - len(chosen) - len(trees) - (agent.tree not in trees)) <= 0:
            continue
        line, parent = [agent.id], agent.parent
        while parent and parent in agents and parent not in chosen:
            line.append(parent)
            parent = agents[parent].parent
        # Its ancestors are shown too if there is room, because they say where it belongs.
        chosen.update(line if len(line) <= left else line[:1])
        trees.add(agent.tree)
    return chosen


def _by_urgency(agents: Mapping[str, Agent], rows: int) -> list[Agent]:
    ranks: list[list[Agent]] = [[] for _ in range(_OVER + 1)]
    for agent in agents.values():
        ranks[_rank(agent)].append(agent)
    for rank in (_IN_TROUBLE, _OVER):
        ranks[rank].sort(key=lambda agent: -(agent.ended_at or 0))
    # Failures get at most half of the rows at first, so that they cannot hide the agents that are still spending.
    half = max(rows // 2, 1)
    ranks[_IN_TROUBLE], ranks[_MORE_TROUBLE] = ranks[_IN_TROUBLE][:half], ranks[_IN_TROUBLE][half:]
    return [agent for rank in ranks for agent in rank]


def _rank(agent: Agent) -> int:
    if agent.waiting_for is WaitingFor.APPROVAL or (agent.state is State.PAUSED and agent.parent is None):
        return _NEEDS_YOU
    if agent.waiting_for is WaitingFor.NETWORK or agent.outcome not in (None, Outcome.DONE, Outcome.CANCELLED):
        return _IN_TROUBLE
    return {State.RUNNING: _AT_WORK, State.QUEUED: _QUEUED, State.ENDED: _OVER}.get(agent.state, _WAITING)
