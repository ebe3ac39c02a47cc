"""A policy is used again only while all that it was made from stays the same."""

import builtins
import io
import os
import threading

import pytest
from msgspec.structs import replace

from fleetd.workspace.paths import lookups
from fleetd.workspace.sandbox import policy, preparing
from tests.support.commands import listening, need_sandbox, open_bench


@pytest.fixture
async def bench(monkeypatch):
    await need_sandbox()
    with open_bench(monkeypatch) as opened:
        opened.git("init", "-q")
        opened.write("work/src/a.py", "")
        opened.write("home/.gitconfig", "[user]\nname = Before\n")
        async with opened.keep_shells():
            yield opened


@pytest.fixture
def builds(monkeypatch):
    made = []

    def build(*args, **options):
        made.append(policy.build_policy(*args, **options))
        return made[-1]

    monkeypatch.setattr(preparing, "build_policy", build)
    return made


async def settled(bench, **options):
    """The first commands make the folders that a policy looks for."""
    for _ in range(3):
        await bench.output("true", **options)
    return options


async def test_ordinary_work_needs_no_new_policy(bench, builds):
    options = await settled(bench)
    counts = []
    for _ in range(3):  # A file system that someone mounts meanwhile counts as a change.
        builds.clear()
        for command in ("echo x > src/b.py", "mv src/b.py b.py", "touch /tmp/c ~/c", "git add -A", "git status"):
            await bench.output(command, **options)
        counts.append(len(builds))
    assert 0 in counts


async def test_what_changes_between_two_commands_holds_for_the_second(bench):
    options = await settled(bench)
    bench.write("home/.gitconfig", "[user]\nname = After\n")
    assert await bench.output("git config user.name", **options) == "After"
    await bench.output("git init -q src/nested", **options)
    assert (await bench.run("touch src/nested/.git/hooks/pre-commit", **options)).is_error
    bench.git("config", "core.hooksPath", "src/hooks")
    assert (await bench.run("mkdir -p src/hooks && touch src/hooks/pre-commit", **options)).is_error
    with listening(bench.work / "s"):
        assert await bench.output("test -S s || echo covered", **options) == "covered"
    assert (await bench.run("touch b", **options | {"writable": False})).is_error


async def test_a_new_file_that_is_to_be_hidden_is_hidden_at_once(bench):
    options = await settled(bench, workspace=replace(bench.command("").workspace, hide=("**/*.key",)))
    bench.write("work/src/new.key", "private")
    assert "private" not in (await bench.run("cat src/new.key", **options)).text


@pytest.mark.parametrize("hide", [(), ("**/*.key",)])
def test_every_path_that_a_policy_looks_at_is_watched(bench, monkeypatch, hide):
    bench.write("work/a.key", "private")
    bench.write("home/.cache/pip/x", "")
    bench.write("home/tools/bin/tool", "", 0o755)
    bench.git("add", "-A")
    bench.git("init", "-q", "src/nested")
    env = {"PATH": f"{bench.home}/tools/bin:{os.defpath}"}
    command = bench.command("true", env=env, workspace=replace(bench.command("").workspace, hide=hide))
    looked_at, watched = set(), set()

    def note(owner, name):
        look = getattr(owner, name)

        def noted(path, *args, **options):
            if isinstance(path, str | os.PathLike) and lookups._recording.get():
                looked_at.add(os.path.normpath(path))
            return look(path, *args, **options)

        monkeypatch.setattr(owner, name, noted)

    def finish(dependencies):
        assert not dependencies.is_unwatched
        watched.update(map(os.path.normpath, dependencies._real))

    for name in ("stat", "lstat", "listdir", "scandir", "readlink", "access", "open"):
        note(os, name)
    note(builtins, "open")
    note(io, "open")
    monkeypatch.setattr(lookups._Dependencies, "finish", finish)
    preparing.Policies().of(command, threading.Event(), overlays=False, alone=True)
    monkeypatch.undo()
    theirs = {path for path in looked_at if path.startswith((str(bench.home), str(bench.work)))}
    assert len(theirs) > 50
    assert theirs - watched == set()
