"""Several attempts at one task. The first to pass its check is merged, and its result is the trunk's."""

from msgspec.structs import replace

from fleetd.fleet import findings, fork, lifecycle, mail
from fleetd.fleet.records import AgentRecord, NewAgent
from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import AttemptsRecord
from fleetd.protocol.agents import Effort, Outcome
from fleetd.protocol.results import Attached, Mail, Source

_EARLIER = "Earlier attempts at this task did not pass, and their changes were left out. Learn from how they failed."


def begin(
    tree: Tree, task: str, workers: list[NewAgent], *, escalates: bool, attached: tuple[Attached, ...] = ()
) -> None:
    efforts = list(Effort)
    for number, worker in enumerate(workers if escalates else ()):
        worker.effort = efforts[min(number, len(efforts) - 1)]
    tree.record.attempts = AttemptsRecord(
        count=len(workers), task=task, escalates=escalates, to_start=workers, attachments=attached
    )
    tree.trunk.task = mail.as_task(task)
    tree.trunk.turns, tree.trunk.merge, tree.changes.tree = 1, None, True  # The trunk itself has nothing to merge.


def advance(tree: Tree, attempts: AttemptsRecord) -> None:
    trunk = tree.trunk
    for outcome in mail.take(tree, trunk):
        if outcome.source is Source.OUTCOME and outcome.sender in tree.agents and not attempts.has_winner:
            _note_ending(tree, attempts, tree.agents[outcome.sender])
    while attempts.to_start and not (attempts.escalates and trunk.id in tree.workers):
        worker = fork.attempt(tree, attempts.to_start.pop(0))
        mail.post(tree, worker, Mail(Source.OWNER, attempts.task, attachments=attempts.attachments))
        if attempts.failures:
            mail.post(tree, worker, Mail(Source.FLEETD, "\n\n".join([_EARLIER, *attempts.failures])))
    # The ending waits for the losers' last responses, so that its bill is the true one.
    if trunk.id in tree.workers or tree.stopping or tree.in_background:
        return
    if attempts.has_winner:
        lifecycle.end(tree, trunk, Outcome.DONE)
    else:
        lifecycle.end(tree, trunk, Outcome.FAILED, "no attempt passed the check, so the folder is unchanged")


def _note_ending(tree: Tree, attempts: AttemptsRecord, worker: AgentRecord) -> None:
    trunk, tree.changes.tree = tree.trunk, True
    if worker.check is not None:
        trunk.check = replace(worker.check)
    if worker.outcome is Outcome.DONE:
        attempts.has_winner, attempts.to_start = True, []
        trunk.answer, trunk.merge = worker.answer, worker.merge and replace(worker.merge)
        with lifecycle.draining(tree):
            for loser in tree.workers_of(trunk):
                lifecycle.end(tree, loser, Outcome.CANCELLED, f"{worker.name} passed first")
    else:
        found = findings.clip(worker.notes, findings.WORKER_NOTE_CHARS)
        parts = (f"{worker.name} ({worker.outcome}): {worker.error}", worker.rejection, found and f"It said: {found}")
        attempts.failures.append("\n".join(filter(None, parts)))
        findings.note(trunk, findings.from_worker(worker, worker.notes))
    tree.touch(trunk)
