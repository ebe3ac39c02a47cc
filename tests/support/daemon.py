"""A daemon with its own home, state, socket and workspace: in the test's event loop, or as a process."""

import asyncio
import fcntl
import os
import signal
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

from fleetd.daemon import running
from fleetd.model.credentials import Credentials
from fleetd.runtime.places import Places
from tests.support.waiting import deadline, eventually
from tests.support.wire import RpcError, connect

KEY = "sk-ant-test-0123456789abcdef"
BIN = Path(sys.executable).parent


class Fleet:
    """What both kinds of daemon offer to a test."""

    def __init__(self, root, model):
        self.root, self.model = root, model
        self.work, self.home, self.state = root / "work", root / "home", root / "state"
        self.socket, self.config = root / "run" / "fleetd.sock", root / "config.toml"
        self.work.mkdir()
        self.home.mkdir()
        self.env = {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "FLEETD_SOCKET": str(self.socket),
            "FLEETD_STATE_DIR": str(self.state),
            "FLEETD_CONFIG": str(self.config),
            "ANTHROPIC_BASE_URL": model.url,
            "ANTHROPIC_API_KEY": KEY,
        }

    async def restart(self, *how):
        """This holds the lock that clients take to start a daemon, or an attached one could start its own meanwhile."""
        with (self.state / "start.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                await self.stop(*how)
                await self.start()
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # A child that has just been forked would otherwise keep it.

    async def call(self, method, /, socket=None, **params):
        async with connect(socket or self.socket) as wire:
            return await wire.call(method, **params)

    async def refusal(self, method, /, **params):
        with pytest.raises(RpcError) as caught:
            await self.call(method, **params)
        return caught.value

    async def spawn(self, prompt="go", **params):
        """The trunk's id. Unless it is given another, its name is `trunk`."""
        return (await self.call("spawn", **{"prompt": prompt, "cwd": str(self.work), "name": "trunk", **params}))["id"]

    async def wait(self, id):
        return await self.call("wait", id=id)

    async def run(self, prompt="go", **params):
        return await self.wait(await self.spawn(prompt, **params))

    async def agent(self, id):
        return await self.call("get", id=id)

    async def reaches(self, id, **wanted):
        """The agent, once it has these fields."""
        agent = {}

        async def there():
            agent.update(await self.agent(id))
            return wanted.items() <= agent.items() and agent

        return await eventually(there, lambda: f"{id} to have {wanted}, and it is {agent}")

    async def tree(self, id):
        agents, cursor = [], None
        while True:
            page = await self.call("agents", id=id, ended=True, cursor=cursor)
            agents += page["agents"]
            if not (cursor := page["cursor"]):
                return agents

    @asynccontextmanager
    async def watching(self, **params):
        async with connect(self.socket) as wire:
            await wire.call("watch", **params)
            yield wire

    async def fleetctl(self, *args, stdin=b"", env=None):
        """The exit status, stdout and stderr. Its input is all there before it starts, as it does not wait for long."""
        reading, writing = os.pipe()
        with open(reading, "rb") as filled:
            with open(writing, "wb", buffering=0) as pipe:
                os.set_blocking(writing, False)
                assert pipe.write(stdin) == len(stdin)
            pipes = {"stdin": filled, "stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
            process = await asyncio.create_subprocess_exec(
                BIN / "fleetctl", *map(str, args), env=self.env | (env or {}), cwd=self.work, **pipes
            )
        async with deadline(f"`fleetctl` to exit, with the arguments {args!r:.300}"):
            out, err = await process.communicate()
        return process.returncode, out.decode(), err.decode()


class InProcess(Fleet):
    """Quick to start, and on a fake clock. `runtime` is the daemon's own."""

    def __init__(self, root, model, clock):
        super().__init__(root, model)
        self.clock = clock
        self._stack = AsyncExitStack()

    async def start(self):
        places = Places(str(self.socket), str(self.state), str(self.config))
        credentials = Credentials(self.env, places.state)
        self.runtime = await self._stack.enter_async_context(running(places, self.env, credentials, self.clock))
        self.committer = self.runtime.committer

    async def stop(self, grace=0):
        """As SIGTERM does, but by default without waiting for what is in flight."""
        self.runtime.settings.now = replace(self.runtime.settings.now, shutdown_grace=grace)
        await self._stack.aclose()


class Process(Fleet):
    """The real `fleetd`, for tests of signals, crashes and start-up. Its log is in `log`."""

    process = None

    @property
    def log(self):
        return (self.root / "daemon.log").read_text()

    async def start(self, *command):
        with (self.root / "daemon.log").open("ab") as log:
            self.process = await asyncio.create_subprocess_exec(
                *command or [BIN / "fleetd"],
                env=self.env,
                cwd=self.root,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

        async def answers():
            assert self.process.returncode is None, self.log
            with suppress(OSError):
                return await self.call("agents")

        await eventually(answers, lambda: f"the daemon to answer. Its log:\n{self.log}")

    async def stop(self, how=signal.SIGKILL):
        if self.process is not None:
            with suppress(ProcessLookupError):
                self.process.send_signal(how)
            async with deadline(f"the daemon to exit after {how!r}"):
                await self.process.wait()
