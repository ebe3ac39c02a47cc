"""The allow-list of a tree, for its commands and its `web_fetch` calls."""

from fleetd.fleet import hosts
from fleetd.fleet.tree import Tree
from fleetd.workspace.network.routes import AllowList


def allow_list(tree: Tree) -> AllowList:
    trunk = tree.trunk
    workspaces = [trunk.cwd]
    if trunk.worktree:  # What is merged from there ends up in the checkout.
        workspaces.append(trunk.worktree.checkout or trunk.worktree.repository)
    return AllowList(lambda: hosts.of_tree(tree), tree.record.grants.env, workspaces)
