import ast
from pathlib import Path

import fleetd
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree_records import TreeRecord

FACTS = {*AgentRecord.__struct_fields__, *TreeRecord.__struct_fields__, "changes"}
RECORDS = {"agent", "child", "parent", "owner", "worker", "trunk", "tree", "record"}


def changed_facts(source):
    """Each assignment or deletion, in `source`, whose target is a fact of an agent or a tree, or a part of one."""
    for target in ast.walk(ast.parse(source)):
        if isinstance(getattr(target, "ctx", None), ast.Store | ast.Del):
            for part in ast.walk(target):
                if isinstance(part, ast.Attribute) and part.attr in FACTS:
                    holder = getattr(part.value, "attr", None) or getattr(part.value, "id", "")
                    if holder.lstrip("_") in RECORDS and part not in ast.walk(getattr(target, "slice", ast.Pass())):
                        yield ast.unparse(target)


def test_only_the_rules_change_the_facts_of_an_agent_or_a_tree():
    assert list(changed_facts("self._agent.steps += 1; del tree.record.worktrees[id]; seen[agent.id] = 1")) == [
        "self._agent.steps",
        "tree.record.worktrees[id]",
    ]
    root = Path(fleetd.__file__).parent
    outside = [path for path in root.rglob("*.py") if path.parent != root / "fleet"]
    assert [(path.name, fact) for path in outside for fact in changed_facts(path.read_text())] == []
