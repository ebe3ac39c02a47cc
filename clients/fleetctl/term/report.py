"""Reporting on a run. Its result goes to stdout, and its limits, ending, changes and cost go to stderr."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fleetctl.exits import CommandError, Exit, message_of, status_of_agent
from fleetctl.term import sanitise, screen, wording
from fleetctl.term.changes import checks_changed, file_rows, has_changes, notes, warnings
from fleetctl.term.screen import STDERR, STDOUT, YELLOW
from fleetd.protocol.errors import FleetError
from fleetd.protocol.figures import plural
from fleetd_client.link import Link

if TYPE_CHECKING:
    from fleetd.protocol.agents import Agent
    from fleetd.protocol.results import WorstCase

_FILES_SHOWN = 20


def opened(link: Link, agent: Agent) -> None:
    screen.err(opening(agent.id, link.read("limits", id=agent.id)))


def opening(id: str, limits: WorstCase) -> str:
    loaded = sanitise.one_line(getattr(limits, "loaded", ""))  # An older daemon does not say.
    return f"{STDERR.bold(id)}: {sanitise.one_line(limits.summary)}" + (f"\n{STDERR.dim(loaded)}" if loaded else "")


def result(agent: Agent, *, as_json: bool, has_schema: bool = False) -> None:
    """A pipe gets the text unchanged. The note that findings are partial goes to stderr, to keep stdout clean."""
    value, complete = agent.result, status_of_agent(agent) is Exit.DONE
    try:
        if as_json:
            screen.out_json(agent)
        elif (complete and has_schema) or not isinstance(value, str | None):
            screen.out_json(value)
        elif value:
            if not complete:
                screen.err(STDERR.paint(YELLOW, "partial: these are the findings so far, not a finished result"))
            screen.out((sanitise.prose(value) if STDOUT.is_terminal else value).removesuffix("\n"))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"{message_of(error)}. The result is kept: `fleetctl wait {agent.id}` prints it") from None


def cause(agent: Agent) -> None:
    """If the agent has no complete result, say why, and what the person can do next."""
    if agent.state == "paused":
        reason = agent.pause.message if agent.pause else "the wallet is empty"
        screen.explain("paused:", YELLOW, f" {sanitise.prose(reason)}.")
        screen.err(f"Continue with: {wording.resume_command(agent.tree, agent.pause)}")
    elif (outcome := agent.outcome or agent.turn_outcome) and outcome != "done":
        word, colour = wording.label(outcome)
        why = sanitise.prose(agent.error or "no cause was given")
        rest = why.removeprefix(word) if why.startswith(f"{word} ") else f": {why}"
        screen.explain(word, colour, rest)
        if outcome in ("step_limit", "reaped") and agent.parent is None and not agent.attempts:
            screen.err(f'Continue with: fleetctl message {agent.id} "Go on"')
        elif agent.cause == "question" and agent.parent is None:
            screen.err(f"Answer with: fleetctl message {agent.id} TEXT")


def verdict(link: Link, agent: Agent) -> None:
    """What became of the check and the merge: the agent's own, and those of its workers."""
    if agent.check or agent.merge or agent.subtree_spent.tokens > agent.spent.tokens:
        from fleetctl.term import summary

        workers = [
            each for each in link.agents(id=agent.id, ended=True) if each.id != agent.id and (each.check or each.merge)
        ]
        STDERR.write_rows([*(summary.of_workers(workers, STDERR) if workers else ()), *summary.of_one(agent, STDERR)])


def changes(link: Link, agent: Agent) -> None:
    if agent.discarded or (agent.attempts and not agent.merge):
        return
    if (worktree := agent.worktree) and not agent.merge:
        screen.err(f"worktree {sanitise.exact(worktree.path)}, on branch {sanitise.exact(worktree.branch)}")
    if agent.access != "write" or not link.is_owner:
        return
    try:
        found = link.read("diff", id=agent.id, patch=False)
    except FleetError as error:
        screen.err(f"the changed files are not known: {sanitise.prose(error.message)}")
        return
    if has_changes(found):
        files = found.files
        rows = [*warnings(found, STDERR), *[f"{plural(len(files), 'file')} changed:"] * bool(files)]
        rows += file_rows(files[:_FILES_SHOWN], STDERR)
        rows += [f"  and {len(files) - _FILES_SHOWN:,} more"] * (len(files) > _FILES_SHOWN)
        rows += [STDERR.paint(YELLOW, f"The run {note}") for note in checks_changed(found.checks_changed)]
        screen.err("\n".join([*rows, *notes(found)]))
        screen.err(STDERR.dim(f"Review with `fleetctl diff {agent.id}`, put back with `fleetctl undo {agent.id}`"))


def bill(agent: Agent, *details: str) -> None:
    screen.err(STDERR.dim(", ".join([f"spent {wording.spend(agent.subtree_spent)}", *details])))


def state_line(agent: Agent, *, as_json: bool) -> Exit:
    """For a command that acts on an agent and returns at once."""
    if as_json:
        screen.out_json(agent)
    else:
        screen.out(f"{wording.who(agent)}: {wording.state(agent)[0]}")
        if agent.state == "paused":
            cause(agent)
    return Exit.DONE
