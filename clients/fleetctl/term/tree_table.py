"""One picture of the tree, as rows that fit a given size."""

from collections import Counter
from collections.abc import Iterable, Mapping

from fleetctl.term import layout, sanitise
from fleetctl.term.folding import choose
from fleetctl.term.layout import Cell, cells, clip
from fleetctl.term.screen import CYAN, DIM, PLAIN, YELLOW, Screen
from fleetd.protocol.agents import Agent, Kind, Spend, State, WaitingFor
from fleetd.protocol.figures import dollars, plural
from fleetd_client.state import Wallet, state_of

_COLUMNS = ("ID", "AGENT", "STATE", "FUEL", "STEPS", "TOKENS", "SPENT", "DOING")
_FIGURES = _COLUMNS[3:7]
_NARROW, _WIDE = 56, 99
_BAR = 20
_GLIMPSE_CHARS = 300


def frame(
    agents: Mapping[str, Agent], wallets: Mapping[str, Wallet], on: Screen, width: int, height: int, *,
    ids: bool = False, elapsed: str = "",
) -> list[str]:  # fmt: skip
    """Each row's spend is the agent's own, so the rows add up to the bar."""
    trees = {agent.tree for agent in agents.values()}
    fits = len(agents) + len(trees) + 1 <= height
    chosen = set(agents) if fits else choose(agents, max(height - 2, 2))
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
        rows.append(on.dim(clip(f"… and {len(folded):,} more: {_census(folded)}", width)))
    return rows[:height]


def wallet_bar(wallet: Wallet, on: Screen, width: int, elapsed: str = "") -> str:
    """The bar is as full as the nearer of the two limits. In a narrow window the words go, the last ones first."""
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
    """Sanitised, on one line."""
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
    else:
        text = agent.action or ("thinking" if agent.state is State.RUNNING else "")
    return sanitise.one_line(text[:_GLIMPSE_CHARS])


def _in_order(agents: list[Agent]) -> list[tuple[Agent, str]]:
    """Tree by tree, each agent after its parent."""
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
    word, colour = state_of(agent)
    urgent = agent.error or agent.waiting_for in (WaitingFor.APPROVAL, WaitingFor.NETWORK)
    # The padding keeps the columns still while the words in them change.
    return {
        "ID": (agent.id, DIM),
        "AGENT": branches + _shortened(sanitise.one_line(agent.name), room - cells(branches)),
        "STATE": (word.ljust(7), colour),
        "FUEL": str(agent.fuel),
        "STEPS": str(agent.steps),
        "TOKENS": f"{agent.spent.tokens:,}",
        "SPENT": _spent(agent.spent).rjust(7),
        "DOING": (doing(agent, workers), colour if urgent else PLAIN if agent.state is State.RUNNING else DIM),
    }


def _shortened(name: str, room: int) -> str:
    """Siblings' names often differ only at the end."""
    if cells(name) <= room or room < 12:
        return clip(name, room)
    return clip(name, room - cells(name[-4:])) + name[-4:]


def _spent(spent: Spend) -> str:
    if spent.usd:
        return f"${spent.usd:.4f}" if spent.usd < 1 else dollars(spent.usd)
    return f"{spent.tokens:,} tok" if spent.tokens else "-"


def _census(agents: Iterable[Agent]) -> str:
    counts = Counter(map(state_of, agents))
    urgent_first = sorted(counts.items(), key=lambda item: (item[0][1] != YELLOW, -item[1]))
    return ", ".join(f"{count:,} {word}" for (word, _), count in urgent_first)
