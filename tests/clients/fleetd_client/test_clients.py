import asyncio
import socket

import pytest

from fleetd.protocol import params
from fleetd.protocol.agents import LimitChoices, State
from fleetd.protocol.events import SaidEvent, StateEvent
from fleetd_client import AsyncClient, Client, Code, ConnectionLost, FleetError, NoDaemon, UnknownEvent, errors
from fleetd_client.channel import AsyncConnection
from fleetd_client.feed import Feed
from fleetd_client.methods import TreeOptions
from fleetd_scripted import calls, says
from tests.support.waiting import deadline, eventually, in_thread


@pytest.fixture
async def client(fleet):
    async with AsyncClient(fleet.socket) as client:
        yield client


def test_the_options_of_a_tree_are_those_of_the_protocol():
    assert TreeOptions.__annotations__.keys() == set(params.OpenTree.__struct_fields__)


async def test_every_method_of_the_socket_is_a_method_of_the_clients(client):
    renamed = {"agent_cancel": "cancel", "rpc.discover": "discover"}
    names = {renamed.get(method["name"], method["name"]) for method in (await client.discover())["methods"]}
    assert names <= set(dir(Client)) & set(dir(AsyncClient))


async def test_a_refusal_has_its_code_and_leaves_the_client_usable(client):
    with pytest.raises(FleetError) as refusal:
        await client.wait("nobody")
    assert refusal.value.code is Code.NO_SUCH_AGENT
    assert await client.all_agents() == []


@pytest.mark.parametrize("prompt", ["\udcff", "x" * 17_000_000], ids=["not UTF-8", "too long"])
async def test_what_cannot_be_sent_is_refused_before_it_is(fleet, client, prompt):
    with pytest.raises(FleetError) as refusal:
        await client.spawn(prompt, cwd=fleet.work)
    assert refusal.value.code is Code.INVALID_PARAMS


async def test_calls_run_at_once_and_a_long_answer_arrives_whole(fleet, model, client):
    chat = await client.spawn(kind="chat", cwd=fleet.work)
    guest = await client.guest(cwd=fleet.work)
    waiting = asyncio.create_task(client.wait(guest.id))
    await client.message(chat.id, "é" * 100_000)
    await client.wait(chat.id)
    assert "é" * 100_000 in [line.text for line in (await client.log(chat.id)).lines]
    await client.cancel(guest.id)
    assert (await waiting).state is State.ENDED


async def test_follow_goes_past_an_earlier_end_to_the_latest(fleet, model, client):
    model.script = lambda request: says(request.prompt)
    id = (await fleet.run("first"))["id"]
    fleet.clock.advance(1)
    await client.message(id, "second")
    assert [event.text async for event in client.follow(id) if isinstance(event, SaidEvent)] == ["first", "second"]


@pytest.mark.parametrize("blocking", [True, False], ids=["Client", "AsyncClient"])
async def test_no_stored_event_is_lost_or_repeated_across_a_restart(fleet, model, client, blocking):
    def script(request):
        if request.step == 0:
            return calls("glob", pattern="*")
        return says("the end") if request.attempt else says("lost", until=asyncio.Event())

    async def follow(seen):
        if blocking:
            return await in_thread(lambda: seen.extend(Client(fleet.socket).follow(id, text=False)))
        async for event in client.follow(id, text=False):
            seen.append(event)
        return None

    model.script, id, seen, replayed = script, await fleet.spawn(), [], []
    following = asyncio.create_task(follow(seen))
    await eventually(lambda: seen and len(model.requests) == 2)
    await fleet.restart()
    async with deadline("`follow` to reach the end of the run"):
        await following
        await follow(replayed)
    assert seen == replayed
    assert seen[-1].info.result == "the end"


async def test_sending_on_a_connection_that_was_just_reset_is_a_lost_connection():
    ours, theirs = socket.socketpair()
    ours.send(b"closing with this unread resets the connection")
    theirs.close()
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    with pytest.raises(ConnectionResetError):
        await writer.wait_closed()
    connection = AsyncConnection(reader, writer)
    connection.send(b"{}\n")
    with pytest.raises(ConnectionLost):
        await connection.receive()
    connection.close()


async def test_a_watch_misses_nothing_that_happens_before_it_is_read(fleet):
    with await in_thread(Client(fleet.socket).watch) as events:
        id = await fleet.spawn()
        first = await in_thread(next, events)
    assert isinstance(first, StateEvent)
    assert first.agent == id


def test_events_and_fields_from_a_newer_daemon_are_tolerated():
    feed, common = Feed("watch"), {"agent": "a", "tree": "a", "new": 1}
    known = feed.take({"method": "event", "params": common | {"seq": 4, "type": "said", "text": "hi"}})
    unknown = feed.take({"method": "event", "params": common | {"seq": 5, "type": "sang"}})
    assert known == SaidEvent(seq=4, agent="a", tree="a", text="hi")
    assert isinstance(unknown, UnknownEvent)
    assert b'"after":5' in feed.opening()


async def test_a_client_newer_than_the_daemon_says_how_to_restart_it(fleet, client, monkeypatch):
    monkeypatch.setattr(errors, "VERSION", "99.0.0")
    with pytest.raises(FleetError, match="fleetctl restart"):
        await client.call("a_future_method", dict, {})
    with pytest.raises(FleetError, match="fleetctl restart"):
        await in_thread(Client(fleet.socket).call, "agents", dict, {"a_future_param": 1})


def test_a_socket_that_is_not_there_is_an_error_at_once(tmp_path):
    with pytest.raises(NoDaemon, match="no daemon is listening"):
        Client(tmp_path / "absent").agents()


async def test_the_owners_methods_send_what_the_daemon_takes(fleet, model, client):
    model.script = lambda request: says("ok") if request.step else calls("write", file_path="a.txt", content="x")
    id = (await client.spawn("go", cwd=fleet.work, limits=LimitChoices(max_spawns=1))).id
    await client.wait(id)
    assert [file.path for file in (await client.diff(id, patch=False)).files] == ["a.txt"]
    assert (await client.undo(id, checkpoint=1)).undone
    assert (await client.usage(by="tree", days=1)).total.requests == 2
    side = await client.branch(id, name="side", turn=1)
    assert (await client.interrupt("side")).id == (await client.compact("side")).id == side.id
    assert (await client.resume(id, add_spawns=2)).limits.max_spawns == 3
    assert (await client.prune(older_than=3600)).trees == 0
    async with AsyncClient((await client.guest(cwd=fleet.work, name="host")).socket) as inside:
        await client.message("host", "hello")
        assert [mail.text for mail in (await inside.inbox()).mail] == ["hello"]
    await client.shutdown()
    assert fleet.committer.closing.is_set()
