"""A limit on the time that some calls may take together. It uses a signal, since nothing else interrupts `re`."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Self, TypeVar

_T = TypeVar("_T")


class OutOfTimeError(Exception):
    pass


class TimeLimit:
    """Only the main thread gets signals, so in any other the time is used up from the start."""

    def __init__(self, seconds: float) -> None:
        self._has_signals = threading.current_thread() is threading.main_thread()
        self._seconds_left = seconds if self._has_signals else 0
        self._is_running = False

    def __enter__(self) -> Self:
        if self._has_signals:
            self._former = signal.signal(signal.SIGALRM, self._interrupt)
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_signals:
            signal.signal(signal.SIGALRM, self._former)

    def call(self, function: Callable[..., _T], *arguments: object) -> _T:
        """The function may be stopped at any point, so it must hold nothing that needs closing."""
        if self._seconds_left <= 0:
            raise OutOfTimeError
        self._is_running, began = True, time.perf_counter()
        try:
            signal.setitimer(signal.ITIMER_REAL, self._seconds_left)
            return function(*arguments)
        finally:
            self._is_running = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            self._seconds_left -= time.perf_counter() - began

    def _interrupt(self, *_: object) -> None:
        if self._is_running:
            self._is_running, self._seconds_left = False, 0
            raise OutOfTimeError
