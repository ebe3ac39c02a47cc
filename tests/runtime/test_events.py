import asyncio

from fleetd_scripted import calls, says
from tests.support.scripts import by_name, looks, spawns
from tests.support.wire import connect


async def until_ended(wire, id):
    await wire.event(agent=id, type="state", state="ended")
    return wire.events


def stored(events):
    return [event for event in events if event["type"] not in ("text", "thinking")]


async def test_events_tell_of_state_text_tools_files_and_spend_in_order(fleet, model):
    model.script = by_name(trunk=[calls("write", file_path="new.txt", content="hi"), says("all written", piece=3)])
    async with fleet.watching() as wire:
        id = await fleet.spawn()
        events = await until_ended(wire, id)
    numbers = [event["seq"] for event in events]
    assert numbers == sorted(set(numbers))
    told = [event["type"] for event in events if event["type"] not in ("state", "text", "mail")]
    assert told[:6] == ["spend", "tool_call", "file_changed", "tool_result", "spend", "said"]
    assert "".join(event["text"] for event in events if event["type"] == "text") == "all written"
    assert (await wire.event(type="tool_call"))["title"] == "write new.txt"
    assert [event for event in events if event["type"] == "spend"][-1]["tree_spent"]["tokens"] == model.tokens


async def test_a_replay_gives_exactly_what_came_after_a_seq_also_after_a_restart(fleet, model):
    model.script = by_name(trunk=[looks()] * 70 + [says("over")])
    async with fleet.watching(text=False) as wire:
        live = await until_ended(wire, id := await fleet.spawn())
    assert len(live) > 200
    await fleet.restart()
    async with fleet.watching(after=live[4]["seq"]) as wire:
        assert await until_ended(wire, id) == live[5:]
        later = await fleet.spawn()
        assert (await wire.event(agent=later))["seq"] > live[-1]["seq"]


async def test_a_watcher_that_does_not_read_loses_only_text_and_holds_nobody_up(fleet, model):
    model.bytes_per_token = 1000
    reply = looks("word " * 60_000)
    reply.piece = 100_000
    model.script = by_name(trunk=[reply] * 8 + [says("over")])
    async with fleet.watching() as slow:
        slow.writer.transport.pause_reading()
        id = (await fleet.run())["id"]
        slow.writer.transport.resume_reading()
        events = await until_ended(slow, id)
    async with fleet.watching(after=0) as wire:
        assert stored(events) == await until_ended(wire, id)
    assert sum(len(event["text"]) for event in events if event["type"] == "text") < 4 * len(reply.text)


async def test_watching_an_agent_shows_its_subtree_only_both_live_and_replayed(fleet, model):
    go = asyncio.Event()
    delegate = spawns("grandchild")
    delegate.until = go
    model.script = by_name(
        trunk=[spawns("child", "sibling"), says("waiting")],
        child=[delegate, says("waiting")],
        sibling=[says("x", until=go)],
    )
    await fleet.spawn()
    await model.until(lambda: model.of("child"))
    async with fleet.watching(id="child") as live:
        go.set()
        await fleet.wait("trunk")
        subtree = [agent["id"] for agent in await fleet.tree("child")]
        async with fleet.watching(id="child", after=0) as replayed:
            for wire in (live, replayed):
                assert {event["agent"] for event in await until_ended(wire, subtree[0])} == set(subtree)


async def test_an_agent_hears_nothing_of_other_trees(fleet):
    guest = await fleet.call("guest", cwd=str(fleet.work))
    await fleet.run()
    async with connect(guest["socket"]) as wire:
        await wire.call("watch", after=0)
        await fleet.run()
        child = await wire.call("spawn", prompt="go")
        assert {event["tree"] for event in await until_ended(wire, child["id"])} == {guest["id"]}


async def test_a_second_watch_replaces_the_first(fleet):
    async with fleet.watching() as wire:
        await wire.call("watch")
        numbers = [event["seq"] for event in await until_ended(wire, await fleet.spawn())]
    assert len(numbers) == len(set(numbers))
