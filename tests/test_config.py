import os
import re
from pathlib import Path

import pytest

from fleetd.config import MOST_CHARS, read_settings
from fleetd.model.prices import ModelSettings
from fleetd.protocol.agents import LimitChoices
from fleetd.protocol.errors import FleetError
from fleetd.protocol.params import McpServer
from fleetd.runtime.settings import AllowRules, Settings

MANUAL = (Path(__file__).parents[1] / "docs" / "configuration.md").read_text(encoding="utf-8")
ORDINARY = 'notify_command = ["notify-send", "Terminé"]  # café\n\n[limits]\nceiling = "1h30m"\nmax_tree_usd = 5\n'


@pytest.fixture
def read(tmp_path):
    def read(text, **environ):
        (tmp_path / "config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_settings(str(tmp_path / "config.toml"), environ)

    return read


def test_a_missing_or_empty_file_gives_the_defaults(read, tmp_path):
    assert read_settings(str(tmp_path / "no" / "file"), {}) == read("") == Settings()


def test_the_manual_lists_every_key():
    for table in (Settings, LimitChoices, AllowRules, ModelSettings, McpServer):
        assert [key for key in table.__struct_fields__ if not re.search(rf"[`\[]{key}[`.\]]", MANUAL)] == []


@pytest.mark.parametrize("text", [ORDINARY, f"\ufeff{ORDINARY}", ORDINARY.replace("\n", " \t\r\n"), ORDINARY.strip()])
def test_a_file_means_the_same_however_it_was_saved(read, text):
    limits = LimitChoices(ceiling=5400, max_tree_usd=5)
    assert read(text) == Settings(notify_command=["notify-send", "Terminé"], limits=limits)


def test_durations_are_seconds_or_have_units(read):
    settings = read(
        'retention = "2w"\nstall_timeout = 5\nshutdown_grace = "0"\nmcp_servers.a = {command="a", timeout="2m"}'
    )
    assert (settings.retention, settings.stall_timeout, settings.shutdown_grace) == (14 * 86_400, 5, 0)
    assert settings.mcp_servers["a"].timeout == 120


def test_the_environments_base_url_beats_the_files(read):
    text = 'base_url = "http://127.0.0.1:1"'
    assert read(text).base_url == "http://127.0.0.1:1"
    assert read(text, ANTHROPIC_BASE_URL="http://127.0.0.1:2").base_url == "http://127.0.0.1:2"
    with pytest.raises(FleetError, match="ANTHROPIC_BASE_URL must be an address"):
        read(text, ANTHROPIC_BASE_URL="127.0.0.1:2")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('modle = "x"', "did you mean `model`?"),
        ("daily-usd = 5", "did you mean `daily_usd`?"),
        ("[limit]", "did you mean `limits`?"),
        ("[limits]\nmax_usd = 5", "did you mean `max_tree_usd`?"),
        ("[limits]\nmax_tokens = 5", "did you mean `max_tree_tokens`?"),
        ("[models.x]\ncontext = 5", "did you mean `context_window`?"),
        ("fuel = 1", "`fuel` belongs under [limits]"),
        ("max_usd = 1", "unknown key `max_usd`, and `max_tree_usd` belongs under [limits]"),
        ("[limits]\nfuel = 1\ndaily_usd = 5", "`daily_usd` belongs at the top"),
        ('[mcp_servers.a]\ncommand = "a"\nmodel = "x"', "`model` belongs at the top"),
        ('effort = "hard"', "effort: must be one of low, medium"),
        ('daily_usd = "$5"', "daily_usd"),
        *[(f"daily_usd = {odd}", "daily_usd") for odd in ("nan", "inf", "-1", "true")],
        ("retention = 30", "give it a unit"),
        ('retention = "30"', "give it a unit"),
        ('retention = "a month"', "retention: 'a month' is not a duration"),
        ("limits = 3", "limits"),
        ("[models.x]\ninput = 1", "needs both `input` and `output`"),
        ('base_url = "localhost:8080"', "must be an address"),
        ("model = “x”", "(at line 1, column 9): that is a left double quotation mark"),
        ("\r\ndaily_usd =\xa05", "(at line 2, column 12): that is a no-break space"),
        ("daily_usd =\n", "line 1"),
        (ORDINARY.encode("utf-16"), "save it again as UTF-8"),
        (ORDINARY.encode("latin-1"), "save it again as UTF-8"),
        pytest.param("a = " + "[" * 100_000, "nested", id="deep"),
        pytest.param("#" * (MOST_CHARS + 1), "longer than", id="long"),
    ],
)
def test_a_mistake_is_named_with_the_file(read, text, advice):
    with pytest.raises(FleetError) as caught:
        read(text)
    assert advice in caught.value.message
    assert "config.toml" in caught.value.message


def test_a_key_that_was_put_in_the_file_is_not_repeated_in_the_error(read):
    with pytest.raises(FleetError) as caught:
        read('api_key = "sk-ant-secret"')
    assert "sk-ant" not in caught.value.message


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink("gone", path)])
def test_what_is_there_but_cannot_be_read_is_not_taken_for_an_empty_file(tmp_path, make):
    make(tmp_path / "config.toml")
    with pytest.raises(FleetError, match="cannot be used"):
        read_settings(str(tmp_path / "config.toml"), {})


async def test_an_edit_applies_to_the_next_tree_and_leaves_earlier_ones_their_limits(fleet, model):
    await fleet.run(kind="chat", name="earlier")
    fleet.config.write_text('model = "claude-opus-5-6"\neffort = "low"\n[limits]\nfuel = 1\nmax_steps = 5')
    later = await fleet.run(limits={"max_steps": 6})
    assert (later["model"], later["fuel"], later["limits"]["max_steps"]) == ("claude-opus-5-6", 1, 6)
    assert model.requests[-1].body["output_config"] == {"effort": "low"}
    assert (await fleet.agent("earlier"))["limits"]["max_steps"] == 100


async def test_a_broken_edit_refuses_new_trees_and_disturbs_no_other(fleet):
    fleet.config.write_text("daily_usd = 7")
    await fleet.run(kind="chat")
    fleet.config.write_text("daily_usd = ")
    assert "config.toml" in (await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work))).message
    assert "config.toml" in (await fleet.call("status"))["config_problem"]
    await fleet.call("message", id="trunk", text="go on")
    assert ((await fleet.wait("trunk"))["error"], (await fleet.call("usage"))["daily_usd"]) == (None, 7)


async def test_a_model_that_the_file_prices_can_have_a_dollar_limit(fleet, model):
    wanted = {"model": "local", "limits": {"max_tree_usd": 1}}
    assert "price" in (await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), **wanted)).message
    fleet.config.write_text("[models.local]\ninput = 2\noutput = 10\nmax_output = 4096")
    assert (await fleet.run(**wanted))["spent"]["usd"] == pytest.approx(model.usd)
    assert model.requests[-1].body["max_tokens"] == 4096
