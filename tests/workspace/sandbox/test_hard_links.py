import os
import random
import shutil
import subprocess
from contextlib import suppress

import pytest

from fleetd.workspace.paths import atomic
from fleetd.workspace.sandbox import hard_links, link_index
from tests.support.commands import need_sandbox, open_bench


@pytest.fixture(params=["read each time", "watched", "few watches"])
async def bench(request, monkeypatch):
    await need_sandbox()
    monkeypatch.setattr(hard_links, "SPARE_BYTES", 0)
    if request.param != "read each time":
        monkeypatch.setattr(link_index, "WORTH_WATCHING", 0)
    if request.param == "few watches":
        monkeypatch.setattr(link_index, "_most_watches", lambda: 4)
    with open_bench(monkeypatch) as opened:
        yield opened
    for index in list(link_index._watching):
        index.stop_watching()


def link(bench, source, name):
    (bench.root / name).parent.mkdir(parents=True, exist_ok=True)
    os.link(bench.root / source, bench.root / name)
    return bench.root / name


async def test_a_patch_reaches_the_workspace_and_not_the_cache(bench):
    cached = bench.write("home/cache/six.py", "good\n", 0o444)
    inside = link(bench, cached, "work/.venv/six.py")
    assert await bench.output("cd .venv; cat six.py; chmod 600 six.py; echo patched >> six.py") == "good"
    assert (cached.read_text(), cached.stat().st_mode & 0o777, inside.read_text()) == (
        "good\n",
        0o444,
        "good\npatched\n",
    )


async def test_a_copy_keeps_the_mode_the_time_and_the_links_inside(bench):
    cached = bench.write("home/tool", "good", 0o751)
    os.utime(cached, ns=(1, 123_456_789))
    one, two = link(bench, cached, "work/one"), link(bench, cached, "work/deep/two")
    await bench.output("true")
    assert (one.samefile(two), one.samefile(cached), one.read_text()) == (True, False, "good")
    assert (one.stat().st_mode, one.stat().st_mtime_ns) == (cached.stat().st_mode, 123_456_789)
    assert sorted(os.listdir(bench.work)) == ["deep", "one"]


async def test_links_within_the_workspace_undos_own_and_a_readers_are_left_alone(bench):
    one, large = bench.write("work/one", ""), bench.write("work/large", "")
    link(bench, one, "work/deep/two")
    for device in (1, 2):  # A disk can get another number at a reboot, and undo then links the file again.
        link(bench, large, f"state/snapshots/links/{device}-{large.stat().st_ino}")
    await bench.output("true")
    link(bench, one, "home/three")
    await bench.output("true", writable=False)
    assert (one.stat().st_nlink, large.stat().st_nlink) == (3, 3)


async def test_links_that_the_person_makes_between_commands_are_noticed(bench):
    bench.write("work/src/deep/a", "good\n")
    for _ in range(2):
        await bench.output("true")
    subprocess.run(["cp", "-al", bench.work / "src", bench.home / "backup"], check=True)
    await bench.output("echo more >> src/deep/a")
    link(bench, bench.home / "backup/deep/a", "work/src/deep/new/b")
    await bench.output("echo more >> src/deep/new/b")
    assert (bench.home / "backup/deep/a").read_text() == "good\n"


async def test_a_worktrees_command_does_not_reach_a_clone_through_the_shared_objects(bench):
    bench.git("init")
    bench.git("-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "--allow-empty", "-m", "first")
    bench.git("clone", bench.work, bench.home / "clone")
    bench.git("worktree", "add", bench.root / "tree")
    spoil = 'for f in "$(git rev-parse --git-common-dir)"/objects/??/*; do chmod u+w "$f"; echo > "$f"; done'
    await bench.output(spoil, cwd=bench.root / "tree")
    assert bench.git("log", "--format=%s", cwd=bench.home / "clone") == "first\n"


async def test_another_name_of_a_hook_cannot_be_written(bench):
    bench.git("init")
    hook = link(bench, bench.write("work/check", "mine"), "work/.git/hooks/pre-commit")
    assert (await bench.run("echo theirs > check")).is_error
    assert (hook.read_text(), hook.stat().st_nlink) == ("mine", 2)


async def test_on_a_full_disk_linked_files_are_read_only_until_there_is_room(bench, monkeypatch):
    for number in range(120):
        link(bench, bench.write(f"home/cache/{number}", "good\n"), f"work/.venv/{number % 60}/{number}")
    with monkeypatch.context() as full:
        full.setattr(hard_links, "SPARE_BYTES", 1 << 62)
        full.setattr(atomic, "_FICLONE", 0)
        finished = await bench.run("cat .venv/7/7; touch other; echo patched >> .venv/7/7")
    assert finished.text.startswith("good\n")
    assert "read-only for this command: .venv. " in finished.text
    assert (sorted(os.listdir(bench.work)), len(os.listdir(bench.work / ".venv/7"))) == ([".venv", "other"], 2)
    assert await bench.output("echo patched >> .venv/7/7") == ""
    assert (bench.home / "cache/7").read_text() == "good\n"


async def test_a_file_that_the_person_is_writing_is_not_replaced_under_them(bench):
    log = link(bench, bench.write("home/log", ""), "work/log")
    with log.open("a") as writing:
        assert "open for writing" in (await bench.run("echo theirs >> log")).text
        writing.write("mine")
    assert log.read_text() == "mine"


async def test_a_copy_that_a_crash_left_is_removed(bench):
    bench.write(f"work/{link_index.COPY_PREFIX}earlier-1", "half")
    assert await bench.output("ls -A") == ""


def test_the_index_agrees_with_the_disk_whatever_happens_between_two_looks(bench):
    choose = random.Random(7).choice

    def anywhere():
        return bench.root.joinpath(choose(["work", "work", "home"]), *(choose("abc") for _ in range(choose([1, 2, 3]))))

    acts = [os.link, os.link, os.rename, os.rename, lambda a, _: a.unlink(), lambda a, _: shutil.rmtree(a)]
    acts += [lambda a, _: a.touch(), lambda a, _: a.touch(), lambda a, _: a.parent.mkdir(parents=True)]
    seen = 0
    for _ in range(1_500):
        for _ in range(choose([1, 5, 30])):
            with suppress(OSError):
                choose(acts)(anywhere(), anywhere())
        files = {str(path): path.stat().st_nlink for path in bench.work.rglob("*") if path.is_file()}
        with link_index.link_index(str(bench.work), frozenset(), "") as index:
            found = {path: count for _, count, paths in index.names() for path in paths}
        assert found == {path: count for path, count in files.items() if count > 1}
        seen += len(found)
    assert seen > 100
