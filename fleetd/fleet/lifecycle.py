"""How a turn starts, and how an agent rests, is stopped and is revived."""

from collections.abc import Iterator
from contextlib import contextmanager

from fleetd.fleet import ceiling, configuring, findings, fork, mail, processes
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.states import between_turns, state_of
from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import WorkerTally
from fleetd.protocol.agents import Kind, Need, Outcome, State
from fleetd.protocol.errors import over_limit, wrong_state
from fleetd.protocol.figures import plural
from fleetd.protocol.results import Attached, Mail, Source


def tell(tree: Tree, agent: AgentRecord, text: str, attached: tuple[Attached, ...] = ()) -> None:
    """The owner's message. It starts a turn unless the agent is in one, and it renews the clock."""
    if agent.parent is None and (attempts := tree.record.attempts) is not None:
        if not agent.live:
            raise wrong_state(f"{agent.id} only ran the attempts, and has no conversation: branch from one of them")
        if too_much := mail.excess([*attempts.attachments, *attached]):
            raise over_limit(f"with the task's own, the attachments come to more than {too_much}: send fewer")
        for worker in tree.workers_of(agent):
            tell(tree, worker, text, attached)
        attempts.attachments += attached
        attempts.task, tree.changes.tree = f"{attempts.task}\n\n{text}", True
        return
    if agent.live and agent.turn_outcome is None:  # one that was stopped reads nothing until this message starts it
        mail.check_room(tree, agent, Source.OWNER, text, attached)
    if not agent.live:
        _revive(tree, agent)
        start_turn(tree, agent)
    elif between_turns(tree, agent) or _only_compacting(tree, agent):
        start_turn(tree, agent)
    elif (card := agent.open_card) and card.need in (Need.QUESTION, Need.PLAN):
        card.allow = False  # The message is the owner's response, and the agent could not read it while it waited.
        if not card.call:
            go_on_after_proposal(tree, agent)
    agent.turn_outcome = agent.error = None
    ceiling.renew(tree, agent)
    mail.post(tree, agent, Mail(Source.OWNER, text, attachments=attached))


def _only_compacting(tree: Tree, agent: AgentRecord) -> bool:
    """A compaction between two turns is part of neither, so a message that comes during it starts a turn."""
    is_alone = agent.kind is not Kind.WORKER and agent.id not in tree.workers
    return is_alone and agent.only_compact and not mail.wakes(tree, agent)


def start_turn(tree: Tree, agent: AgentRecord) -> None:
    _begin_turn(tree, agent)
    agent.urgent = True
    tree.record.spawns = 0


def go_on_after_proposal(tree: Tree, agent: AgentRecord) -> None:
    """It had given its final answer, so the owner's response restarts the counts, as it would for an idle agent."""
    restart_steps(agent)
    agent.answer, agent.urgent = None, True
    tree.record.spawns, tree.changes.tree = 0, True


def send_back_to_work(
    tree: Tree, parent: AgentRecord, worker: AgentRecord, text: str, attached: tuple[Attached, ...] = ()
) -> None:
    """A parent's message revives its own worker, at the cost of one spawn."""
    fork.check_spawn(tree, parent)
    mail.check_room(tree, worker, Source.AGENT, text, attached)
    _revive(tree, worker)
    _begin_turn(tree, worker)
    tree.record.spawns += 1
    mail.send(tree, parent, worker, text, attached)


def _begin_turn(tree: Tree, agent: AgentRecord) -> None:
    restart_steps(agent)
    agent.turns += 1
    agent.answer, agent.notes, agent.rejections, agent.sent_back_because = None, "", 0, ""
    if agent.check is not None:
        agent.check.passed = None
    tree.changes.tree = True


def restart_steps(agent: AgentRecord) -> None:
    agent.steps = agent.failed_attempts = agent.truncated_at = 0
    agent.announced = agent.told_of_question = False
    agent.turn_outcome = agent.error = None


def _revive(tree: Tree, agent: AgentRecord) -> None:
    parent = tree.parent_of(agent)
    if parent is not None and not parent.live:
        raise wrong_state(
            f"{agent.id} and its parent {parent.id} have both ended: message the parent, or branch from {agent.id}"
        )
    if parent is not None:
        configuring.narrow_to_parent(tree, agent, parent)
    _count_ending(tree, agent, -1)
    agent.outcome = agent.ended_at = None
    tree.update_workers(agent)
    if parent is not None:
        tree.touch(parent)


def ask_to_compact(tree: Tree, agent: AgentRecord) -> None:
    """The owner asks for this. A chat between turns gets new steps for it, and no agent uses its last step on it."""
    if not agent.live or not tree.has_model(agent):
        raise wrong_state(f"{agent.id} has no live conversation to compact")
    if not agent.busy and between_turns(tree, agent):
        agent.steps = agent.failed_attempts = 0
    elif not agent.busy and agent.steps + 1 >= tree.max_steps(agent):
        raise wrong_state(f"{agent.id} has no step to spare for a summary in this turn: ask again when it is over")
    agent.only_compact |= not agent.busy
    agent.must_compact = agent.busy = True
    tree.touch(agent)


def rest(tree: Tree, agent: AgentRecord) -> None:
    """The model has stopped calling tools. `advance` decides whether that is the end."""
    agent.busy = False
    tree.touch(agent)


def out_of_steps(tree: Tree, agent: AgentRecord) -> None:
    give_up(tree, agent, Outcome.STEP_LIMIT, f"it used all {tree.max_steps(agent)} of its steps (max_steps)")


def give_up(tree: Tree, agent: AgentRecord, outcome: Outcome, error: str) -> None:
    """A worker ends. A chat only loses its turn, because nothing but a cancel ends a chat."""
    if agent.kind is not Kind.CHAT:
        end(tree, agent, outcome, error)
        return
    _halt(tree, agent)
    agent.turn_outcome, agent.error, agent.answer = outcome, error, None


def interrupt(tree: Tree, agent: AgentRecord) -> None:
    if agent.kind is not Kind.CHAT:
        raise wrong_state(f"{agent.id} is a {agent.kind}, and only a chat can be interrupted: cancel it instead")
    if not agent.live:
        raise wrong_state(f"{agent.id} has ended ({agent.outcome}): a message revives it")
    if state_of(tree, agent)[0] is not State.IDLE:
        agent.wakeups = []
        with draining(tree):
            give_up(tree, agent, Outcome.CANCELLED, "interrupted by the owner")


@contextmanager
def draining(tree: Tree) -> Iterator[None]:
    """Agents that are stopped in this block have their responses read to the end, to learn what they really cost."""
    before = set(tree.stopping)
    yield
    tree.draining |= tree.stopping - before


def hang_up(tree: Tree, top: AgentRecord) -> None:
    """Have every open request of the ended agents at or below `top` closed now."""
    for id in (*tree.draining, *tree.in_background):
        if (agent := tree.agents[id]).within(top) and not agent.live:
            tree.draining.discard(id)
            tree.hanging_up |= {id} & tree.in_background


def cancel(tree: Tree, agent: AgentRecord, caller: AgentRecord | None) -> list[str]:
    """The owner (`caller` is None) takes branches too. Returns the ids of the agents that this ended."""
    if caller is not None and (agent.kind is not Kind.WORKER or caller.within(agent)):
        raise wrong_state(f"{agent.id} is you, an ancestor of yours or not a worker, so you cannot cancel it")
    family = tree.agents.values() if tree.children[agent.id] else [agent]
    live = sorted((kin for kin in family if kin.live and kin.within(agent)), key=lambda kin: kin.number)
    for target in live if caller is None else [agent]:
        end(tree, target, Outcome.CANCELLED, f"cancelled by {caller.id if caller else 'the owner'}")
    hang_up(tree, agent)
    return [kin.id for kin in live if not kin.live]


def take_lease(tree: Tree, agent: AgentRecord) -> None:
    if agent.parent is not None or agent.kind is Kind.WORKER:
        raise wrong_state(f"{agent.id} cannot be leased: choose a guest, or a chat that is the trunk of its tree")
    tree.record.leased = tree.changes.tree = True


def end_lease(tree: Tree) -> None:
    """A guest ends with the program that drives it. A chat ends only if nothing was ever said in its tree."""
    tree.record.leased, tree.changes.tree = False, True
    if tree.trunk.kind is Kind.GUEST or not any(agent.turns for agent in tree.agents.values()):
        cancel(tree, tree.trunk, None)


def end(tree: Tree, agent: AgentRecord, outcome: Outcome, error: str | None = None) -> None:
    """The one way to end: its workers are cancelled first, and then its parent is told."""
    if not agent.live:
        return
    if processes.ask_to_end(tree, agent):
        tree.working.add(agent.id)  # even an agent that had no task counts as stopping until they are gone
    _halt(tree, agent)
    agent.outcome, agent.error, agent.ended_at = outcome, error, tree.clock.wall()
    agent.deadline, agent.time_kept, agent.wakeups = None, None, []
    if outcome is Outcome.DONE:
        agent.notes = ""
    _count_ending(tree, agent, 1)
    tree.update_workers(agent)
    tree.changes.tree = True
    parent = tree.parent_of(agent)
    if parent is not None and agent.kind is Kind.WORKER:
        text = findings.as_text(agent.answer) if outcome is Outcome.DONE else agent.notes
        if tree.has_model(parent):
            findings.note(parent, findings.from_worker(agent, text))
        mail.post(tree, parent, Mail(Source.OUTCOME, text, agent.id, agent.name, outcome, error))


def expect_workers(tree: Tree, count: int) -> None:
    """The guest is to end once this many of its workers have."""
    tree.record.tally, tree.changes.tree = WorkerTally(count), True


def _count_ending(tree: Tree, agent: AgentRecord, change: int) -> None:
    """Add an ending to the guest's tally, or take it out for a revival. The guest's own ending closes the tally."""
    if agent.parent is None:
        tree.record.tally = None
    elif (tally := tree.record.tally) and agent.parent == tree.id and agent.kind is Kind.WORKER:
        tally.ended += change
        tally.done += change * (agent.outcome is Outcome.DONE)
        tree.changes.tree = True


def end_with_workers(tree: Tree) -> None:
    """A guest that asked for this ends when its workers have, so that it needs no client to stay and end it."""
    tally = tree.record.tally
    if tally is None or tally.ended < tally.expected or tree.id in tree.workers:
        return
    if tally.done >= tally.expected:
        end(tree, tree.trunk, Outcome.DONE)
    else:
        missing = tally.expected - tally.done
        end(tree, tree.trunk, Outcome.FAILED, f"{missing:,} of {plural(tally.expected, 'worker')} did not finish")


def stop_workers(tree: Tree, agent: AgentRecord) -> None:
    for worker in tree.workers_of(agent):
        end(tree, worker, Outcome.CANCELLED, f"its parent {agent.id} stopped")


def _halt(tree: Tree, agent: AgentRecord) -> None:
    stop_workers(tree, agent)
    if agent.id in tree.working:
        tree.stopping.add(agent.id)
    agent.abandoned |= agent.busy
    agent.busy = agent.delivering = agent.must_compact = agent.only_compact = False
    agent.card = None
    tree.asks.pop(agent.id, None)
    tree.touch(agent)


def task_ended(tree: Tree, agent: AgentRecord) -> None:
    """Its requests are closed and its processes are gone, so its slot can go to another."""
    tree.working.discard(agent.id)
    tree.stopping.discard(agent.id)
    tree.draining.discard(agent.id)
    tree.checking.discard(agent.id)
    tree.blocked.pop(agent.id, None)
    tree.actions.pop(agent.id, None)
    tree.asks.pop(agent.id, None)
    tree.slots.leave(agent)
    tree.touch(agent)
