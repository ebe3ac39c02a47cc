"""Gates and views: what is shown is what can be called."""

import pytest

from fleetd.ops.operation import Via
from fleetd.ops.table import OPERATIONS
from fleetd.protocol.errors import Code
from fleetd_scripted import Reply, calls, says
from tests.support.scripts import by_name
from tests.support.wire import RpcError, connect

TOOLS = {"agents", "message", "agent_cancel", "read", "glob", "grep", "bash", "job_stop", "web_fetch", "skill"}
METHODS = {
    "message",
    "agents",
    "agent_cancel",
    "get",
    "wait",
    "watch",
    "stream",
    "rpc.discover",
    "log",
    "limits",
    "status",
}
HOST = {
    "upload",
    "try_key",
    "branch",
    "interrupt",
    "resume",
    "guest",
    "approvals",
    "approve",
    "compact",
    "usage",
    "prune",
    "shutdown",
}
HOST |= {"lease", "release", "setup", "merge", "discard", "configure", "models", "storage"}
BARE = {"kind": "chat", "access": "read", "limits": {"fuel": 0}}


@pytest.mark.parametrize(
    ("grant", "opens"),
    [
        ({}, set()),
        ({"limits": {"fuel": 1}}, {"amnemon", "mnemon"}),
        ({"kind": "worker"}, {"reply"}),
        ({"allow_schedule": True}, {"schedule", "schedules", "unschedule"}),
        ({"allow_questions": True}, {"ask"}),
        ({"access": "write"}, {"write", "edit"}),
    ],
)
async def test_each_gate_opens_its_own_tools_and_the_rest_do_not_exist(fleet, model, grant, opens):
    closed = sorted({op.name for op in OPERATIONS} - TOOLS - opens)
    model.script = by_name(trunk=[sum(map(calls, ["nonsense", *closed]), Reply()), says("over")])
    await fleet.run(**BARE | grant)
    assert set(model.requests[0].tools) == TOOLS | opens
    unknown, *results = model.requests[1].results
    assert results == [unknown.replace("nonsense", name) for name in closed]


async def view(fleet, socket):
    """The methods that are advertised, having checked that exactly those are dispatched."""
    shown = {method["name"] for method in (await fleet.call("rpc.discover", socket=socket))["methods"]}
    unknown = await fleet.refusal("nonsense", socket=socket)
    for name in {op.name for op in OPERATIONS}:
        refusal = await fleet.refusal(name, socket=socket, no_such_param=1)
        if name in shown:
            assert (refusal.code, "no_such_param" in refusal.message) == (Code.INVALID_PARAMS, True)
        else:
            assert (refusal.code, refusal.message) == (Code.NO_SUCH_METHOD, unknown.message.replace("nonsense", name))
    return shown


async def test_the_owner_has_the_host_commands_and_no_tools(fleet):
    assert await view(fleet, fleet.socket) == METHODS | HOST | {"spawn", "diff", "undo"}


@pytest.mark.parametrize(("fuel", "opens"), [(0, set()), (1, {"spawn"})])
async def test_a_guest_has_no_host_command_and_spawns_only_with_fuel(fleet, fuel, opens):
    guest = await fleet.call("guest", cwd=str(fleet.work), limits={"fuel": fuel})
    assert await view(fleet, guest["socket"]) - {"diff"} == METHODS | {"inbox"} | opens


async def test_a_cancelled_guest_loses_its_socket_and_its_open_connections_can_do_nothing(fleet):
    guest = await fleet.call("guest", cwd=str(fleet.work))
    async with connect(guest["socket"]) as wire:
        await wire.call("agents")
        await fleet.call("agent_cancel", id=guest["id"])
        with pytest.raises(RpcError, match="has ended"):
            await wire.call("message", id=guest["id"], text="revive me")
    with pytest.raises(FileNotFoundError):
        await fleet.call("agents", socket=guest["socket"])


async def test_agents_with_equal_views_share_a_system_prompt_and_tools(fleet, model):
    await fleet.run("one thing", limits={"fuel": 3})
    await fleet.run("another", name="other", limits={"fuel": 1})
    first, second = ({key: request.body[key] for key in ("system", "tools")} for request in model.requests)
    assert first == second


def test_no_view_can_hold_one_name_twice():
    declared = [(op.name, via) for op in OPERATIONS for via in (Via.TOOL, Via.METHOD) if via in op.via]
    assert {entry for entry in declared if declared.count(entry) > 1} == {("spawn", Via.METHOD)}
