"""The person replaces a protected or hidden path while a command runs."""

import asyncio
import shutil

import pytest

from fleetd.workspace.paths import inotify
from fleetd.workspace.sandbox import bubblewrap, live_mounts, mount_watch
from tests.support.commands import need_sandbox, open_bench
from tests.support.daemon import eventually


@pytest.fixture(params=["watched", "polled"])
async def bench(request, monkeypatch):
    await need_sandbox()
    if request.param == "polled":
        monkeypatch.setattr(inotify, "add_watch", lambda *_: None)
    with open_bench(monkeypatch) as opened:
        opened.git("init")
        yield opened


@pytest.fixture
def meanwhile(bench, monkeypatch):
    """Starts a command, does something outside, and lets the command go on once fleetd has reacted."""
    reacted, pause = [], mount_watch.MountWatch._pause
    monkeypatch.setattr(mount_watch.MountWatch, "_pause", lambda self: (pause(self), reacted.append(True)))

    async def run(act, then, **changes):
        text = f"touch /tmp/started; until [ -e /tmp/go ]; do sleep 0.01; done; {then}"
        running, tmp = asyncio.create_task(bench.run(text, **changes)), bench.state / "scratch/a1/tmp"
        await eventually((tmp / "started").exists)
        act()
        await eventually(lambda: reacted)
        (tmp / "go").touch()
        return await running

    return run


async def test_git_config_leaves_the_config_read_only_and_the_command_running(bench, meanwhile):
    finished = await meanwhile(lambda: bench.git("config", "a.b", "mine"), "git config a.b; ! echo x >> .git/config")
    assert (finished.text.split("\n")[0], finished.is_error) == ("mine", False)
    assert "Read-only" in finished.text


async def test_a_hooks_folder_that_is_moved_away_and_made_anew_is_covered(bench, meanwhile):
    def renew():
        (bench.work / ".git/hooks").rename(bench.work / ".git/old")
        (bench.work / ".git/hooks").mkdir()

    assert not (await meanwhile(renew, "! touch .git/hooks/pre-commit && ! mv .git/hooks moved")).is_error


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("replaced", ["deep/config.toml", "deep"])
async def test_a_hidden_file_stays_hidden(bench, meanwhile, writable, replaced):
    bench.hidden.append(str(bench.write("work/deep/config.toml", "hush")))

    def save():
        bench.write("home/deep/config.toml", "hush again")
        (bench.work / replaced).rename(bench.work / "old")
        (bench.home / replaced).rename(bench.work / replaced)

    finished = await meanwhile(save, "cat deep/config.toml; echo end", writable=writable)
    assert ("hush" in finished.text, "end" in finished.text) == (False, True)


async def test_a_command_is_stopped_when_a_protected_path_stays_away(bench, meanwhile, monkeypatch):
    monkeypatch.setattr(mount_watch, "_COMES_BACK_SECONDS", 0.05)
    finished = await meanwhile(lambda: shutil.rmtree(bench.work / ".git/hooks"), "mkdir .git/hooks")
    assert (finished.is_error, "was removed from outside" in finished.text) == (True, True)
    assert not (bench.work / ".git/hooks").exists()


async def test_a_command_is_stopped_when_a_path_cannot_be_covered_again(bench, meanwhile, monkeypatch):
    monkeypatch.setattr(live_mounts, "_BOOT", "raise SystemExit(1)")
    finished = await meanwhile(lambda: bench.git("config", "a.b", "mine"), "git config a.b theirs")
    assert (finished.is_error, "could not be protected again" in finished.text) == (True, True)
    assert bench.git("config", "a.b") == "mine\n"


async def test_a_start_is_repeated_if_a_path_was_replaced_before_the_watch_began(bench, monkeypatch):
    complaint = f"bwrap: Can't bind mount {bench.work}/.git/config"
    spoiled, arguments = [["/bin/sh", "-c", 'echo "$0"; exit 1', complaint]], bubblewrap.arguments
    monkeypatch.setattr(bubblewrap, "arguments", lambda *args: spoiled.pop() if spoiled else arguments(*args))
    assert (await bench.output("echo ran"), spoiled) == ("ran", [])


async def test_commands_start_and_run_while_the_config_is_replaced_again_and_again(bench):
    async def configure():
        for number in range(40):
            await asyncio.to_thread(bench.git, "config", "a.b", number)
            await asyncio.sleep(0.02)

    person = asyncio.create_task(configure())
    while not person.done():
        assert await bench.output("set -m; sleep 0.05; echo ran") == "ran"
