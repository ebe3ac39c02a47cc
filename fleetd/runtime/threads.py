"""The threads behind `asyncio.to_thread`: one for quick work, and as many as slow work needs.

Many threads that run Python at once waste the CPU on passing the interpreter's lock around. But with only a few, slow
merges or copies would hold up every file tool. So a call waits only until those before it have run for a moment.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

QUICK_SECONDS = 0.005
_MOST_THREADS = 1_024


class Threads(ThreadPoolExecutor):
    """Only the event loop's own thread may submit work."""

    def __init__(self) -> None:
        super().__init__(_MOST_THREADS)
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._began: dict[object, float] = {}  # when each busy thread began its present call
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        future = Future[_T]()
        self._waiting.append((future, partial(fn, *args, **kwargs)))
        self._add_thread_if_needed()
        return future

    def _add_thread_if_needed(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            if self._has_room():
                self._began[thread := object()] = time.monotonic()
                super().submit(self._work, thread)
        self._timer = self._timer or self._loop.call_later(QUICK_SECONDS, self._look_again)

    def _has_room(self) -> bool:
        now = time.monotonic()
        return all(now - began >= QUICK_SECONDS for began in self._began.values())

    def _look_again(self) -> None:
        self._timer = None
        self._add_thread_if_needed()

    def _work(self, thread: object) -> None:
        while True:
            with self._lock:
                del self._began[thread]
                if not self._waiting or not self._has_room():
                    return
                self._began[thread] = time.monotonic()
                future, call = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
