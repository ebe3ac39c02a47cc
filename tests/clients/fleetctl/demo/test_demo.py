import json
import signal
from pathlib import Path

import pytest

from fleetctl.demo import scenes
from fleetctl.demo.run import _play
from fleetctl.exits import CommandError
from tests.support.terminal import on_terminal
from tests.support.waiting import eventually


@pytest.fixture
def bare(unstarted):
    """A machine with no git and no bubblewrap, whose own daemon, config and key must not be touched."""
    (unstarted.root / "tmp").mkdir()
    unstarted.config.write_text("this is not TOML")
    unstarted.env |= {"PATH": "/nowhere", "TMPDIR": str(unstarted.root / "tmp")}
    return unstarted


def files(fleet):
    return sorted(fleet.root.rglob("*"))


def processes_of(fleet):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [process] if bytes(fleet.root / "tmp") in (process / "environ").read_bytes() else []
        except OSError:
            continue
    return found


async def test_the_demo_summarises_the_real_files_and_leaves_nothing(bare, model):
    for path, text in {
        "src/pie/__init__.py": '"""Bakes pies."""\n',
        "src/pie/crust.py": "",
        "we[b] é/package.json": '{\n  "description": "Sells \x1b[2Jthem"\n}\n',
        "AGENTS.md": "Be brief. " * 3000,
    }.items():
        (bare.work / path).parent.mkdir(parents=True, exist_ok=True)
        (bare.work / path).write_text(text)
    before = files(bare)
    status, out, err = await bare.fleetctl("demo")
    assert (status, err) == (0, "")
    assert "scripted" in out
    assert "• src/pie: 2 files. Bakes pies." in out
    assert "• we[b] é: 1 file. Sells" in out
    assert (out.count("✓"), "\x1b" in out) == (4, False)
    await eventually(lambda: not processes_of(bare))
    assert (files(bare), model.requests) == (before, [])


async def test_the_demo_works_in_an_empty_home_folder(bare):
    status, out, _ = await bare.fleetctl("demo", "--json", env={"HOME": str(bare.work)})
    assert status == 0
    assert [trunk["outcome"] for trunk in json.loads(out)["scenes"].values()] == ["done"] * 3
    assert list(bare.work.iterdir()) == []


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGHUP, 5)])
async def test_a_demo_that_is_stopped_leaves_nothing(bare, how, status):
    before = files(bare)
    async with on_terminal(bare, "demo") as terminal:
        await terminal.shows("running")
        terminal.child.kill(how)
        assert await terminal.exits() == status
    await eventually(lambda: not processes_of(bare))
    assert files(bare) == before


async def test_a_scene_that_does_not_go_as_told_fails_the_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scenes, "SPAWN_FUEL", 1)
    with pytest.raises(CommandError, match="should have shown this: The chain ended after 2 generations"):
        await _play(as_json=True)
