"""Telling that the daemon is older than this client, as it is after an upgrade."""

import re

from fleetd.protocol import VERSION
from fleetd.protocol.errors import Code, FleetError

MAYBE_OUTDATED = (Code.NO_SUCH_METHOD, Code.INVALID_PARAMS)


def restart_advice(daemon_version: str) -> str | None:
    if _release(daemon_version) >= _release(VERSION):
        return None
    return (
        f"the daemon is version {daemon_version} and this client is {VERSION}. "
        "Run `fleetctl restart`: live trees carry on"
    )


def explained(error: FleetError, daemon_version: str) -> FleetError:
    advice = restart_advice(daemon_version)
    return FleetError(error.code, f"{error.message}\nNote: {advice}", error.data) if advice else error


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)[:3]]
