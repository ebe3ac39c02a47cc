"""Run by `make projects`: the skills, agent files and commands that two npm packages ship."""

import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.setup.scan import scan
from fleetd_scripted import calls
from tests.support.playing import cast, hire, results

FETCHED = Path(os.environ["PROJECTS"])
SDD = "package/templates/agents"
PACKAGES = {
    "claude-flow-cli": {f"package/.claude/{name}": f".claude/{name}" for name in ("agents", "commands", "skills")},
    "cc-sdd": {
        f"{SDD}/claude-code-skills/skills": ".claude/skills",
        f"{SDD}/claude-code-agent/agents": ".claude/agents",
        f"{SDD}/claude-code-agent/commands": ".claude/commands/kiro",
    },
}


def install(package, project):
    with tarfile.open(next(FETCHED.glob(f"{package}-*.tgz"))) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            for source, target in PACKAGES[package].items():
                if member.name.startswith(f"{source}/") and ".." not in member.name:
                    path = project / target / member.name.removeprefix(f"{source}/")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(archive.extractfile(member).read())


def with_blank_lines(data):
    """They go around the file, and before each key of its front matter."""
    head, dashes, body = data.partition(b"\n---\n") if data.startswith(b"---") else (b"", b"", data)
    return b"\n\n" + re.sub(rb"\n(?=[\w-]+:)", b"\n\n", head) + dashes + b"\n" + body + b"\n\n"


@pytest.mark.parametrize("package", PACKAGES)
def test_every_file_loads_or_has_a_cause_however_it_was_saved(package, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    install(package, project := tmp_path / "project")
    clean = scan(Workspace(str(project)))
    assert len(clean.skills) == len(list(project.glob(".claude/skills/*/SKILL.md")))
    assert len(clean.commands) == len(list(project.glob(".claude/commands/**/*.md")))
    agents = {str(path.relative_to(project)) for path in project.glob(".claude/agents/**/*.md")}
    unused = {each.path for each in clean.unused if "has the name" in each.why}
    assert agents - {role.label for role in clean.roles.values()} <= unused
    for saved in (lambda data: b"\xef\xbb\xbf" + data, lambda data: data.replace(b"\n", b"\r\n"), with_blank_lines):
        shutil.rmtree(project)
        install(package, project)
        for path in project.rglob("*.md"):
            path.write_bytes(saved(path.read_bytes()))
        assert scan(Workspace(str(project))) == clean


async def test_an_agent_runs_a_real_command_loads_a_real_skill_and_gives_a_real_role(fleet, model):
    install("cc-sdd", fleet.work)
    setup = scan(Workspace(str(fleet.work)))
    skill = next(each for each in setup.skills.values() if each.for_model)
    role = next(each for each in setup.roles.values() if "bash" not in each.tools)
    cast(model, trunk=[calls("skill", name=skill.name), hire("kid", role=role.name)])
    assert (await fleet.run("/kiro:spec-init a photo album"))["outcome"] == "done"
    assert setup.commands["kiro:spec-init"].body.splitlines()[0] in model.requests[0].heard
    assert skill.body in results(model)[0]
    assert (role.prompt in model.of("kid")[0].heard, "bash" in model.of("kid")[0].tools) == (True, False)
