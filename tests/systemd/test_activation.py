"""The daemon's side of the protocol, with the test in systemd's place."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

from fleetd.rpc.listeners import listen
from tests.support.daemon import BIN


@asynccontextmanager
async def activated(fleet, listener):
    """The daemon's process, and a function that gives its next notification.

    Linux may keep only ten unread notifications and drop the rest, so the watchdog's come only twice a second.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind("")
        notices.settimeout(60)
        address = f"@{notices.getsockname()[1:].decode()}"
        env = fleet.env | {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "1500000", "LISTEN_FDS": "1"}
        script = 'LISTEN_PID=$$ exec "$0" 3<&0 </dev/null'
        fleet.process = await asyncio.create_subprocess_exec(
            "sh", "-c", script, BIN / "fleetd", env=env, stdin=listener
        )

        async def notice():
            return (await asyncio.to_thread(notices.recv, 4096)).decode()

        yield fleet.process, notice


async def test_it_serves_the_socket_it_was_given_and_reports_its_state(unstarted):
    with listen(str(unstarted.socket)) as listener:
        async with activated(unstarted, listener) as (process, notice):
            assert (await unstarted.call("status"))["pid"] == process.pid
            assert [await notice() for _ in range(3)] == ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]
            process.terminate()
            while await notice() != "STOPPING=1":
                pass
            assert await process.wait() == 0
    assert unstarted.socket.exists()


async def test_a_daemon_that_cannot_start_tells_systemd_and_the_waiting_client_why(unstarted):
    unstarted.config.write_text("[limits]\nfule = 1\n")
    with listen(str(unstarted.socket)) as listener, socket.socket(socket.AF_UNIX) as client:
        client.connect(str(unstarted.socket))
        async with activated(unstarted, listener) as (process, notice):
            assert "fule" in (await notice()).partition("STATUS=")[2]
            assert await process.wait() == 1
        assert "fule" in json.loads(client.recv(4096))["error"]["message"]
