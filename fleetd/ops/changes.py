"""`diff` and `undo`."""

from fleetd.agent import prompts
from fleetd.fleet import mail
from fleetd.fleet.findings import clip
from fleetd.fleet.gates import Gate
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.agents import Kind
from fleetd.protocol.errors import wrong_state
from fleetd.protocol.params import Diff, Undo
from fleetd.protocol.results import Changes, Mail, Source
from fleetd.workspace.snapshots.undo import Choice

_LIST_CHARS = 2_000


async def diff(request: Request, params: Diff) -> Changes:
    agent, resources = request.find(params.id)[1], request.runtime.resources
    async with resources.locked(agent.tree):
        tree, _ = request.committer.loader.get(agent.id)
        return await resources.checkpoints.diff(tree, agent.root, params.checkpoint, patch=params.patch)


async def undo(request: Request, params: Undo) -> Changes:
    agent, resources = request.find(params.id)[1], request.runtime.resources
    await request.stopped(request.committer.loader.get(agent.tree)[1])
    async with resources.locked(agent.tree):
        tree, agent = request.committer.loader.get(agent.id)
        if not tree.at_rest:
            raise wrong_state(f"the tree of {agent.id} is still at work: wait for it, or cancel or interrupt it first")
        choice = Choice(params.paths, params.uncertain, params.keep_later)
        changes = await resources.checkpoints.undo(tree, agent.root, params.checkpoint, choice)
        tree, agent = request.committer.loader.get(agent.id)
        resources.checkpoints.announce(agent, agent.root, changes.files)
        if agent.kind is not Kind.GUEST and (changes.files or changes.git):
            files = clip(", ".join(change.path for change in (*changes.git, *changes.files)), _LIST_CHARS)
            verb = "undone" if changes.undone else "brought back"
            mail.post(tree, agent, Mail(Source.FLEETD, prompts.UNDONE.format(verb=verb, files=files)))
        request.committer.commit(tree)
        return changes


_DIFF = "What a turn changed in the agent's workspace, by tools or by commands, whichever agent of the tree did it."
_UNDO = (
    "Put back the files and git refs that a turn changed, and nothing that others did; a second `undo` brings the "
    "changes back. It refuses if one of the files has changed since the turn, or while the tree is at work."
)
OPERATIONS = [
    Operation("diff", Gate.OWNER, Via.METHOD, Diff, diff, _DIFF, Changes),
    Operation("undo", Gate.OWNER, Via.METHOD, Undo, undo, _UNDO, Changes),
]
