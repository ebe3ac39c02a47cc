"""The `try_key` method as a program, so that `fleetctl login` need not start a daemon. It reads and writes JSON."""

import os
import sys

import msgspec
import uvloop

from fleetd import logs
from fleetd.config import read_settings
from fleetd.model import key_trial
from fleetd.model.credentials import Credentials
from fleetd.model.transport import Transport
from fleetd.protocol import places
from fleetd.protocol.errors import FleetError
from fleetd.protocol.params import TryKey


async def _answer(params: TryKey) -> object:
    credentials = Credentials(os.environ, places.state_dir())
    logs.set_up(credentials.scrub)
    try:
        settings = read_settings(places.config_file(), os.environ)
        transport = Transport(credentials, settings.routes(), settings.stall_timeout)
        return await key_trial.try_key(transport, params.provider, params.api_key, settings.model_of_default_server())
    except FleetError as error:
        return {"error": error.message}


async def _main() -> None:
    print(msgspec.json.encode(await _answer(msgspec.json.decode(sys.stdin.read(), type=TryKey))).decode(), flush=True)
    os._exit(0)  # Python would wait for a thread that is stuck in a name look-up


if __name__ == "__main__":
    uvloop.run(_main())
