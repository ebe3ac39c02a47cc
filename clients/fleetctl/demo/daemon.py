"""A daemon that lasts for one demo, and shares nothing with the person's own."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from fleetctl.exits import CommandError, Exit
from fleetd_client.async_client import AsyncClient
from fleetd_client.errors import NoDaemon

# No key, proxy or setting of the person's reaches it. HOME tells it which private folders to hide from agents.
_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "LC_CTYPE", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
_STOP_SECONDS = 5


@asynccontextmanager
async def private_daemon(model_url: str) -> AsyncIterator[AsyncClient]:
    with tempfile.TemporaryDirectory(prefix="fleetd-demo-") as name:
        folder = Path(name)
        socket, config, log = folder / "fleetd.sock", folder / "config.toml", folder / "daemon.log"
        config.write_text("shutdown_grace = 0\n")
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
            "FLEETD_SOCKET": str(socket),
            "FLEETD_STATE_DIR": str(folder / "state"),
            "FLEETD_CONFIG": str(config),
            "TMPDIR": str(folder),
            "ANTHROPIC_BASE_URL": model_url,
            "ANTHROPIC_API_KEY": "scripted",
            "NO_PROXY": "*",
        }
        with log.open("wb") as output:
            command = [sys.executable, "-P", "-m", "fleetd.daemon"]
            daemon = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd="/", env=env, process_group=0
            )
        try:
            async with AsyncClient(socket, start=False, patience=0) as fleet:
                await _until_ready(fleet, daemon, log)
                yield fleet
        finally:
            # This blocks, so that no signal or cancellation can come between the demo and its clean-up.
            daemon.terminate()
            with suppress(subprocess.TimeoutExpired):
                daemon.wait(_STOP_SECONDS)
            daemon.kill()
            daemon.wait()


async def _until_ready(fleet: AsyncClient, daemon: subprocess.Popen[bytes], log: Path) -> None:
    while daemon.poll() is None:
        with suppress(NoDaemon):
            await fleet.approvals()
            return
        await asyncio.sleep(0.02)
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    raise CommandError(f"the demo's daemon could not start: {last_line}", Exit.NO_DAEMON)
