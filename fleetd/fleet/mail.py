"""Inboxes. A letter is posted once, and taken once."""

from collections.abc import Sequence

from fleetd.fleet.records import AgentRecord, Letter
from fleetd.fleet.tree import Tree
from fleetd.protocol import sizes
from fleetd.protocol.agents import Kind, Outcome
from fleetd.protocol.errors import over_limit, wrong_state
from fleetd.protocol.results import Attached, Mail, Source

TASK_CHARS = 200


def inbox(tree: Tree, agent: AgentRecord) -> list[Letter]:
    return tree.inboxes.get(agent.id, [])


def post(tree: Tree, to: AgentRecord, mail: Mail) -> None:
    """A guest may never ask for its workers' outcomes, so those wait in the journal alone."""
    if instructs(to, mail):
        to.active_at = tree.clock.wall()
        if not (to.task or to.spent.tokens):  # An agent of fleetd 0.1.0 was given its task before tasks were stored.
            to.task = as_task(mail.text)
    letter = Letter(next(tree.numbers), to.id, mail)
    if to.kind is not Kind.GUEST or mail.source is not Source.OUTCOME:
        tree.inboxes.setdefault(to.id, []).append(letter)
    tree.changes.posted.append(letter)
    tree.touch(to)


def take(tree: Tree, agent: AgentRecord, oldest: list[Letter] | None = None) -> list[Mail]:
    """The whole inbox, or for a guest its `oldest` letters as the journal has them."""
    held = tree.inboxes.pop(agent.id, [])
    letters = held if oldest is None else oldest
    if oldest and (newer := [letter for letter in held if letter.id > oldest[-1].id]):
        tree.inboxes[agent.id] = newer
    tree.changes.taken += letters
    return [letter.mail for letter in letters]


def check_room(tree: Tree, to: AgentRecord, source: Source, text: str, attached: Sequence[Attached] = ()) -> None:
    """Agents and the owner each have their own room, so that no agent can crowd the owner out."""
    unread = [len(letter.mail.text) for letter in inbox(tree, to) if letter.mail.source is source]
    if len(unread) >= sizes.INBOX_MESSAGES or sum(unread) + len(text) > sizes.INBOX_CHARS:
        raise over_limit(
            f"the inbox of {to.id} is full ({sizes.INBOX_MESSAGES} unread messages or {sizes.INBOX_CHARS:,} "
            "characters): write again when it has read them"
        )
    waiting = (each for letter in inbox(tree, to) for each in letter.mail.attachments)
    if attached and (too_much := excess([*waiting, *attached])):
        raise over_limit(
            f"with those that {to.id} has not read yet, the attachments come to more than {too_much}: "
            "send them when it has read the others"
        )


def excess(attached: Sequence[Attached]) -> str | None:
    """The limit that these attachments pass together, if there is one."""
    if sum(each.images for each in attached) > sizes.ATTACHED_IMAGES:
        return f"{sizes.ATTACHED_IMAGES} images"
    if sum(each.image_chars for each in attached) > sizes.ATTACHED_IMAGE_CHARS:
        return f"{sizes.ATTACHED_IMAGE_CHARS * 3 / 4e6:g} MB of images"
    if sum(each.chars for each in attached) > sizes.ATTACHED_CHARS:
        return f"{sizes.ATTACHED_CHARS:,} characters"
    return None


def send(tree: Tree, sender: AgentRecord, to: AgentRecord, text: str, attached: tuple[Attached, ...] = ()) -> None:
    """A message from one agent to another. It restarts no count and renews no clock."""
    if not to.live:
        raise wrong_state(f"{to.id} has ended ({to.outcome}), and only the owner or its parent can revive an agent")
    check_room(tree, to, Source.AGENT, text, attached)
    post(tree, to, Mail(Source.AGENT, text, sender.id, sender.name, attachments=attached))


def instructs(agent: AgentRecord, mail: Mail) -> bool:
    """Whether it comes from someone who sets this agent's task."""
    return mail.source is Source.OWNER or (mail.source is Source.AGENT and mail.sender == agent.parent)


def wakes(tree: Tree, agent: AgentRecord) -> bool:
    """Mail wakes an agent, except fleetd's notices and the results of workers that succeeded while others work."""
    letters = [letter for letter in inbox(tree, agent) if letter.mail.source is not Source.FLEETD]
    if not letters or agent.turn_outcome is not None:
        return False
    return agent.id not in tree.workers or any(letter.mail.outcome is not Outcome.DONE for letter in letters)


def as_task(instruction: str) -> str:
    return " ".join(instruction[:TASK_CHARS].split())


def describe_task(tree: Tree, guest: AgentRecord, text: str) -> None:
    """A guest gets no instruction that its task could be taken from."""
    guest.task = as_task(text)
    tree.touch(guest)


def mask_task(tree: Tree, agent: AgentRecord, instruction: str, masked: str) -> None:
    """A task is shown in lists and becomes a commit's subject, so it must hold no secret that is known."""
    if masked != instruction and agent.task == as_task(instruction):
        agent.task = as_task(masked)
        tree.touch(agent)
