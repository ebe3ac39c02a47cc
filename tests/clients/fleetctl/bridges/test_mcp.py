import asyncio
import json
import os
import signal
from contextlib import asynccontextmanager

import jsonschema
import pytest
from mcp import Client, MCPError, StdioServerParameters

from fleetd.runtime.leases import RECONNECT_SECONDS
from fleetd_scripted import calls, says
from tests.support.daemon import BIN
from tests.support.terminal import finished, prints
from tests.support.waiting import deadline


@asynccontextmanager
async def delegating(fleet, *flags, mode="auto"):
    command = StdioServerParameters(command=str(BIN / "fleetctl"), args=["mcp", *flags], env=fleet.env, cwd=fleet.work)
    async with Client(command, mode=mode) as client:
        yield client
    await fleet.reaches("mcp", state="ended")


async def use(client, tool, /, **arguments):
    async with deadline(f"the answer to `{tool}` with {arguments}"):
        result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content


async def refusal(client, tool, /, **arguments):
    async with deadline(f"the answer to `{tool}` with {arguments}"):
        result = await client.call_tool(tool, arguments)
    assert result.is_error
    return result.content[0].text


def forever(request):
    return says("never", until=asyncio.Event())


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_foreign_agent_delegates_and_reads_the_result(fleet, model, mode):
    model.script = lambda request: says("long " * 500)
    async with delegating(fleet, "--max-usd", "2", "--read-only", mode=mode) as client:
        assert "$2" in client.instructions
        worker = await use(client, "spawn", prompt="Look", access="write")
        ended = await use(client, "wait", id=worker["id"])
        assert (ended["outcome"], ended["access"], ended["result"].split()) == ("done", "read", ["long"] * 500)
        assert [mail["outcome"] for mail in (await use(client, "inbox"))["mail"]] == ["done"]
        assert "more characters" in (await use(client, "agents", ended=True))["agents"][1]["result"]
        assert "said" in [line["type"] for line in (await use(client, "log", id=worker["id"]))["lines"]]


@pytest.mark.parametrize("fuel", [0, 1])
async def test_the_tools_are_the_guests_view_with_plain_schemas(fleet, fuel):
    async with delegating(fleet, "--fuel", str(fuel)) as client:
        tools = (await client.list_tools()).tools
        view = await fleet.call("rpc.discover", socket=(await fleet.agent("mcp"))["socket"])
    names = {tool.name for tool in tools}
    assert names == {method["name"] for method in view["methods"]} - {"stream", "watch", "get", "rpc.discover"}
    assert ("spawn" in names) == bool(fuel)
    for tool in tools:
        jsonschema.Draft202012Validator.check_schema(tool.input_schema)
        assert all("type" in schema for schema in tool.input_schema["properties"].values())


async def test_nothing_widens_a_limit_or_reaches_the_owner_or_another_tree(fleet):
    other = (await fleet.run())["id"]
    async with delegating(fleet, "--max-spawns", "1") as client:
        for name in ("resume", "approve", "guest", "shutdown", "watch"):
            with pytest.raises(MCPError, match="there is no tool"):
                await client.call_tool(name, {"id": "mcp"})
        for wider in ({"limits": {"fuel": 9}}, {"allow_network": True}, {"kind": "chat"}, {"cwd": str(fleet.root)}):
            assert next(iter(wider)) in await refusal(client, "spawn", prompt="go", **wider)
        for tool in ("wait", "log", "agent_cancel"):
            assert other in await refusal(client, tool, id=other)
        assert "timeout" in await refusal(client, "wait", id="mcp", timeout="soon")
        await use(client, "spawn", prompt="go")
        assert "max_spawns" in await refusal(client, "spawn", prompt="go")


async def test_wait_returns_at_its_timeout_and_can_be_cancelled(fleet, model):
    model.script = forever
    async with delegating(fleet) as client:
        id = (await use(client, "spawn", prompt="go"))["id"]
        assert "Call `wait` again" in (await use(client, "wait", id=id, timeout=0.05))["note"]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.call_tool("wait", {"id": id, "timeout": 10**6}), 0.1)
        assert await use(client, "agent_cancel", id=id) == {"cancelled": [id]}


async def test_wait_tells_of_a_pause_once_and_then_sits_it_out(fleet):
    async with delegating(fleet, "--max-tokens", "100") as client:
        id = (await use(client, "spawn", prompt="go"))["id"]
        assert "fleetctl resume" in (await use(client, "wait", id=id))["note"]
        again = asyncio.create_task(use(client, "wait", id=id))
        assert (await use(client, "wait", id=id, timeout=0.1))["state"] == "paused"
        assert not again.done()
        await fleet.call("resume", id=id, add_tokens=100_000)
        assert (await again)["outcome"] == "done"


async def test_wait_reports_progress_and_tells_of_an_approval_at_any_depth(fleet, model):
    seen = []

    def script(request):
        if request.name == "lead":
            return says("ok") if request.step else calls("amnemon", prompt="go", name="deep")
        if not seen:
            return calls("glob", pattern="*")
        return says("ok") if "no" in "".join(request.results).split() else calls("bash", command="id", unsandboxed=True)

    async def on_progress(progress, total, message):
        seen.append(message)

    model.script = script
    async with delegating(fleet, "--max-steps", "10000") as client:
        id = (await use(client, "spawn", prompt="go", name="lead"))["id"]
        note = (await client.call_tool("wait", {"id": id}, progress_callback=on_progress)).structured_content["note"]
        (card,) = (await fleet.call("approvals"))["approvals"]
    assert f"Worker {card['agent']} needs the user's approval" in note
    assert seen


async def test_workers_are_cancelled_when_the_client_leaves(fleet, model):
    model.script = forever
    async with delegating(fleet) as client:
        id = (await use(client, "spawn", prompt="go"))["id"]
    assert (await fleet.agent(id))["outcome"] == "cancelled"
    assert (await fleet.call("agents"))["agents"] == []


async def test_a_guest_that_the_owner_cancelled_says_so(fleet):
    async with delegating(fleet) as client:
        await fleet.call("agent_cancel", id="mcp")
        assert "the user cancelled" in await refusal(client, "spawn", prompt="go")


async def test_the_tools_work_across_a_crash_of_the_daemon(daemon, model):
    model.script = lambda request: says("After the crash") if request.attempt else forever(request)
    async with delegating(daemon) as client:
        id = (await use(client, "spawn", prompt="go"))["id"]
        waiting = asyncio.create_task(use(client, "wait", id=id))
        await model.until(lambda: model.requests)
        await daemon.restart()
        assert (await waiting)["result"] == "After the crash"


async def server_with_a_worker(fleet):
    """The server's process, once it answers, and its worker's id."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    server = await asyncio.create_subprocess_exec(
        BIN / "fleetctl", "mcp", env=fleet.env, cwd=fleet.work, start_new_session=True, **pipes
    )
    server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
    await prints(server.stdout, b"\n")
    return server, (await fleet.call("spawn", socket=(await fleet.agent("mcp"))["socket"], prompt="go"))["id"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
async def test_workers_are_cancelled_when_the_servers_process_group_is_killed(fleet, model, how):
    model.script = forever
    server, worker = await server_with_a_worker(fleet)
    os.killpg(server.pid, how)
    await finished(server)
    await fleet.reaches(worker, outcome="cancelled")


async def test_a_guest_is_cancelled_once_a_daemon_that_was_down_is_back(fleet, model):
    model.script = forever
    server, worker = await server_with_a_worker(fleet)
    await fleet.stop()
    server.stdin.close()
    await finished(server)
    await fleet.start()
    fleet.clock.advance(RECONNECT_SECONDS + 1)
    await fleet.reaches(worker, outcome="cancelled")


async def test_one_servers_end_cancels_its_own_guest_and_no_other(fleet, model):
    model.script = forever
    server, worker = await server_with_a_worker(fleet)
    assert (await fleet.fleetctl("mcp", "--name", "second"))[0] == 0
    assert [(await fleet.agent(id))["outcome"] for id in ("second", worker)] == ["cancelled", None]
    server.kill()
    await finished(server)
    await fleet.reaches(worker, outcome="cancelled")


async def test_without_a_key_the_server_says_how_to_set_one(unstarted):
    del unstarted.env["ANTHROPIC_API_KEY"]
    await unstarted.start()
    status, out, err = await unstarted.fleetctl("mcp")
    assert (status, out) == (1, "")
    assert "fleetctl login" in err
