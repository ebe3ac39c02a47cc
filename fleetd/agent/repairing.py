"""Going on from a conversation that the API will not take. The old conversation stays in the journal."""

from msgspec.structs import replace

from fleetd.agent import prompts
from fleetd.agent.session import Session
from fleetd.fleet import progress
from fleetd.model import inheritance, repair
from fleetd.model.catalog import Model
from fleetd.model.conversation import Preamble
from fleetd.model.entries import Entry, Role, notice, result_entry
from fleetd.model.failures import Blame
from fleetd.protocol.events import RetryEvent
from fleetd.protocol.figures import plural

TURN_LEFT_OUT = "This turn was left out of the conversation, so the next message goes on from before it"


def leave_out_part(session: Session, blame: Blame) -> str | None:
    """Take out the images or the thinking that the server blames. Returns what was left out, or None if nothing was."""
    history = _content(session.uses.history.entries(session.agent))
    if blame in (Blame.IMAGE, Blame.TOO_MANY_IMAGES):
        repaired, count = repair.without_images(history, too_many=blame is Blame.TOO_MANY_IMAGES)
        what = plural(count, "image")
    else:
        repaired, what = repair.without_thinking(history) if blame is Blame.THINKING else history, "earlier thinking"
    if repaired == history:
        return None
    go_on_from(session, repaired, session.conversation.preamble)
    return what


def leave_out_unseen_images(session: Session, model: Model) -> None:
    """A model that cannot see is sent no image, whether it came from a tool or from before a change of model."""
    if model.sees_images or not session.conversation.may_hold_images:
        return
    repaired, count = repair.without_any_image(_content(session.uses.history.entries(session.agent)))
    if count:
        go_on_from(session, repaired, session.conversation.preamble)
        report_left_out(session, f"{model.name} cannot see images", plural(count, "image"))


def report_left_out(session: Session, cause: str, what: str) -> None:
    agent, reason = session.agent, f"{cause}, so {what} had to be left out of the conversation"
    session.committer.events.emit(agent, RetryEvent(agent=agent.id, tree=agent.tree, reason=reason, delay=0))


def new_attached_images(session: Session) -> list[str]:
    """The names of the attachments whose images the server has not accepted yet."""
    history = session.uses.history.entries(session.agent)
    new = (entry for entry in history[len(repair.answered(history)) :] if entry.bound)
    return [each.name for entry in new for each in entry.attached if each.images]


def leave_out_turn(session: Session) -> None:
    """Go back to the last response before this turn. Any message after it may be what the server objects to."""
    agent, history = session.agent, session.uses.history
    present = history.entries(agent)
    before = history.entries(agent, agent.turns - 1) if agent.turns > 1 else [e for e in present if e.inherited]
    kept, preamble = repair.answered(_content(before)), session.conversation.preamble
    has_switched = agent.switched_in == agent.turns  # so the turns before were for another view or model
    go_on_from(session, inheritance.adapted(kept, preamble.tool_names()) if has_switched else kept, preamble)
    for call in list(session.conversation.unanswered):
        session.append(replace(result_entry(call, prompts.RESULT_LEFT_OUT, is_error=True), carried=True))
    if any(entry.answers and entry.turn == agent.turns and not entry.inherited for entry in present):
        session.append(notice(prompts.TURN_LEFT_OUT))
    has_spoken = any(entry.role is Role.ASSISTANT and not entry.inherited for entry in kept)
    progress.set_briefed(agent, has_spoken and not has_switched)


def _content(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.blocks]


def go_on_from(session: Session, entries: list[Entry], preamble: Preamble) -> None:
    """Begin a new conversation that holds these entries."""
    session.conversation = session.uses.history.begin(session.agent, preamble)
    for entry in entries:
        session.append(replace(entry, carried=True, cost=None))
