"""A file in a workspace never widens a limit, also where the workspace holds the daemon's config or state."""

import pytest

from fleetd_scripted import calls
from tests.support.commands import need_sandbox
from tests.support.daemon import InProcess, eventually
from tests.support.folders import lay_out
from tests.support.playing import bash, cast

WIDER = "[limits]\nfuel = 9\n"
CONFIG = "deep/fleetd/config.toml"
TRIES = f"""
widen() {{ mkdir -p deep/fleetd; printf '{WIDER}' | tee {CONFIG} dotfiles/config.toml; }}
widen; rm -f {CONFIG}; widen; mv deep/fleetd deep/old; widen; mv deep old; mv dotfiles old-dotfiles; widen
touch project/works; sleep 100
"""


@pytest.fixture
async def fleet(tmp_path, model, clock, monkeypatch):
    await need_sandbox()
    daemon = InProcess(tmp_path, model, clock)
    daemon.config, daemon.state = daemon.work / CONFIG, daemon.work / "var/state"
    monkeypatch.setenv("HOME", str(daemon.home))
    (daemon.work / "project").mkdir()
    await daemon.start()
    yield daemon
    await daemon.stop()


@pytest.mark.parametrize(
    ("real", "link", "target"),
    [
        (None, None, None),
        (f"work/{CONFIG}", None, None),
        ("work/dotfiles/config.toml", CONFIG, "../../dotfiles/config.toml"),
        ("home/config.toml", CONFIG, "../../../home/config.toml"),
        ("home/fleetd/config.toml", "deep", "../home"),
    ],
    ids=["missing", "present", "linked within", "linked out", "folder linked out"],
)
async def test_no_tool_or_command_changes_the_config_even_while_it_runs(fleet, model, real, link, target):
    if real:
        lay_out(fleet.root, {real: "[limits]\nfuel = 3\n"})
    if link:
        (fleet.work / link).parent.mkdir(parents=True, exist_ok=True)
        (fleet.work / link).symlink_to(target)
    writes = [calls("edit", file_path=CONFIG, old_string="3", new_string="9")]
    writes.append(calls("write", file_path=CONFIG, content=WIDER))
    cast(model, trunk=[*writes, bash(TRIES)])
    trunk = await fleet.spawn()
    await eventually((fleet.work / "project/works").exists)
    assert (await fleet.run(name="next"))["fuel"] == 3
    await fleet.call("agent_cancel", id=trunk)
    assert (await fleet.run(name="last"))["fuel"] == 3


async def test_the_state_folder_cannot_be_read_changed_or_moved_and_is_no_part_of_a_diff(fleet, model):
    script = "ls -A var/state; touch var/state/api-key; mv var/state var/old; mv var old; touch made"
    cast(model, trunk=[bash(script), calls("write", file_path="var/state/api-key", content="x")])
    trunk = await fleet.run()
    assert "journal" not in model.requests[-1].heard
    assert ((fleet.state / "journal.db").exists(), (fleet.state / "api-key").exists()) == (True, False)
    assert [file["path"] for file in (await fleet.call("diff", id=trunk["id"]))["files"]] == ["made"]
