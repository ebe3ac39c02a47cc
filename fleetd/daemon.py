"""The daemon: start-up, wiring and signals."""

import argparse
import asyncio
import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial

import structlog
import uvloop

from fleetd import instance, logs
from fleetd.agent.loop import AgentRunner
from fleetd.agent.session import Collaborators, Session
from fleetd.config import read_settings
from fleetd.fleet.gates import OWNER
from fleetd.model.credentials import Credentials
from fleetd.ops.methods import Methods
from fleetd.ops.toolbox import Tools
from fleetd.protocol import VERSION, places
from fleetd.protocol.errors import FleetError
from fleetd.rpc.listeners import Listeners
from fleetd.runtime.clock import SystemClock
from fleetd.runtime.committer import Committer
from fleetd.runtime.parts import Runtime
from fleetd.runtime.places import Places
from fleetd.runtime.supervisor import Supervisor
from fleetd.store.journal import Journal
from fleetd.systemd import Systemd

CANNOT_START, ALREADY_RUNNING = 1, 3
_OPEN_FILES = 65_536
_YOUNG_OBJECTS = 10_000  # With the usual 700, the garbage collector runs too often when many agents start at once.
log = structlog.get_logger()


@asynccontextmanager
async def running(
    where: Places,
    environ: Mapping[str, str],
    credentials: Credentials,
    clock: SystemClock,
    activated: socket.socket | None = None,
) -> AsyncIterator[Runtime]:
    """A whole daemon, for as long as the block lasts.

    The socket comes last, so that a client is told why the daemon cannot start, and is not just hung up on.
    """
    settings = partial(read_settings, where.config, environ)
    settings()
    with ExitStack() as held:
        instance.claim(where, held, activated=activated is not None)
        journal = held.enter_context(closing(Journal(os.path.join(where.state, "journal.db"))))
        committer = Committer(journal, clock)
        runtime, sessions = Runtime(where, committer, credentials, settings), dict[str, Session]()
        listeners = Listeners(Methods(runtime, sessions))
        tools = Tools(runtime, sessions, listeners)
        uses = Collaborators(
            committer,
            runtime.history,
            runtime.settings,
            runtime.catalog,
            runtime.transport,
            tools,
            runtime.finisher,
            runtime.attachments,
        )
        supervisor = Supervisor(runtime, AgentRunner(uses, sessions), listeners)
        try:
            supervisor.recover()
            committer.syncer.sync()  # on a full disk it stays up, to tell clients why and to go on when there is space
            if journal.damage is not None:
                raise journal.damage
            listeners.serve(activated or instance.open_socket(where, held), OWNER)
            yield runtime
        finally:
            await supervisor.stop_agents()
            await listeners.close_all()
            await supervisor.close()


async def _serve(systemd: Systemd, activated: socket.socket | None) -> None:
    where, environ = Places(places.socket_path(), places.state_dir(), places.config_file()), dict(os.environ)
    credentials = Credentials(environ, where.state)
    logs.set_up(credentials.scrub)
    async with running(where, environ, credentials, SystemClock(), activated) as runtime:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                loop.add_signal_handler(number, runtime.committer.closing.set)
        # What is imported lives for ever, so the collector need not walk it again and again.
        runtime.transport.load().add_done_callback(lambda _: gc.freeze())
        watchdog = asyncio.create_task(systemd.feed_watchdog())
        log.info("ready", version=VERSION, socket=where.socket, agents=len(runtime.committer.registry.agents))
        systemd.notify("READY=1")
        await runtime.committer.closing.wait()
        log.info("stopping")
        systemd.notify("STOPPING=1")
    watchdog.cancel()
    if not runtime.transport.load().done():
        os._exit(0)  # all is closed, and Python would wait for the thread that still imports the SDK


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="fleetd",
        description="Run the fleetd daemon in the foreground. `fleetctl` starts it for you when none is running.",
        epilog="It reads FLEETD_SOCKET, FLEETD_STATE_DIR and FLEETD_CONFIG, which default to the XDG places.",
    )
    parser.add_argument("--version", action="version", version=f"fleetd {VERSION}")
    parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    gc.set_threshold(_YOUNG_OBJECTS)
    systemd = Systemd()
    activated = systemd.activated_socket()
    try:
        uvloop.run(_serve(systemd, activated))
    except Exception as error:
        systemd.cannot_start(error, activated)
        if not isinstance(error, instance.AlreadyRunning | FleetError | OSError):
            raise
        print(f"fleetd: {error}", file=sys.stderr)
        sys.exit(ALREADY_RUNNING if isinstance(error, instance.AlreadyRunning) else CANNOT_START)


if __name__ == "__main__":
    main()
