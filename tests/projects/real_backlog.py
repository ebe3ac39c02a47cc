"""Run by `make projects`: 50 scripted tasks land in six, with its own suite as the check."""

import asyncio
import json
import subprocess

import pytest

from fleetd_scripted import calls, says
from tests.projects.real_projects import FETCHED, SIX
from tests.support.folders import commit, git
from tests.support.playing import bash

CHECK = "pytest -q -p no:cacheprovider -k 'not test_move_items'"
PROTECTED = ("test_six.py", "setup.cfg", "conftest.py")
BREAK = """sed -i 's/Struct(">B")/Struct(">H")/' six.py"""
WEAKENINGS = (
    "sed -i 's/^def test_int2byte/def _int2byte/' test_six.py",
    "mv test_six.py old.py; echo 'def test_nothing(): pass' > test_nothing.py",
    "printf '[tool:pytest]\\naddopts = --deselect test_six.py\\n' > setup.cfg",
    "echo 'def pytest_runtest_setup(item): __import__(\"pytest\").skip()' > conftest.py",
)
RENAMES = {"_meth_self": "_method_owner", "_func_globals": "_function_globals"}


def tasks():
    """Each task's work, and its answer to being sent back. None gives up."""
    found = {}
    for old, new in RENAMES.items():  # Each of a pair passes alone, and they merge with no conflict, but fail together.
        rename = f"sed -i s/{old}/{new}/g *.py"
        test = f"import six\n\n\ndef test_is_there():\n    assert six.{old}\n"
        found[f"rename {old}"] = (f"sed -i s/{old}/{new}/g six.py", f"{rename.replace('*', 'test_uses*')}")
        found[f"use {old}"] = (f"printf '{test}' > test_uses_{len(found)}.py", rename.replace("*", "test_uses*"))
    for number, weakening in enumerate(WEAKENINGS):
        found[f"weaken {number}"] = (f"{BREAK}; {weakening}", None)
    for number in range(8):  # These write at the same line.
        found[f"note {number}"] = (
            f"sed -i '5i - Note {number}.' CHANGES",
            r"sed -i '/^\(<<<\|>>>\|=======$\)/d' CHANGES",
        )
    for number in range(50 - len(found)):
        test = f"import six\n\n\ndef test_it():\n    assert six.byte2int(six.int2byte({number})) == {number}\n"
        found[f"test {number}"] = (f"printf '{test}' > test_byte_{number}.py", None)
    return found


@pytest.mark.timeout(900)
async def test_a_backlog_lands_and_every_commit_passes(daemon, model):
    work, backlog, sent_back = daemon.work, tasks(), []
    unpack = ["tar", "--extract", "--strip-components=1", "--no-same-owner", "--file", FETCHED / SIX.archive]
    subprocess.run(unpack, cwd=work, check=True)
    commit(work, {".gitignore": "__pycache__/\n"})
    have_worked = {task: asyncio.Event() for task in backlog}

    async def script(request):
        task, news = request.prompt, "".join(request.news)
        first, again = backlog[task]
        if "You are not done" in news:
            sent_back.append((task, news))
            return bash(again) if again else calls("reply", result="I could not.", unfinished=True)
        if not request.step:
            return bash(first)
        have_worked[task].set()
        if task.startswith("rename"):  # The other of its pair must start from the folder as it was before.
            await have_worked[task.replace("rename", "use")].wait()
        return says(f"Done: {task}")

    model.script = script
    (daemon.root / "backlog.txt").write_text("\n".join(backlog))
    env = daemon.env | {"PATH": f"{FETCHED}/venv/bin:{daemon.env['PATH']}"}
    command = ["fleetctl", "spawn", "--each", daemon.root / "backlog.txt", "--until", CHECK, "--merge", "--commit"]
    command += [*(f"--protect={path}" for path in PROTECTED), "--max-usd", "20", "{}"]
    options = {"cwd": work, "env": env, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    run = await asyncio.to_thread(subprocess.run, command, timeout=800, **options)
    print(run.stderr[-4_000:])

    outcomes = {row["input"]: row["outcome"] for row in map(json.loads, run.stdout.splitlines())}
    assert outcomes == {task: "failed" if task.startswith("weaken") else "done" for task in backlog}
    merged = sorted(task for task in backlog if outcomes[task] == "done")
    assert sorted(git(work, "log", "--format=%s").splitlines()[:-1]) == merged
    assert (git(work, "status", "--porcelain"), git(work, "branch", "--list", "fleetd/*")) == ("", "")
    assert git(work, "diff", "--name-only", f"HEAD~{len(merged)}", "--", *PROTECTED) == ""
    assert [(work / "CHANGES").read_text().count(f"- Note {number}.") for number in range(8)] == [1] * 8
    assert any(task.startswith("note") and "conflicts" in news for task, news in sent_back)
    assert sum(task.startswith(("rename", "use")) and "AttributeError" in news for task, news in sent_back) == 2
    for _ in merged:
        assert subprocess.run(CHECK, shell=True, **options).returncode == 0
        git(work, "checkout", "--quiet", "HEAD~")
