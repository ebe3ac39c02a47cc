"""How figures and states are put into words, the same in every command."""

from fleetctl.term import sanitise
from fleetctl.term.screen import CYAN, DIM, GREEN, PLAIN, RED, YELLOW
from fleetd.protocol.figures import dollars, plural
from fleetd_client.wire import Json

_COLOURS = {"running": CYAN, "queued": DIM, "paused": YELLOW, "needs approval": YELLOW, "no network": YELLOW,
            "done": GREEN, "failed": RED, "cancelled": DIM, "reaped": YELLOW, "step limit": YELLOW}  # fmt: skip
_WAITING = {"approval": "needs approval", "network": "no network", "wakeup": "sleeping"}


def spend(spent: Json) -> str:
    """A model with no known price has no dollars to show."""
    notes = [
        f"{spent[key]:,} {word}" for key, word in (("cached", "more cached"), ("assumed", "assumed")) if spent[key]
    ]
    tokens = plural(spent["tokens"], "token") + (f" ({', '.join(notes)})" if notes else "")
    return f"{dollars(spent['usd'])}, {tokens}" if spent["usd"] else tokens


def state(agent: Json) -> tuple[str, str]:
    """A word or two, and their colour."""
    word: str = agent.get("outcome") or _WAITING.get(agent.get("waiting_for") or "") or agent["state"]
    word = word.replace("_", " ")
    return word, _COLOURS.get(word, PLAIN)


def who(agent: Json) -> str:
    return f"{sanitise.one_line(agent['name'])} ({agent['id']})"


def top_up(tokens: int, usd: float) -> str:
    amounts = [plural(tokens, "token")] if tokens else []
    amounts += [dollars(usd)] if usd else []
    return f"Add {' and '.join(amounts)}"


def resume_command(agent: Json) -> str:
    pause = agent.get("pause") or {}
    tokens = f" --add-tokens {pause['add_tokens']}" if pause.get("add_tokens") else ""
    usd = f" --add-usd {pause['add_usd']:.2f}" if pause.get("add_usd") else ""
    return f"fleetctl resume {agent['tree']}{tokens}{usd}"
