"""How figures and states are put into words, the same in every command."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fleetctl.term import sanitise
from fleetctl.term.screen import CYAN, DIM, GREEN, PLAIN, RED, YELLOW
from fleetd.protocol.figures import dollars, plural

if TYPE_CHECKING:
    from fleetd.protocol.agents import Agent, Pause, Spend
    from fleetd.protocol.events import ConfiguredEvent

_COLOURS = {"running": CYAN, "checking": CYAN, "merging": CYAN, "queued": DIM,
            "paused": YELLOW, "needs approval": YELLOW, "no network": YELLOW,
            "has a question": YELLOW, "has a plan": YELLOW,
            "done": GREEN, "failed": RED, "cancelled": DIM, "reaped": YELLOW, "step limit": YELLOW}  # fmt: skip
_WAITING = {"approval": "needs approval", "network": "no network", "wakeup": "sleeping"}
_NEEDS = {"question": "has a question", "plan": "has a plan"}


def amount(usd: float, tokens: int) -> str:
    """Dollars, or tokens for a model that has no known price."""
    return dollars(usd) if usd else plural(tokens, "token")


def spend(spent: Spend) -> str:
    notes = [
        f"{count:,} {word}" for count, word in ((spent.cached, "more cached"), (spent.assumed, "assumed")) if count
    ]
    tokens = plural(spent.tokens, "token") + (f" ({', '.join(notes)})" if notes else "")
    return f"{dollars(spent.usd)}, {tokens}" if spent.usd else tokens


def state(agent: Agent) -> tuple[str, str]:
    """Return the agent's state in a word or two, and the colour to show it in."""
    return label(
        agent.outcome
        or (agent.state != "paused" and agent.stage)
        or (agent.waiting_for and _NEEDS.get(getattr(agent, "need", None) or ""))  # An older daemon does not say.
        or _WAITING.get(agent.waiting_for or "")
        or agent.state
    )


def label(state_or_outcome: str) -> tuple[str, str]:
    word = state_or_outcome.replace("_", " ")
    return word, _COLOURS.get(word, PLAIN)


def mode(of: Agent | ConfiguredEvent) -> str:
    return "planning" if of.plan else "read-only" if of.access == "read" else "write access"


def configuration(of: Agent | ConfiguredEvent) -> str:
    return ", ".join([mode(of), sanitise.one_line(of.model), *([f"{of.effort} effort"] if of.effort else ())])


def job_end(mail: str) -> str:
    """The first and the last line of a job's mail, which name the job and say how it ended."""
    first, _, rest = mail.partition("\n")
    return f"{first} {rest.rpartition(chr(10))[2]}"


def who(agent: Agent) -> str:
    return f"{sanitise.one_line(agent.name)} ({agent.id})"


def top_up(pause: Pause) -> str:
    amounts = [plural(pause.add_tokens, "token")] if pause.add_tokens else []
    amounts += [dollars(pause.add_usd)] if pause.add_usd else []
    return f"Add {' and '.join(amounts)}"


def resume_command(tree: str, pause: Pause | None) -> str:
    tokens = f" --add-tokens {pause.add_tokens}" if pause and pause.add_tokens else ""
    usd = f" --add-usd {pause.add_usd:.2f}" if pause and pause.add_usd else ""
    return f"fleetctl resume {tree}{tokens}{usd}"
