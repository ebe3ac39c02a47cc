"""Trying a server's key with a free call, for `login` and `doctor`."""

import asyncio

from fleetd.model.endpoints import ANTHROPIC_PREFIX, Endpoint, Key
from fleetd.model.failures import Failure, Remedy
from fleetd.model.transport import Transport
from fleetd.protocol.errors import FleetError, invalid
from fleetd.protocol.results import KeyTrial, KeyVerdict

SECONDS = 8.0
_REASON_CHARS = 900


async def try_key(transport: Transport, name: str | None, secret: str | None, usual_model: str) -> KeyTrial:
    """With no `secret`, the key in use is tried. `usual_model` is the one to ask the default server about."""
    routes, credentials = transport.routes, transport.credentials
    if name is not None and name not in routes.providers:
        known = f"It has {', '.join(routes.providers)}" if routes.providers else "Add a [providers.NAME] table first"
        raise invalid(f"the config file has no provider of that name. {known}")
    endpoint = in_use = credentials.endpoint(routes, name)
    if secret is not None:
        credentials.note([secret])
        endpoint = credentials.endpoint(routes, name, Key(secret, "fleetctl login"))
    model = next((model for model, to in routes.models.items() if to == name), None) if name else usual_model
    reason: str | None
    if secret is not None and endpoint.withheld:
        verdict, reason = KeyVerdict.UNUSABLE if name else KeyVerdict.UNTRIED, endpoint.remedy
    elif secret is not None and endpoint.is_anthropics and ANTHROPIC_PREFIX not in secret:
        verdict = KeyVerdict.UNUSABLE
        reason = (
            f"Anthropic's keys start with {ANTHROPIC_PREFIX}, so this one was not sent there. "
            "For another server's key, name that server in the config file"
        )
    else:
        verdict, reason = await _try(transport, endpoint, model)
    source = in_use.key.source if in_use.key else None
    return KeyTrial(verdict, reason and credentials.scrub(reason)[:_REASON_CHARS], endpoint.base_url, source)


async def _try(transport: Transport, endpoint: Endpoint, model: str | None) -> tuple[KeyVerdict, str | None]:
    try:
        provider = await transport.provider(endpoint)
        async with asyncio.timeout(SECONDS):
            failure = await provider.try_key(model)
    except FleetError as error:
        return KeyVerdict.UNUSABLE, error.message
    except TimeoutError:
        return KeyVerdict.UNTRIED, f"the server did not answer in {SECONDS:g} seconds. Check the network and base_url"
    return (_verdict(failure), failure.reason) if failure else (KeyVerdict.WORKS, None)


def _verdict(failure: Failure) -> KeyVerdict:
    if failure.status in (401, 403):
        return KeyVerdict.REFUSED
    return KeyVerdict.UNUSABLE if failure.remedy in (Remedy.NONE, Remedy.ADD_KEY) else KeyVerdict.UNTRIED
