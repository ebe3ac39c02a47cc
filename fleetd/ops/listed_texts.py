"""The texts of listed agents: each one's task and its match, with no secret in them or in its name.

A stored text can hold a secret that was not known yet, or was stored before fleetd masked any. So a list is masked
again, with the secrets that each folder has now.
"""

import time
from contextlib import closing

from msgspec import json

from fleetd.fleet.mail import TASK_CHARS, as_task
from fleetd.fleet.tree_records import Grants
from fleetd.model.entries import Entry
from fleetd.ops.spawn_checks import name_from
from fleetd.protocol.agents import Agent
from fleetd.runtime import search
from fleetd.runtime.parts import Runtime
from fleetd.store import listing, opening
from fleetd.workspace.secrets.env_files import SCAN_SECONDS
from fleetd.workspace.secrets.masking import Secrets

_MAYBE_CUT = 100


def complete(
    runtime: Runtime, agents: list[Agent], grants: dict[str, Grants], query: str | None, hits: dict[str, int]
) -> list[Agent]:
    """`grants` is by tree, and `hits` has the entry in which a search found each agent. This blocks.

    An agent is left out if the search matched nothing but a secret.
    """
    known: dict[tuple[str, bytes], Secrets] = {}
    since = time.monotonic() - SCAN_SECONDS
    with closing(opening.read_only(runtime.committer.journal.path)) as db:
        for row in agents:
            if (key := (row.folder, json.encode(grants[row.tree]))) not in known:
                known[key] = runtime.secrets_for(grants[row.tree], row.folder).read(since)
            # An agent of fleetd 0.1.0 has no task, and a secret that is cut in two cannot be recognised.
            first = listing.first_instruction(db, row.id) if not 0 < len(row.task) < _MAYBE_CUT else None
            instruction = (first and _said(first)) or row.task
            masked = known[key].mask(instruction, 0, min(len(instruction), TASK_CHARS))
            row.task = as_task(masked)
            if row.name == name_from(instruction):
                row.name = name_from(masked) or row.kind.value
            if query is not None and (hit := listing.entry(db, hits[row.id])):
                row.match = search.find(known[key].mask(_said(hit[1])), query, hit[0])
    return [row for row in agents if query is None or row.match]


def _said(body: bytes) -> str:
    return search.said_in(json.decode(body, type=Entry))
