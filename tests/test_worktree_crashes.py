"""kill -9 while a worktree is made, made again or removed."""

import asyncio
import os
import shutil
import signal
from contextlib import suppress
from copy import copy
from pathlib import Path

import pytest

from fleetd.workspace.process.subreaper import descendants
from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.daemon import eventually
from tests.support.folders import commit, git, lay_out
from tests.support.playing import bash, cast, results
from tests.support.scripts import held

FILES = 3_000
COUNT = bash("find . -name '*.txt' | wc -l; git status -s")
WHOLE = f"{FILES}\n[exit status 0]"


@pytest.fixture(autouse=True)
async def repository(daemon):
    await need_sandbox()
    commit(daemon.work, {f"{number // 100:02}/{number}.txt": "x" for number in range(FILES)})


async def kill_when(daemon, condition, *, git_too=True):
    """The right moment lasts a few milliseconds, so this polls without a pause. The condition must stay true."""

    def wait():
        while True:
            with suppress(OSError):
                if condition():
                    break
        for pid in (daemon.process.pid, *(descendants(daemon.process.pid) if git_too else ())):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    await asyncio.to_thread(wait)
    await daemon.process.wait()


def has(daemon, pattern):
    return any((daemon.state / "worktrees").glob(pattern))


async def nothing_is_left(daemon):
    await eventually(lambda: not has(daemon, "*/") and not any(daemon.state.glob("worktrees-notes/*")))
    await eventually(lambda: not git(daemon.work, "branch", "--list", "fleetd/*"))
    assert not list(daemon.work.glob(".git/worktrees/*"))


@pytest.mark.parametrize("git_too", [True, False])
async def test_a_crash_while_a_worktree_is_made_leaves_no_orphan(daemon, model, git_too):
    cast(model, trunk=[reply := held(says("done"))])
    spawning = asyncio.create_task(daemon.spawn("go", worktree=True))
    await kill_when(daemon, lambda: has(daemon, "*/01"), git_too=git_too)
    await asyncio.gather(spawning, return_exceptions=True)
    reply.until.set()
    await daemon.start()
    await nothing_is_left(daemon)


@pytest.mark.parametrize("git_too", [True, False])
async def test_after_a_crash_while_its_worktree_comes_back_an_agent_finds_every_file(daemon, model, git_too):
    cast(model, trunk=[says("one"), count := held(copy(COUNT))])
    id = (await daemon.run(worktree=True))["id"]
    await daemon.call("message", id=id, text="again")
    await kill_when(daemon, lambda: has(daemon, "*/01"), git_too=git_too)
    count.until.set()
    await daemon.start()
    assert ((await daemon.wait(id))["outcome"], results(model)) == ("done", [WHOLE])
    await nothing_is_left(daemon)


async def test_a_crash_while_a_worktree_is_removed_leaves_no_part_of_it(daemon, model):
    cast(model, trunk=[COUNT])
    agent = await daemon.agent(await daemon.spawn("go", worktree=True))
    await eventually(lambda: model.requests)
    await kill_when(daemon, lambda: not Path(agent["cwd"], "01").exists())
    await daemon.start()
    await nothing_is_left(daemon)


async def test_a_partial_checkout_of_an_earlier_release_is_completed_or_removed(daemon, model):
    cast(model, trunk=[calls("write", file_path="draft", content="mine"), says("one"), COUNT])
    trunk = await daemon.run(worktree=True)
    daemon.process.kill()
    await daemon.process.wait()
    shutil.rmtree(daemon.state / "worktrees-notes")
    shutil.rmtree(f"{trunk['cwd']}/07")
    next(daemon.work.glob(".git/worktrees/*/index")).unlink()
    orphan = daemon.state / "worktrees/lost-a2bcde"
    git(daemon.work, "worktree", "add", "--no-checkout", "-b", "fleetd/lost-a2bcde", str(orphan))
    lay_out(orphan, {"00/0.txt": "x"})
    await daemon.start()
    await daemon.call("message", id=trunk["id"], text="again")
    await daemon.wait(trunk["id"])
    assert results(model)[-1] == f"{FILES}\n?? draft\n[exit status 0]"
    # `git branch` would read each worktree's record too, and fail at one that is being deleted.
    await eventually(lambda: not git(daemon.work, "for-each-ref", "refs/heads/fleetd/lost-*"))
    assert not orphan.exists()
