"""Locks for threads, one for each path, so that work on one path never waits for work on another."""

import threading
from weakref import WeakValueDictionary

_locks: WeakValueDictionary[tuple[str, str], threading.Lock] = WeakValueDictionary()
_making = threading.Lock()


def lock_for(purpose: str, path: str) -> threading.Lock:
    with _making:
        return _locks.setdefault((purpose, path), threading.Lock())
