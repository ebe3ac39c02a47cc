"""One run of the demo, on a daemon of its own."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from fleetctl.demo.scenes import SCENES, Presenter, narrate
from fleetctl.exits import CommandError, Exit, UsageError
from fleetctl.session.first_of import first_of
from fleetctl.term import screen
from fleetd_client.async_client import AsyncClient
from fleetd_client.errors import NoDaemon
from fleetd_scripted import ScriptedModel

_OPENING = (
    "The model in this demo is scripted, so it needs no key and the dollars are not real. "
    "The daemon, its limits and its file tools are real, and change nothing in this folder."
)
_CLOSING = '\nFor real work, run `fleetctl login`, and then `fleetctl spawn "YOUR TASK"` or `fleetctl chat`.'
_SIGNALS = {signal.SIGINT: Exit.INTERRUPTED, signal.SIGTERM: Exit.CANCELLED, signal.SIGHUP: Exit.CANCELLED}
_MOST_SECONDS = 180
# No key, proxy or setting of the person's reaches it. HOME tells it which private folders to hide from agents.
_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "LC_CTYPE", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
_STOP_SECONDS = 5


def run_demo(*, as_json: bool) -> Exit:
    try:
        os.getcwd().encode()
    except (OSError, UnicodeError):
        raise UsageError("this folder is gone, or its name is not UTF-8: run the demo in another") from None
    if not as_json:
        narrate(_OPENING)
    return asyncio.run(_until_stopped(as_json))


async def _until_stopped(as_json: bool) -> Exit:
    """A signal only cancels the demo, even if it is repeated, so that the clean-up always runs."""
    stops: asyncio.Queue[Exit] = asyncio.Queue()
    for number, status in _SIGNALS.items():
        asyncio.get_running_loop().add_signal_handler(number, stops.put_nowait, status)
    try:
        async with asyncio.timeout(_MOST_SECONDS):
            return await first_of(_play(as_json), stops.get())
    except TimeoutError:
        raise CommandError(f"the demo did not finish in {_MOST_SECONDS} seconds: try a smaller folder") from None


async def _play(as_json: bool) -> Exit:
    model = ScriptedModel()
    async with model.serving() as url, _private_daemon(url) as fleet:
        presenter = Presenter(fleet, model, silent=as_json)
        trunks = {scene.__name__: trunk for scene in SCENES if (trunk := await scene(presenter))}
        presenter.say(_CLOSING)
    if as_json:
        screen.out_json({"scripted": True, "scenes": trunks})
    return Exit.DONE


@asynccontextmanager
async def _private_daemon(model_url: str) -> AsyncIterator[AsyncClient]:
    """Run a daemon that lasts for one demo, and shares nothing with the person's own."""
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
