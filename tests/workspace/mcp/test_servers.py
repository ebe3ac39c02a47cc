import asyncio
import re
import sys

import pytest
from msgspec.structs import replace

from fleetd.protocol.errors import FleetError
from fleetd.protocol.params import McpServer
from fleetd.workspace.mcp.answers import Answer
from fleetd.workspace.mcp.servers import McpServers, Target
from tests.support import mcp_server
from tests.support.commands import is_locked
from tests.support.daemon import eventually
from tests.support.programs import need

SERVER = McpServer(
    command=sys.executable, args=[mcp_server.__file__], env={"SERVICE_TOKEN": "its-own-token"}, read_only=["env"]
)


@pytest.fixture
async def servers():
    need("flock", "util-linux")
    opened = McpServers({}, "/nowhere")
    yield opened
    await opened.close()


@pytest.fixture
def call(servers, tmp_path):
    return lambda tool, server=SERVER, **arguments: servers.call(Target("s", server, str(tmp_path)), tool, arguments)


async def test_every_page_of_tools_is_listed_under_valid_unique_names(servers, tmp_path):
    tools = (await servers.listing(Target("s", SERVER, str(tmp_path)))).tools
    assert [tool.remote for tool in tools] == ["echo", "env", "a.b", "a_b", "x" * 100]
    assert [tool.name for tool in tools if tool.read_only] == ["mcp__s__env"]
    assert len({tool.name for tool in tools if re.fullmatch(r"[\w-]{1,64}", tool.name)}) == 5


async def test_a_list_that_never_ends_is_refused(servers, tmp_path):
    with pytest.raises(FleetError, match="500 pages"):
        await servers.listing(Target("s", replace(SERVER, args=[*SERVER.args, "endless"]), str(tmp_path)))


async def test_a_call_gives_its_text(call):
    assert await call("echo", text="é") == Answer(["é"])
    assert await call("fail") == Answer([""], is_error=True)


async def test_calls_share_one_server_which_outlives_an_error(call):
    first, second = await asyncio.gather(call("pid"), call("pid"))
    with pytest.raises(FleetError, match="no such thing"):
        await call("unknown")
    assert first == second == await call("pid")


async def test_a_server_gets_its_own_variables_and_not_the_api_key(call, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-hush")
    [env] = (await call("env")).parts
    assert "its-own-token" in env
    assert "hush" not in env


async def test_a_server_that_dies_is_an_error_and_starts_again(call, tmp_path):
    await call("hide")
    with pytest.raises(FleetError, match=r"(?s)exited.*out of luck with \$SERVICE_TOKEN"):
        await call("die")
    assert not is_locked(tmp_path / "lock")
    assert (await call("echo", text="back")).parts == ["back"]


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        (McpServer(command="no-such-server"), "was not found"),
        (McpServer(command="false"), "exited"),
        (McpServer(command="sleep", args=["100"], timeout=0.1), "did not answer within 0.1s"),
        (McpServer(command="sleep", args=["\0"]), "null byte"),
    ],
)
async def test_a_server_that_does_not_come_up_is_an_error(call, server, cause):
    with pytest.raises(FleetError, match=cause):
        await call("echo", server)


@pytest.mark.parametrize(
    ("stream", "text"),
    [
        ("stdout", "x" * 10_000),
        ("stdout", "noise\n"),
        ("stdout", '{"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}\n'),
        ("stderr", "x" * 10_000),
    ],
    ids=["one line", "noise", "notifications", "log"],
)
async def test_a_server_that_floods_is_an_error(call, stream, text):
    with pytest.raises(FleetError, match="more than"):
        await call("flood", **{"on": stream, "with": text})


async def test_a_hanging_call_can_be_cancelled_and_closing_fails_the_others(servers, call, tmp_path):
    first, second = (asyncio.create_task(call("hang")) for _ in range(2))
    await eventually((tmp_path / "hanging").exists)
    first.cancel()
    await asyncio.wait([first])
    assert first.cancelled()
    await servers.close()
    with pytest.raises(FleetError, match="was stopped"):
        await second


async def test_servers_that_come_and_go_leave_no_process(servers, call, tmp_path):
    for _ in range(3):
        await call("hide")
        assert is_locked(tmp_path / "lock")
        closing = asyncio.create_task(servers.close())
        await asyncio.sleep(0)
        closing.cancel()
        await asyncio.wait([closing])
        assert not is_locked(tmp_path / "lock")


async def test_no_server_process_survives_the_daemons_death(tmp_path):
    need("flock", "util-linux")
    program = f"""
import uvloop
from fleetd.protocol.params import McpServer
from fleetd.workspace.mcp.servers import McpServers, Target
async def main(servers=McpServers(dict(), "/nowhere")):
    for tool in ("hide", "hang"):
        await servers.call(Target("s", {SERVER!r}, {str(tmp_path)!r}), tool, dict())
uvloop.run(main())
"""
    daemon = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    await eventually((tmp_path / "hanging").exists)
    assert is_locked(tmp_path / "lock")
    daemon.kill()
    await daemon.wait()
    await eventually(lambda: not is_locked(tmp_path / "lock"))
