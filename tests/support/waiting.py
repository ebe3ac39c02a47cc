"""Waiting with a deadline, so that a test that would hang fails and says what it waited for."""

import asyncio
import inspect
from contextlib import asynccontextmanager

SECONDS = 60


@asynccontextmanager
async def deadline(what, seconds=SECONDS):
    """`what` is text, or a function that gives the text once the time is up."""
    try:
        async with asyncio.timeout(seconds) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise AssertionError(f"waited {seconds} seconds for {what() if callable(what) else what}") from None


def source_of(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)


async def eventually(condition, what=None, seconds=SECONDS):
    """Poll a condition, plain or async, and return its value. By default a failure quotes the condition's source."""
    async with deadline(what or (lambda: source_of(condition)), seconds):
        while True:
            value = condition()
            if value := await value if asyncio.iscoroutine(value) else value:
                return value
            await asyncio.sleep(0.01)


async def in_thread(function, *args):
    """Run a blocking call without blocking the event loop. A failure names the function and its arguments."""
    async with deadline(lambda: f"{source_of(function)} to return, with the arguments {args!r:.300}"):
        return await asyncio.to_thread(function, *args)
