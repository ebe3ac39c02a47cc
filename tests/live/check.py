"""`make live`: one small tree against the real API, through your own daemon and key."""

import secrets
import sys
import tempfile
from pathlib import Path

from fleetd.protocol.errors import FleetError
from fleetd.protocol.figures import dollars
from fleetd_client import Client, NoDaemon

MOST_USD = 0.50
SCHEMA = {
    "type": "object",
    "properties": {"first": {"type": "string"}, "second": {"type": "string"}},
    "required": ["first", "second"],
}
PROMPT = (
    "This is a test of delegation. First read first.txt yourself. Then start exactly one worker with `mnemon`, and "
    "have it read second.txt and report the code in it. Do not read second.txt yourself. Reply with both codes."
)


def main():
    codes = {name: secrets.token_hex(4) for name in SCHEMA["required"]}
    fleet = Client()
    with tempfile.TemporaryDirectory() as folder:
        for name, code in codes.items():
            Path(folder, f"{name}.txt").write_text(f"The code is {code}\n")
        limits = {"fuel": 1, "max_spawns": 1, "max_steps": 8, "max_tree_usd": MOST_USD, "ceiling": 300}
        id = fleet.spawn(
            PROMPT, cwd=folder, name="live", access="read", approvals="deny", schema=SCHEMA, limits=limits
        ).id
        print(f"Running {id} against {fleet.status().base_url}, for at most {dollars(MOST_USD)}.", flush=True)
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
    for claim, holds in checks.items():
        print("ok  " if holds else "FAIL", claim)
    print(f"{trunk.error or 'Done'}. It cost {dollars(trunk.subtree_spent.usd)}. See: fleetctl log {id}")
    return not all(checks.values())


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (FleetError, NoDaemon) as error:
        sys.exit(f"make live: {error}")
