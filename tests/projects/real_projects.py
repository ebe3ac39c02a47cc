"""Run by `make projects`, which fetches what these need. The model is scripted, and all else is real."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec import Struct

from fleetd_scripted import calls
from tests.support.folders import commit, git, picture
from tests.support.playing import bash, cast, results

FETCHED = Path(os.environ["PROJECTS"])


class Project(Struct):
    archive: str
    file: str
    right: str
    wrong: str
    tests: str
    passed: str


SIX = Project(
    "six-1.17.0.tar.gz",
    "six.py",
    'struct.Struct(">B").pack',
    'struct.Struct(">H").pack',
    "python -m pytest -q test_six.py -k 'not test_move_items'",  # those import tkinter and gdbm, which may be missing
    " passed",
)
MINIMIST = Project(
    "minimist-1.2.8.tgz",
    "index.js",
    "setArg(key, false, arg);",
    "setArg(key, 'no', arg);",
    "npx tape 'test/**/*.js'",
    "# ok",
)


async def fleetctl(daemon, *args):
    """From a terminal in which the fetched virtualenv is active. The daemon's own PATH lacks it."""
    status, out, err = await daemon.fleetctl(*args, env={"PATH": f"{FETCHED}/venv/bin:{daemon.env['PATH']}"})
    assert status == 0, err
    return out, err


def sources(root):
    made = {".git", "__pycache__", ".pytest_cache"}
    return {path: entry for path, entry in picture(root).items() if made.isdisjoint(Path(path).parts)}


@pytest.mark.parametrize("project", [SIX, MINIMIST], ids=["python", "node"])
async def test_an_agent_mends_a_planted_bug_and_diff_and_undo_give_the_right_bytes(daemon, model, project):
    work, file = daemon.work, daemon.work / project.file
    unpack = ["tar", "--extract", "--strip-components=1", "--no-same-owner", "--file", FETCHED / project.archive]
    subprocess.run(unpack, cwd=work, check=True)
    if project is MINIMIST:
        shutil.copytree(FETCHED / "node/node_modules", work / "node_modules", symlinks=True)
    original = file.read_bytes()
    file.write_bytes(original.replace(project.right.encode(), project.wrong.encode()))
    commit(work, {".gitignore": "node_modules/\n__pycache__/\n.pytest_cache/\n"})
    planted = sources(work)

    mend = calls("edit", file_path=project.file, old_string=project.wrong, new_string=project.right)
    cast(model, trunk=[bash(project.tests), calls("read", file_path=project.file), mend, bash(project.tests)])
    _, progress = await fleetctl(daemon, "spawn", "--name", "trunk", "--approvals", "deny", "make the tests pass")
    before, *_, after = results(model)
    assert (before.endswith("[exit status 1]"), "fail" in before) == (True, True), before
    assert (after.endswith("[exit status 0]"), project.passed in after) == (True, True), after
    assert (file.read_bytes(), project.file in progress) == (original, True)

    patch, _ = await fleetctl(daemon, "diff", "trunk")
    await fleetctl(daemon, "undo", "trunk")
    assert (sources(work), git(work, "status", "--porcelain")) == (planted, "")
    git(work, "apply", stdin=patch.encode())
    assert sources(work) == planted | {project.file: (planted[project.file][0], original)}


async def test_a_read_only_agent_calls_a_real_mcp_server(daemon, model):
    daemon.config.write_text('[mcp_servers.time]\ncommand = "mcp-server-time"\nread_only = ["convert_time"]\n')
    ask = calls("mcp__time__convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
    cast(model, trunk=[ask])
    await fleetctl(daemon, "spawn", "--name", "trunk", "--access", "read", "what is noon UTC in Tokyo?")
    assert "T21:00:00+09:00" in json.loads(results(model)[0])["target"]["datetime"]
