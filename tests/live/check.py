"""`make live`: what only the real API can show, with your own daemon, config and key."""

import asyncio
import os
import secrets
import sys
import tempfile
import time
from pathlib import Path

from fleetd.config import read_settings
from fleetd.model.credentials import Credentials
from fleetd.protocol import places
from fleetd.protocol.errors import FleetError
from fleetd.protocol.events import TextEvent
from fleetd.protocol.figures import dollars
from fleetd_client import Client, NoDaemon
from tests.live.direct import Requests

TREE_USD, CHAT_USD = 0.40, 0.20  # with the limit in direct.py, these add up to $0.95
STORY = "Write a story of 300 words about a kettle. Use no tools."
SCHEMA = {
    "type": "object",
    "properties": {"first": {"type": "string"}, "second": {"type": "string"}},
    "required": ["first", "second"],
}
PROMPT = (
    "This is a test of delegation. First read first.txt yourself. Then start exactly one worker with `mnemon`, and "
    "have it read second.txt and report the code in it. Do not read second.txt yourself. Reply with both codes."
)


def report(claim, holds):
    print("ok  " if holds else "FAIL", claim, flush=True)
    return holds


def tree(fleet):
    codes = {name: secrets.token_hex(4) for name in SCHEMA["required"]}
    with tempfile.TemporaryDirectory() as folder:
        for name, code in codes.items():
            Path(folder, f"{name}.txt").write_text(f"The code is {code}\n")
        limits = {"fuel": 1, "max_spawns": 1, "max_steps": 8, "max_tree_usd": TREE_USD, "ceiling": 300}
        id = fleet.spawn(
            PROMPT, cwd=folder, name="live", access="read", approvals="deny", schema=SCHEMA, limits=limits
        ).id
        try:
            trunk = fleet.wait(id)
        finally:
            fleet.cancel(id)
    workers = [agent.outcome for agent in fleet.all_agents(id, ended=True) if agent.parent]
    checks = {
        "the API took every request, with its tool results and earlier thinking": trunk.outcome == "done",
        "a worker with other tools went on from its parent's history": workers == ["done"],
        "the result fits the schema and holds both codes": trunk.result == codes,
        "the prompt cache served some input": trunk.subtree_spent.cached > 0,
        "every request reported its usage": trunk.subtree_spent.tokens > 0 == trunk.subtree_spent.assumed,
    }
    print(f"A tree: {trunk.error or trunk.outcome}. See: fleetctl log {id}")
    return [report(*check) for check in checks.items()], trunk.subtree_spent.usd


def interrupt(fleet):
    with tempfile.TemporaryDirectory() as folder:
        limits = {"fuel": 0, "max_steps": 2, "max_tree_usd": CHAT_USD}
        id = fleet.spawn(kind="chat", cwd=folder, name="story", access="read", approvals="deny", limits=limits).id
        try:
            with fleet.watch(id) as events:
                fleet.message(id, STORY)
                for event in events:
                    if isinstance(event, TextEvent) or (chat := fleet.get(id)).error or chat.pause or chat.result:
                        break
            was_cut = isinstance(event, TextEvent) and not fleet.get(id).spent.tokens
            chat, deadline = fleet.interrupt(id), time.monotonic() + 120
            while was_cut and not (chat := fleet.get(id)).spent.tokens and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            fleet.cancel(id)
    print(f"A chat: {chat.error or chat.state}. See: fleetctl log {id}")
    holds = was_cut and chat.spent.tokens > 0 == chat.spent.assumed
    return [report("an interrupted response is read to its end, and charged its true usage", holds)], chat.spent.usd


async def direct():
    requests = Requests(Credentials(os.environ, places.state_dir()), read_settings(places.config_file(), os.environ))
    print("Requests of its own:")
    return [report(*claim) async for claim in requests.claims()], requests.usd


def main():
    fleet = Client()
    print(f"The default server is {fleet.status().base_url}. This costs less than $1.", flush=True)
    parts = [tree(fleet), interrupt(fleet), asyncio.run(direct())]
    print(f"It cost {dollars(sum(usd for _, usd in parts))}.")
    return not all(holds for claims, _ in parts for holds in claims)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (FleetError, NoDaemon) as error:
        sys.exit(f"make live: {error}")
