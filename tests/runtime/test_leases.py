from contextlib import asynccontextmanager

from fleetd.protocol.errors import Code
from fleetd.runtime.leases import RECONNECT_SECONDS
from tests.support.waiting import eventually
from tests.support.wire import connect


@asynccontextmanager
async def leasing(fleet, id):
    async with connect(fleet.socket) as wire:
        wire.send({"jsonrpc": "2.0", "id": "lease", "method": "lease", "params": {"id": id}})
        await wire.call("get", id=id)
        yield wire


async def guest(fleet):
    return (await fleet.call("guest", cwd=str(fleet.work)))["id"]


async def test_a_guest_is_cancelled_when_its_last_holder_hangs_up(fleet):
    id = await guest(fleet)
    async with leasing(fleet, id):
        async with leasing(fleet, id):
            pass
        assert (await fleet.agent(id))["outcome"] is None
    await fleet.reaches(id, outcome="cancelled")


async def test_a_chat_is_kept_if_something_was_said_in_its_tree(fleet):
    unused, used, branched = [await fleet.spawn(None, kind="chat") for _ in range(3)]
    async with leasing(fleet, unused), leasing(fleet, used), leasing(fleet, branched):
        await fleet.call("message", id=used, text="hello")
        await fleet.call("branch", id=branched, prompt="hello")
    await eventually(lambda: not any(tree.record.leased for tree in fleet.committer.registry.trees.values()))
    assert [(await fleet.agent(id))["outcome"] for id in (unused, used, branched)] == ["cancelled", None, None]


async def test_after_a_restart_only_a_lease_that_is_not_taken_again_ends(fleet, clock):
    kept, lost, never_leased = [await guest(fleet) for _ in range(3)]
    async with leasing(fleet, kept), leasing(fleet, lost):
        await fleet.restart()
    async with leasing(fleet, kept):
        clock.advance(RECONNECT_SECONDS - 1)
        assert (await fleet.agent(lost))["outcome"] is None
        clock.advance(2)
        assert [(await fleet.agent(id))["outcome"] for id in (kept, lost, never_leased)] == [None, "cancelled", None]


async def test_release_ends_the_lease_and_answers_its_holder(fleet):
    id = await guest(fleet)
    async with leasing(fleet, id) as holder:
        assert (await fleet.call("release", id=id))["outcome"] == "cancelled"
        assert (await holder.receive())["result"]["outcome"] == "cancelled"


async def test_a_worker_cannot_be_leased(fleet):
    id = await fleet.spawn()
    assert [(await fleet.refusal(method, id=id)).code for method in ("lease", "release")] == [Code.WRONG_STATE] * 2
