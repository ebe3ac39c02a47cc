"""What is said of a run: its result on stdout, and on stderr its worst case, its end, its changes and its cost."""

from fleetctl.exits import Exit, Failure, status_of_agent
from fleetctl.explaining import message_of
from fleetctl.term import sanitise, screen, wording
from fleetctl.term.changes import file_rows, has_changes, notes, warnings
from fleetctl.term.screen import STDERR, STDOUT, YELLOW
from fleetd.protocol.errors import FleetError
from fleetd.protocol.figures import plural
from fleetd_client.link import Link
from fleetd_client.wire import Json

_FILES_SHOWN = 20


def opening(id: str, worst_case: str) -> str:
    return f"{STDERR.bold(id)}: {sanitise.one_line(worst_case)}"


def result(agent: Json, *, as_json: bool, has_schema: bool = False) -> None:
    """A pipe gets the text as it is. Findings are marked as partial on stderr, so that stdout stays theirs."""
    try:
        _print_result(agent, as_json, has_schema)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Failure(f"{message_of(error)}. The result is kept: `fleetctl wait {agent['id']}` prints it") from None


def _print_result(agent: Json, as_json: bool, has_schema: bool) -> None:
    value, complete = agent.get("result"), status_of_agent(agent) is Exit.DONE
    if as_json:
        screen.out_json(agent)
    elif (complete and has_schema) or not isinstance(value, str | None):
        screen.out_json(value)
    elif value:
        if not complete:
            screen.err(STDERR.paint(YELLOW, "partial: these are the findings so far, not a finished result"))
        screen.out((sanitise.prose(value) if STDOUT.is_terminal else value).removesuffix("\n"))


def cause(agent: Json) -> None:
    """Why there is no complete result, and the next step."""
    if agent["state"] == "paused":
        reason = (agent.get("pause") or {}).get("message", "the wallet is empty")
        screen.err(f"{STDERR.paint(YELLOW, 'paused:')} {sanitise.prose(reason)}.")
        screen.err(f"Continue with: {wording.resume_command(agent)}")
    elif (outcome := agent.get("outcome") or agent.get("turn_outcome")) not in (None, "done"):
        word, colour = wording.state({**agent, "outcome": outcome})
        why = sanitise.prose(agent.get("error") or "no cause was given")
        rest = why.removeprefix(word) if why.startswith(f"{word} ") else f": {why}"
        screen.err(STDERR.paint(colour, word) + rest)
        if outcome in ("step_limit", "reaped") and agent["parent"] is None:
            screen.err(f'Continue with: fleetctl message {agent["id"]} "Go on"')


def changes(link: Link, agent: Json) -> None:
    if worktree := agent.get("worktree"):
        screen.err(f"worktree {sanitise.exact(worktree['path'])}, on branch {sanitise.exact(worktree['branch'])}")
    if agent["access"] != "write" or not link.is_owner:
        return
    try:
        found = link.call("diff", id=agent["id"], patch=False)
    except FleetError as error:
        screen.err(f"the changed files are not known: {sanitise.prose(error.message)}")
        return
    if has_changes(found):
        files = found["files"]
        rows = [*warnings(found, STDERR), *[f"{plural(len(files), 'file')} changed:"] * bool(files)]
        rows += file_rows(files[:_FILES_SHOWN], STDERR)
        rows += [f"  and {len(files) - _FILES_SHOWN:,} more"] * (len(files) > _FILES_SHOWN)
        screen.err("\n".join([*rows, *notes(found)]))
        screen.err(
            STDERR.dim(f"Review with `fleetctl diff {agent['id']}`, put back with `fleetctl undo {agent['id']}`")
        )


def bill(agent: Json, *details: str) -> None:
    screen.err(STDERR.dim(", ".join([f"spent {wording.spend(agent['subtree_spent'])}", *details])))


def state_line(agent: Json, *, as_json: bool) -> Exit:
    """For a command that acts on an agent and returns at once."""
    if as_json:
        screen.out_json(agent)
    else:
        screen.out(f"{wording.who(agent)}: {wording.state(agent)[0]}")
        if agent["state"] == "paused":
            cause(agent)
    return Exit.DONE


def new_id(agent: Json, *, as_json: bool) -> Exit:
    """For a command that makes an agent and returns at once, so that `id=$(fleetctl ...)` works."""
    if as_json:
        screen.out_json(agent)
    else:
        screen.out(agent["id"])
    return Exit.DONE
