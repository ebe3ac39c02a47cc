"""A quick start for `acp` and `mcp`."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fleetd.protocol.errors import FleetError
from fleetd_client.link import Link


@contextmanager
def quick_imports() -> Iterator[None]:
    """For importing a protocol's package, which declares hundreds of pydantic models. The daemon starts meanwhile."""
    threading.Thread(target=_start_daemon, daemon=True).start()
    gc.disable()
    from pydantic import BaseModel

    # Every model inherits this, and so builds its validator on first use. Most are never used.
    BaseModel.model_config["defer_build"] = True
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _start_daemon() -> None:
    with suppress(OSError, FleetError):  # The first call that needs the daemon meets the same error, and reports it.
        Link().call("status")
