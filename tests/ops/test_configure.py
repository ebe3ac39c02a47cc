import json
import sys

import pytest

from fleetd.protocol.errors import Code
from fleetd_scripted import Reply, calls, says
from tests.support import mcp_server
from tests.support.commands import is_locked, need_sandbox
from tests.support.documents import png
from tests.support.folders import commit, lay_out
from tests.support.playing import bash, cast, hire, results
from tests.support.scripts import held, looks
from tests.support.waiting import eventually

WRITE = calls("write", file_path="b.txt", content="made\n")
SONNET, OPUS = "claude-sonnet-5-6", "claude-opus-5-6"


async def say(fleet, id, text="go on"):
    await fleet.call("message", id=id, text=text)
    return await fleet.wait(id)


async def chat(fleet, **params):
    return (await fleet.run(kind="chat", **params))["id"]


def models_asked(model):
    return [request.body["model"] for request in model.requests]


async def test_access_goes_up_and_down_and_the_agent_keeps_what_it_knew(fleet, model):
    lay_out(fleet.work, {"a.txt": "WHAT-IT-READ\n"})
    edit = calls("edit", file_path="a.txt", old_string="WHAT", new_string="THAT")
    cast(model, trunk=[calls("read", file_path="a.txt"), says("seen"), edit, says("edited"), WRITE])
    id = await chat(fleet, access="read")
    assert "`/write`" in model.requests[0].heard
    await fleet.call("configure", id=id, access="write")
    await fleet.restart()
    await say(fleet, id)
    await fleet.call("configure", id=id, access="read")
    await say(fleet, id)
    assert [path.read_text() for path in fleet.work.iterdir()] == ["THAT-IT-READ\n"]
    assert all(text in model.requests[-1].heard for text in ("WHAT-IT-READ", "[The result of edit]", "made your"))
    said = [line["text"] for line in (await fleet.call("log", id=id))["lines"] if line["type"] == "said"]
    assert said == ["seen", "edited", "ok"]


async def test_a_change_that_is_taken_back_keeps_the_cache(fleet, model):
    id = await chat(fleet)
    for change in ({"plan": True, "model": OPUS}, {"access": "write", "model": SONNET}):
        await fleet.call("configure", id=id, **change)
    await say(fleet, id)
    assert model.requests[1].bill.read >= model.requests[0].bill.written > 0
    assert "thinking" in [block["type"] for block in model.requests[1].body["messages"][1]["content"]]


async def test_a_request_in_flight_is_settled_at_its_own_models_price(fleet, model):
    fleet.config.write_text('[models."dear"]\ninput = 100\noutput = 100\ncache_write = 100\n')
    cast(model, trunk=[first := held(looks())])
    id = await fleet.spawn()
    await model.until(lambda: model.requests)
    await fleet.call("configure", id=id, model="dear")
    first.until.set()
    agent = await fleet.wait(id)
    before, after = (request.bill for request in model.requests)
    expected = {SONNET: before.usd, "dear": (after.input + after.written + after.output) * 100 / 1e6}
    billed = {row["key"]: row["spent"]["usd"] for row in (await fleet.call("usage", by="model"))["rows"]}
    assert billed == pytest.approx(expected)
    assert agent["spent"]["usd"] == pytest.approx(sum(expected.values()))


async def test_a_dearer_model_pauses_the_tree_at_its_limit_and_a_cheaper_one_goes_on(fleet, model):
    fleet.config.write_text('[models."dear"]\ninput = 1000\noutput = 1000\n')
    id = await chat(fleet, limits={"max_tree_usd": 1})
    await fleet.call("configure", id=id, model="dear")
    assert (await say(fleet, id))["state"] == "paused"
    await fleet.call("configure", id=id, model="sonnet")
    assert ((await fleet.wait(id))["state"], models_asked(model)) == ("idle", [SONNET, SONNET])


async def test_another_model_does_not_wait_out_the_back_off_of_an_overloaded_one(fleet, model, clock):
    clock.skips_sleeps = False
    model.script = lambda request: Reply(status=529) if request.body["model"] == SONNET else says("ok")
    id = await fleet.spawn()
    await fleet.reaches(id, waiting_for="network")
    await fleet.call("configure", id=id, model=OPUS)
    assert (await fleet.wait(id))["outcome"] == "done"


@pytest.mark.parametrize("can_summarise", [True, False])
async def test_the_earlier_model_summarises_what_the_new_ones_window_cannot_hold(fleet, model, can_summarise):
    fleet.config.write_text('[models."small"]\ninput = 1\noutput = 1\ncontext_window = 16000\n')

    def script(request):
        if not request.wants_summary:
            return says("word " * 12_000 if len(model.requests) == 1 else "ok")
        return says("THE-SUMMARY") if can_summarise or request.body["model"] == "small" else Reply(status=403)

    model.script = script
    id = await chat(fleet)
    await fleet.call("configure", id=id, model="small")
    assert (await say(fleet, id))["result"] == "ok"
    assert models_asked(model) == [SONNET, SONNET, *["small"] * (1 if can_summarise else 2)]
    assert "THE-SUMMARY" in model.requests[-1].heard


@pytest.mark.parametrize("is_latest", [True, False])
async def test_an_attachment_that_the_new_window_cannot_hold_is_dropped_and_the_turn_goes_on(fleet, model, is_latest):
    fleet.config.write_text('[models."small"]\ninput = 1\noutput = 1\ncontext_window = 16000\n')

    def script(request):
        model.window = 16_000 if request.wants_summary else model.window
        return says("ok")

    model.script = script
    id = await chat(fleet, attachments=[{"text": "word " * 16_000, "name": "big.txt"}])
    if not is_latest:
        await say(fleet, id)
    await fleet.call("configure", id=id, model="small")
    assert ((await say(fleet, id))["error"], model.refused) == (None, [])
    assert "no longer room for what was attached to the mail above: big.txt" in model.requests[-1].heard


async def test_the_earlier_model_is_not_asked_for_a_summary_that_the_wallet_cannot_pay(fleet, model):
    small = '[models."small"]\ninput = 1\noutput = 1\ncontext_window = 16000\n'
    fleet.config.write_text(f'{small}[models."dear"]\ninput = 1\noutput = 100\n')
    cast(model, trunk=[lambda request: says("word " * 12_000 if len(model.requests) == 1 else "ok")])
    id = await chat(fleet, model="dear", limits={"max_tree_usd": 1.7})
    await fleet.call("configure", id=id, model="small")
    assert ((await say(fleet, id))["state"], models_asked(model).count("dear")) == ("idle", 1)


async def test_later_workers_follow_the_model_and_the_effort_as_far_as_the_model_takes_it(fleet, model):
    cast(model, trunk=[says("hello"), hire("later")])
    id = await chat(fleet)
    await fleet.call("configure", id=id, model="claude-opus-4-6", effort="xhigh")
    await say(fleet, id)
    later = model.of("later")[0].body
    assert (later["model"], later["output_config"]) == ("claude-opus-4-6", {"effort": "high"})
    await fleet.call("configure", id=id, model="claude-haiku-4-5")
    assert (await say(fleet, id))["result"] == "ok"
    assert "output_config" not in model.requests[-1].body


async def test_the_effort_goes_back_to_the_models_own_whatever_the_config_says(fleet, model):
    fleet.config.write_text('effort = "low"\n')
    cast(model, trunk=[says("hello"), hire("later")])
    id = await chat(fleet)
    assert (await fleet.call("configure", id=id, effort="default"))["effort"] is None
    await fleet.restart()
    await say(fleet, id)
    await fleet.run(name="other", effort="default")
    assert model.of("later")
    assert [request.body["output_config"] for request in model.requests if "output_config" in request.body] == [
        {"effort": "low"}
    ]


async def test_a_model_without_vision_is_sent_no_image_from_before_or_from_a_tool(fleet, model):
    fleet.config.write_text('[models."plain"]\ninput = 1\noutput = 1\nvision = false\n')
    lay_out(fleet.work, {"a.png": png(), "b.png": png("blue")})
    cast(model, trunk=[first := held(looks()), calls("read", file_path="a.png")])
    id = await fleet.spawn(kind="chat", attachments=["a.png"])
    await model.until(lambda: model.requests)
    await fleet.call("message", id=id, text="and this", attachments=["b.png"])
    await fleet.call("configure", id=id, model="plain")
    async with fleet.watching() as wire:
        first.until.set()
        assert "plain cannot see images, so 2 images" in (await wire.event(type="retry"))["reason"]
    await fleet.wait(id)
    await fleet.wait((await fleet.call("branch", id=id, prompt="again"))["id"])
    assert [len(request.images) for request in model.requests[:4]] == [1, 0, 0, 0]
    assert (model.requests[2].heard.count("cannot see images"), model.refused) == (3, [])


async def test_a_branch_never_sends_one_models_thinking_to_another(fleet, model):
    id = await chat(fleet)
    await fleet.call("configure", id=id, model=OPUS)
    before_next_turn = await fleet.call("branch", id=id, prompt="one")
    await say(fleet, id)
    from_earlier_turn = await fleet.call("branch", id=id, prompt="two", turn=1)
    for branch in (before_next_turn, from_earlier_turn):
        assert (await fleet.wait(branch["id"]))["result"] == "ok"
    assert (models_asked(model), model.refused) == ([SONNET, OPUS, OPUS, OPUS], [])


async def test_a_refused_turn_after_a_change_goes_back_to_a_history_that_fits_the_new_view(fleet, model):
    replies = iter([WRITE, says("written"), says("no", stop="refusal"), says("ok")])
    model.script = lambda request: next(replies)
    id = await chat(fleet)
    await fleet.call("configure", id=id, access="read")
    assert (await say(fleet, id))["cause"] == "refused"
    assert (await say(fleet, id))["result"] == "ok"
    assert "read-only for you" in model.requests[-1].heard


async def test_read_access_ends_every_process_below_before_it_is_confirmed(fleet, model):
    await need_sandbox()
    job = bash("flock job.lock sh -c 'touch job; sleep 100'", run_in_background=True)
    command = bash("flock command.lock sh -c 'touch command; sleep 100'")
    cast(model, trunk=[job + hire("busy")], busy=[command + WRITE, bash("touch late")])
    id = await fleet.spawn(kind="chat")
    await eventually(lambda: (fleet.work / "job").exists() and (fleet.work / "command").exists())
    await fleet.call("configure", id=id, access="read")
    assert not any(is_locked(fleet.work / name) for name in ("job.lock", "command.lock"))
    await fleet.wait(id)
    interrupted, refused = results(model, "busy")
    assert "Interrupted while it ran" in interrupted
    assert "no tool named write" in model.of("busy")[1].heard
    assert f"fleetctl configure {id} --access write" in refused
    assert "other processes were ended" in model.of("trunk")[-1].heard
    assert not any((fleet.work / name).exists() for name in ("b.txt", "late"))


async def test_a_response_that_was_asked_for_with_write_access_cannot_write_without_it(fleet, model):
    cast(model, trunk=[first := held(calls("write", file_path="b.txt", content="x"))])
    id = await fleet.spawn()
    await model.until(lambda: model.requests)
    await fleet.call("configure", id=id, access="read")
    first.until.set()
    agent = await fleet.wait(id)
    assert (agent["outcome"], agent["spent"]["assumed"], list(fleet.work.iterdir())) == ("done", 0, [])


async def test_write_access_reaches_a_shell_that_had_processes(fleet, model):
    await need_sandbox()
    cast(model, trunk=[bash("sleep 100", run_in_background=True), says("started"), bash("touch made")])
    id = await chat(fleet, access="read")
    await fleet.call("configure", id=id, access="write")
    await say(fleet, id)
    assert (fleet.work / "made").exists()


async def test_no_worker_comes_to_have_more_access_than_its_parent(fleet, model):
    cast(model, trunk=[hire("worker")])
    id = await chat(fleet)
    branch = (await fleet.call("branch", id=id))["id"]
    await fleet.call("configure", id=id, access="read")
    assert ((await say(fleet, "worker"))["access"], (await fleet.agent(branch))["access"]) == ("read", "write")
    assert f"give {id} write access first" in (await fleet.refusal("configure", id="worker", access="write")).message


async def test_read_access_is_refused_while_a_worker_is_to_merge(fleet, model):
    await need_sandbox()
    commit(fleet.work, {"a.txt": "a\n"})
    cast(model, trunk=[hire("merger", merge=True)], merger=[held()])
    id = await fleet.spawn()
    await model.until(lambda: model.of("merger"))
    assert "merges its work" in (await fleet.refusal("configure", id=id, access="read", effort="low")).message
    await fleet.reaches(id, access="write", effort=None)


async def test_an_ended_reader_is_revived_with_write_access_and_the_projects_check(fleet, model):
    await need_sandbox()
    fleet.config.write_text(f'[projects."{fleet.work}"]\nuntil = "test -f b.txt"\n')
    cast(model, trunk=[says("reviewed"), WRITE])
    id = (await fleet.run(access="read"))["id"]
    async with fleet.watching() as wire:
        await fleet.call("configure", id=id, access="write")
        event = await wire.event(type="configured")
    assert (event["access"], event["model"], event["plan"]) == ("write", SONNET, False)
    assert (await say(fleet, id))["check"]["passed"]


async def test_write_access_brings_the_tools_of_mcp_servers(fleet, model):
    id = await chat(fleet, access="read", mcp_servers={"s": {"command": sys.executable, "args": [mcp_server.__file__]}})
    await fleet.call("configure", id=id, access="write")
    await say(fleet, id)
    assert [any(name.startswith("mcp__") for name in request.tools) for request in model.requests] == [False, True]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({}, "nothing to change"),
        ({"model": "llama"}, "price of llama is not known"),
        ({"model": "sonet"}, "Did you mean sonnet?"),
        ({"model": "claude opus"}, "not the name of a model"),
        ({"effort": "extreme"}, "effort"),
        ({"plan": True, "access": "write"}, "read-only while it plans"),
        ({"access": "write", "effort": "low"}, "home folder"),
        ({"plan": True}, "home folder"),
    ],
)
async def test_a_bad_change_is_refused_whole(fleet, change, why):
    id = await fleet.spawn(None, kind="chat", access="read", cwd=str(fleet.home))
    before = await fleet.agent(id)
    assert why in (await fleet.refusal("configure", id=id, **change)).message
    assert await fleet.agent(id) == before


async def test_a_guest_cannot_configure_and_has_nothing_to_configure(fleet):
    guest = await fleet.call("guest", cwd=str(fleet.work), access="read")
    change = {"id": guest["id"], "access": "write"}
    assert (await fleet.refusal("configure", socket=guest["socket"], **change)).code == Code.NO_SUCH_METHOD
    assert "has no model" in (await fleet.refusal("configure", **change)).message


async def test_the_models_on_offer_are_those_that_keep_the_trees_dollar_limit(fleet):
    fleet.config.write_text('[models."llama"]\ncontext_window = 32000\n')
    offered = await fleet.call("models")
    by_name = {each["name"]: each for each in offered["models"]}
    assert (offered["default"], by_name[SONNET]["input"], by_name[SONNET]["output"]) == (SONNET, 2, 10)
    assert (by_name["llama"]["input"], by_name["llama"]["efforts"]) == (None, [])
    assert {name.split("-")[1] for name in by_name if name != "llama"} == {"haiku", "sonnet", "opus", "fable"}
    of_tree = await fleet.call("models", id=await fleet.spawn(None, kind="chat"))
    assert [each["name"] for each in of_tree["models"]] == [name for name in by_name if name != "llama"]


async def test_the_time_is_told_again_later_and_the_cache_holds(fleet, model, clock):
    id = await chat(fleet)
    for seconds in (60, 1800, 86_400):
        clock.suspend(seconds)
        await say(fleet, id)
    first, soon, later, next_day = ("".join(request.news) for request in model.requests)
    assert "Today is Wednesday 2027-03-10, and the time is 12:00 " in first
    assert ("Today" in soon, "12:31" in later, "Thursday 2027-03-11" in next_day) == (False, True, True)
    assert "(UTC" in first
    assert model.requests[-1].bill.read > model.requests[-2].bill.read > 0
    assert "12:00" not in json.dumps(model.requests[0].body["system"])
