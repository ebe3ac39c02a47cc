import pytest

from fleetd.runtime import history
from fleetd_scripted import calls, says
from tests.support.scripts import by_name, spawns


async def test_the_log_has_the_conversation_and_each_steps_cost_however_it_is_paged(fleet, model, monkeypatch):
    model.script = by_name(trunk=[calls("read", file_path="missing"), says("over", notes="pondering")])
    id = (await fleet.run("the task"))["id"]
    lines = (await fleet.call("log", id=id))["lines"]
    types = ["mail", "mail", "tool_call", "step", "tool_result", "thinking", "said", "step"]
    assert [line["type"] for line in lines] == types
    assert (lines[1]["source"], lines[1]["text"], lines[4]["is_error"]) == ("owner", "the task", True)
    assert sum(line["cost"]["tokens"] for line in lines if "cost" in line) == model.tokens
    monkeypatch.setattr(history, "_PAGE", 2)
    page, paged = {"cursor": None, "more": True}, []
    while page["more"]:
        page = await fleet.call("log", id=id, cursor=page["cursor"])
        paged += page["lines"]
    assert paged == lines
    await fleet.call("message", id=id, text="more")
    await fleet.wait(id)
    following = (await fleet.call("log", id=id, cursor=page["cursor"]))["lines"][0]
    assert (following["text"], following["turn"]) == ("more", 2)


async def test_usage_adds_up_to_the_bill_by_day_tree_and_model(fleet, model, clock):
    model.script = by_name(trunk=[spawns("child"), says("waiting")])
    first = await fleet.run()
    clock.advance(86_400)
    second = await fleet.run(name="later")
    keys = {"day": {"2027-03-10", "2027-03-11"}, "tree": {first["id"], second["id"]}, "model": {first["model"]}}
    for by, expected in keys.items():
        report = await fleet.call("usage", by=by)
        assert {row["key"] for row in report["rows"]} == expected
        assert (report["total"]["requests"], report["total"]["spent"]["tokens"]) == (len(model.requests), model.tokens)
    bill = model.bill
    assert report["total"]["cache_share"] == pytest.approx(bill.read / (bill.read + bill.written + bill.input))
    today = await fleet.call("usage", days=1)
    assert today["total"]["spent"]["usd"] == today["today_usd"] == second["spent"]["usd"]
