"""`diff` and `undo`."""

from msgspec.structs import replace

from fleetd.agent import prompts
from fleetd.fleet import mail
from fleetd.fleet.findings import clip
from fleetd.fleet.gates import Gate
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.ops import merges
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.errors import invalid, wrong_state
from fleetd.protocol.params import Diff, Undo
from fleetd.protocol.results import Changes, Mail, Source
from fleetd.workspace.paths.check_files import check_files
from fleetd.workspace.snapshots.undo import Choice

_LIST_CHARS = 2_000


async def diff(request: Request, params: Diff) -> Changes:
    agent, resources = request.find(params.id)[1], request.runtime.resources
    patch, paths = params.patch, params.paths
    if params.all and params.checkpoint is not None:
        raise invalid("all: it covers every checkpoint, so leave out either it or `checkpoint`")
    if params.checkpoint is None and merges.stands_for_a_merge(agent):
        changes = await merges.diff(request, agent, patch=patch, paths=paths)
    else:
        async with resources.locked(agent.tree):
            tree, _ = request.committer.loader.get(agent.id)
            checkpoints, root = resources.checkpoints, _root_of(agent)
            if params.all:
                changes = await checkpoints.diff_all(tree, root, patch=patch, paths=paths)
            else:
                changes = await checkpoints.diff(tree, root, params.checkpoint, patch=patch, paths=paths)
    changed = (change.path for change in changes.files)
    return replace(changes, checks_changed=check_files(changed, agent.check.command if agent.check else ""))


def _root_of(agent: AgentRecord) -> str:
    """Once a worker's own merge has arrived, its changes are in the folder, and no longer in its worktree."""
    has_merged = agent.merge is not None and agent.merge.is_automatic and agent.merge.arrived and not agent.live
    return agent.merge.root if agent.merge and has_merged else agent.root


async def undo(request: Request, params: Undo) -> Changes:
    agent, resources = request.find(params.id)[1], request.runtime.resources
    await request.stopped(request.committer.loader.get(agent.tree)[1])
    if params.checkpoint is None and merges.stands_for_a_merge(agent := request.find(agent.id)[1]):
        if params.paths:
            raise invalid("paths: a merge or a discard is taken back whole, so name no path")
        return await merges.undo(request, agent.id)
    async with resources.locked(agent.tree):
        tree, agent = _at_rest(request, agent.id)
        choice = Choice(params.paths, params.uncertain, params.keep_later)
        changes = await resources.checkpoints.undo(tree, _root_of(agent), params.checkpoint, choice)
        _tell_of(request, agent.id, _root_of(agent), changes)
        return changes


async def rewind(request: Request, id: str, turn: int, *, keep_later: bool) -> Changes:
    """Put the agent's files back as they were at the end of a turn."""
    loader, resources = request.committer.loader, request.runtime.resources
    await request.stopped(loader.get(tree_id := loader.get(id)[1].tree)[1])
    async with resources.locked(tree_id):
        tree, agent = _at_rest(request, id)
        changes = await resources.checkpoints.rewind(tree, agent, turn, keep_later=keep_later)
        _tell_of(request, id, agent.root, changes)
        return changes


def _at_rest(request: Request, id: str) -> tuple[Tree, AgentRecord]:
    tree, agent = request.committer.loader.get(id)
    if not tree.at_rest:
        raise wrong_state(f"the tree of {agent.id} is still at work: wait for it, or cancel or interrupt it first")
    return tree, agent


def _tell_of(request: Request, id: str, root: str, changes: Changes) -> None:
    """Tell the clients and the agent what an undo did."""
    tree, agent = request.committer.loader.get(id)
    request.runtime.resources.checkpoints.announce(agent, root, changes.files)
    if tree.has_model(agent) and (changes.files or changes.git):
        files = clip(", ".join(change.path for change in (*changes.git, *changes.files)), _LIST_CHARS)
        verb = "undone" if changes.undone else "brought back"
        mail.post(tree, agent, Mail(Source.FLEETD, prompts.UNDONE.format(verb=verb, files=files)))
    request.committer.commit(tree)


_DIFF = (
    "What a turn, or with `all` the whole run, changed in the agent's workspace, by tools or by commands, whichever "
    "agent of the tree did it."
)
_UNDO = (
    "Put back the files and git refs that a turn changed, and nothing that others did; a second `undo` brings the "
    "changes back. It refuses if one of the files has changed since the turn, or while the tree is at work."
)
OPERATIONS = [
    Operation("diff", Gate.OWNER, Via.METHOD, Diff, diff, _DIFF, Changes),
    Operation("undo", Gate.OWNER, Via.METHOD, Undo, undo, _UNDO, Changes),
]
