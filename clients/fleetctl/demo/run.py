"""One run of the demo."""

import asyncio
import os
import signal

from fleetctl.demo.daemon import private_daemon
from fleetctl.demo.presenter import Presenter, narrate
from fleetctl.demo.scenes import SCENES
from fleetctl.exits import CommandError, Exit
from fleetctl.session.first_of import first_of
from fleetctl.term import screen
from fleetd_scripted import ScriptedModel

_OPENING = (
    "The model in this demo is scripted, so it needs no key and the dollars are not real. "
    "The daemon, its limits and its file tools are real, and only read this folder."
)
_CLOSING = '\nFor real work, run `fleetctl login`, and then `fleetctl spawn "YOUR TASK"` or `fleetctl chat`.'
_SIGNALS = {signal.SIGINT: Exit.INTERRUPTED, signal.SIGTERM: Exit.CANCELLED, signal.SIGHUP: Exit.CANCELLED}
_MOST_SECONDS = 180


def run_demo(*, as_json: bool) -> Exit:
    try:
        os.getcwd().encode()
    except (OSError, UnicodeError):
        raise CommandError(
            "this folder is gone, or its name is not UTF-8: run the demo in another", Exit.USAGE
        ) from None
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
    async with model.serving() as url, private_daemon(url) as fleet:
        presenter = Presenter(fleet, model, silent=as_json)
        trunks = {scene.__name__: await scene(presenter) for scene in SCENES}
        presenter.say(_CLOSING)
    if as_json:
        screen.out_json({"scripted": True, "scenes": trunks})
    return Exit.DONE
