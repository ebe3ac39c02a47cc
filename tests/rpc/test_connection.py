import asyncio
import json
import os
import stat
from contextlib import AsyncExitStack

import pytest

from fleetd.protocol import sizes
from fleetd.protocol.errors import Code
from tests.support.daemon import eventually
from tests.support.scripts import by_name, held
from tests.support.wire import RpcError, connect


def request(method, call=1, /, **params):
    return {"jsonrpc": "2.0", "id": call, "method": method, "params": params}


async def answer_to(fleet, value):
    """The connection must still work afterwards."""
    async with connect(fleet.socket) as wire:
        wire.writer.write((value if isinstance(value, bytes) else json.dumps(value).encode()) + b"\n")
        answer = await wire.receive()
        await wire.call("agents")
    return answer


def code(answer):
    return answer.get("error", {}).get("code")


@pytest.fixture
async def working(fleet, model):
    """The response that the agent `trunk` is waiting for."""
    model.script = by_name(trunk=[reply := held()])
    await fleet.spawn()
    return reply


async def test_sockets_are_private_and_another_user_is_turned_away(fleet, monkeypatch):
    guest = await fleet.call("guest", cwd=str(fleet.work))
    for path in (fleet.socket, guest["socket"]):
        assert [stat.S_IMODE(os.stat(place).st_mode) for place in (path, os.path.dirname(path))] == [0o600, 0o700]
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: os.geteuid() + 1)
        async with connect(fleet.socket) as wire:
            assert "another user" in (await wire.receive())["error"]["message"]
            assert await wire.reader.read() == b""


async def test_requests_on_one_connection_run_at_the_same_time(fleet, working):
    async with connect(fleet.socket) as wire:
        wire.send(request("wait", "slow", id="trunk"))
        wire.send(request("agents", "quick"))
        assert (await wire.receive())["id"] == "quick"
        working.until.set()
        assert (await wire.receive())["id"] == "slow"


async def test_a_hang_up_cancels_its_waits_and_nothing_else(fleet, working):
    async with connect(fleet.socket) as wire:
        wire.send(request("wait", id="trunk"))
        wire.send([request("wait", id="trunk"), request("agents")])
        await wire.call("watch")
        wire.send(request("spawn", prompt="go", cwd=str(fleet.work), name="unattended"))

    async def listed():
        return len((await fleet.call("agents", ended=True))["agents"]) == 2

    await eventually(listed)
    assert (await fleet.wait("unattended"))["outcome"] == "done"
    await eventually(lambda: not [task for task in asyncio.all_tasks() if "Connection._" in repr(task.get_coro())])
    working.until.set()
    assert (await fleet.wait("trunk"))["outcome"] == "done"


async def test_a_client_that_closes_its_sending_half_gets_its_answers_even_without_a_last_line_feed(fleet, working):
    async with connect(fleet.socket) as wire:
        wire.writer.write(json.dumps(request("wait", id="trunk")).encode())
        wire.writer.write_eof()
        await fleet.call("agents")
        working.until.set()
        assert json.loads(await wire.reader.read())["result"]["outcome"] == "done"


async def test_a_half_closed_watcher_goes_on_getting_events(fleet, working):
    async with fleet.watching() as wire:
        wire.writer.write_eof()
        await fleet.call("agents")
        working.until.set()
        assert (await wire.event(state="ended"))["info"]["result"] == "released"


async def test_a_burst_of_two_hundred_clients_is_served(fleet):
    ids = await asyncio.gather(*(fleet.spawn(prompt=None, kind="chat") for _ in range(200)))
    assert len(set(ids)) == 200


async def test_a_line_may_be_as_long_as_its_limit(fleet):
    line = json.dumps(request("agents")).encode()
    assert code(await answer_to(fleet, line.ljust(sizes.LINE_BYTES))) is None
    assert code(await answer_to(fleet, line.ljust(sizes.LINE_BYTES + 1))) == Code.LIMIT


async def test_a_line_without_end_is_refused_before_it_ends(fleet):
    async with connect(fleet.socket) as wire:
        wire.writer.write(b"x" * (sizes.LINE_BYTES + 1))
        assert code(await wire.receive()) == Code.LIMIT


async def test_a_line_may_hold_as_many_values_as_its_limit_and_text_does_not_count(fleet):
    def with_values(count):
        return b'{"jsonrpc":"2.0","id":1,"method":"agents","extra":[%b0]}' % (b"0," * (count - 6))

    assert code(await answer_to(fleet, with_values(sizes.LINE_VALUES))) is None
    assert code(await answer_to(fleet, with_values(sizes.LINE_VALUES + 1))) == Code.LIMIT
    assert code(await answer_to(fleet, request("agents") | {"extra": '\\",[{' * sizes.LINE_VALUES})) is None


async def test_params_may_be_nested_as_deep_as_the_limit(fleet):
    def nested(levels):
        return request("agents", id=json.loads("[" * (levels - 1) + "]" * (levels - 1)))

    assert "nested" not in (await answer_to(fleet, nested(sizes.NESTING)))["error"]["message"]
    assert "nested" in (await answer_to(fleet, nested(sizes.NESTING + 1)))["error"]["message"]
    assert "nested" in (await answer_to(fleet, b"[" * 90_000))["error"]["message"]


async def test_a_batch_may_be_as_long_as_its_limit(fleet):
    batch = [request("agents", number) for number in range(sizes.BATCH + 1)]
    assert [answer["id"] for answer in await answer_to(fleet, batch[:-1])] == list(range(sizes.BATCH))
    assert code(await answer_to(fleet, batch)) == Code.LIMIT


@pytest.mark.parametrize("method", ["agents", "wait"])
async def test_the_answers_to_a_batch_are_bounded(fleet, working, monkeypatch, method):
    monkeypatch.setattr(sizes, "BATCH_ANSWER_BYTES", 5000)
    async with connect(fleet.socket) as wire:
        wire.send([request(method, number, id="trunk") for number in range(50)])
        await fleet.call("wait", id="trunk", timeout=0.05)
        working.until.set()
        codes = list(map(code, await wire.receive()))
    assert set(codes) == {None, Code.LIMIT}
    assert codes.count(None) < 15


async def test_open_calls_are_bounded(fleet, working, monkeypatch):
    monkeypatch.setattr(sizes, "CALLS_PER_CONNECTION", 3)
    async with connect(fleet.socket) as wire:
        for number in range(4):
            wire.send(request("wait", number, id="trunk"))
        refused = await wire.receive()
        assert (refused["id"], code(refused)) == (3, Code.LIMIT)


async def test_connections_are_bounded_for_each_socket(fleet, monkeypatch):
    socket = (await fleet.call("guest", cwd=str(fleet.work)))["socket"]
    monkeypatch.setattr(sizes, "CONNECTIONS", 3)
    async with AsyncExitStack() as stack:
        *served, extra = [await stack.enter_async_context(connect(socket)) for _ in range(4)]
        assert code(await extra.receive()) == Code.LIMIT
        assert await served[-1].call("agents") == await fleet.call("agents")


@pytest.mark.parametrize(
    ("param", "most", "make"),
    [
        ("prompt", sizes.PROMPT_CHARS, lambda size: "é" * size),
        ("name", sizes.NAME_CHARS, lambda size: "é" * size),
        ("schema", sizes.SCHEMA_BYTES, lambda size: {"title": "x" * (size - len('{"title":""}'))}),
    ],
    ids=["prompt", "name", "schema"],
)
async def test_a_param_may_be_as_large_as_its_limit(fleet, param, most, make):
    id = await fleet.spawn(limits={"max_tree_tokens": 1}, **{param: make(most)})
    assert (await fleet.wait(id))["state"] == "paused"
    with pytest.raises(RpcError, match=param):
        await fleet.spawn(**{param: make(most + 1)})
