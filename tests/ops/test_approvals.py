import socket

import pytest

from fleetd.ops import shell
from fleetd_scripted import says
from tests.support.commands import need_sandbox
from tests.support.daemon import eventually
from tests.support.playing import bash, cast, hire, next_card, play, results

OUTSIDE = bash("echo ran >> ../outside", unsandboxed=True, reason="it is outside")


def runs(fleet):
    file = fleet.root / "outside"
    return file.read_text().count("ran") if file.exists() else 0


def break_sandbox(monkeypatch):
    async def problem():
        return "bubblewrap is not installed."

    monkeypatch.setattr(shell, "sandbox_problem", problem)


async def test_a_deep_childs_card_shows_in_the_one_inbox_with_its_path(fleet, model):
    cast(model, trunk=[hire("tests")], tests=[hire("flaky")], flaky=[OUTSIDE])
    trunk = await fleet.spawn()
    card = await next_card(fleet)
    assert (card["path"], card["command"]) == (["trunk", "tests", "flaky"], "echo ran >> ../outside")
    assert (card["reason"], "all of your power" in card["warning"], runs(fleet)) == ("it is outside", True, 0)
    await fleet.call("approve", id=card["id"], allow=True, text="just once")
    assert ((await fleet.wait(trunk))["outcome"], runs(fleet)) == ("done", 1)
    assert "just once" in results(model, "flaky")[0]


async def test_one_yes_runs_one_command_once_and_a_no_carries_its_reason(fleet, model):
    cast(model, trunk=[OUTSIDE + OUTSIDE])
    trunk = await fleet.spawn()
    first = await next_card(fleet)
    await fleet.call("approve", id=first["id"], allow=True)
    second = await next_card(fleet)
    assert "not a pending card" in (await fleet.refusal("approve", id=first["id"], allow=True)).message
    await fleet.call("approve", id=second["id"], allow=False, text="once is enough")
    await fleet.wait(trunk)
    assert runs(fleet) == 1
    assert results(model)[1] == "error: Not run: the owner said no. Their reason: once is enough"


async def test_an_agent_named_after_another_card_cannot_catch_the_yes_for_it(fleet, model):
    model.script = lambda request: says("ok") if request.step else OUTSIDE
    first = await fleet.spawn()
    card = await next_card(fleet)
    await fleet.call("agent_cancel", id=first)
    await fleet.spawn(name=card["id"])
    pending = await next_card(fleet)
    assert "not a pending card" in (await fleet.refusal("approve", id=card["id"], allow=True)).message
    assert (await fleet.call("approvals"))["approvals"] == [pending]


async def test_always_covers_that_exact_command_in_that_tree(fleet, model):
    cast(model, trunk=[OUTSIDE, OUTSIDE, bash("true", unsandboxed=True)], other=[OUTSIDE])
    trunk = await fleet.spawn()
    await fleet.call("approve", id=(await next_card(fleet))["id"], allow=True, always=True)
    assert ((await next_card(fleet))["command"], runs(fleet)) == ("true", 2)
    await fleet.call("agent_cancel", id=trunk)
    assert (await fleet.call("approvals"))["approvals"] == []
    await fleet.spawn(name="other")
    assert ((await next_card(fleet))["path"], runs(fleet)) == (["other"], 2)


async def test_a_rule_allows_a_plain_command_and_deny_refuses_the_rest_without_asking(fleet):
    fleet.config.write_text('[approvals]\nunsandboxed = ["touch *"]\nnetwork = ["mkdir *"]\n')
    commands = ("touch ../a", "touch ../b; touch ../c", "touch $(touch ../d)", "mkdir ../e")
    allowed, *refused = await play(fleet, *(bash(text, unsandboxed=True) for text in commands), approvals="deny")
    assert allowed == "[exit status 0]"
    assert ["nobody to ask" in result for result in refused] == [True] * 3
    assert [name for name in "abcde" if (fleet.root / name).exists()] == ["a"]


async def test_allow_network_says_yes_to_the_network_and_to_nothing_else(fleet):
    await need_sandbox()
    with socket.create_server(("127.0.0.1", 0)) as server:
        dial = f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        said = await play(fleet, bash(dial), bash(dial, network=True), OUTSIDE, allow_network=True, approvals="deny")
    assert [result.startswith("error") for result in said] == [True, False, True]


async def test_an_agent_that_asks_gives_back_its_slot_and_the_ceiling_stands_still(fleet, model, clock):
    cast(model, trunk=[hire("asker") + hire("other")], asker=[OUTSIDE])
    trunk = await fleet.spawn(limits={"max_concurrent": 1, "ceiling": 100})
    card = await next_card(fleet)
    await fleet.reaches("other", outcome="done")
    await fleet.reaches(trunk, state="waiting")
    clock.advance(10_000)
    await fleet.call("approve", id=card["id"], allow=True)
    await fleet.wait(trunk)
    assert ([agent["outcome"] for agent in await fleet.tree(trunk)], runs(fleet)) == (["done"] * 3, 1)


async def test_a_card_outlasts_a_crash_and_an_approved_command_is_not_run_again_after_one(daemon, model):
    cast(model, trunk=[bash("echo ran >> ../outside; sleep 100", unsandboxed=True)])
    trunk = await daemon.spawn()
    card = await next_card(daemon)
    await daemon.restart()
    assert await next_card(daemon) == card
    await daemon.call("approve", id=card["id"], allow=True)
    await eventually(lambda: runs(daemon))
    await daemon.restart()
    assert ((await daemon.wait(trunk))["outcome"], runs(daemon)) == ("done", 1)
    assert "Interrupted" in results(model)[0]


@pytest.mark.parametrize("access", ["read", "write"])
async def test_with_no_working_sandbox_every_command_asks_and_the_card_says_why(fleet, model, monkeypatch, access):
    break_sandbox(monkeypatch)
    cast(model, trunk=[bash("true"), bash("true", network=True)])
    await fleet.spawn(allow_network=True, access=access)
    for _ in range(2):
        card = await next_card(fleet)
        assert (card["need"], "not installed" in card["reason"]) == ("unsandboxed", True)
        await fleet.call("approve", id=card["id"], allow=True)
    assert "not installed" in (await play(fleet, bash("true"), approvals="deny"))[0]


async def test_a_yes_to_the_network_is_no_yes_to_leaving_a_sandbox_that_has_broken(fleet, model, monkeypatch):
    await need_sandbox()
    cast(model, trunk=[bash("true", network=True)])
    await fleet.spawn()
    card = await next_card(fleet)
    break_sandbox(monkeypatch)
    await fleet.restart()
    await fleet.call("approve", id=card["id"], allow=True)
    assert ((await next_card(fleet))["need"], results(model)) == ("unsandboxed", [])
