"""The inside of one of the pool's helper processes."""

import ctypes
import gc
import os
import pickle
import resource
import select
import signal
import struct
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from fleetd.protocol.errors import FleetError, over_limit

LENGTH = struct.Struct("!Q")
TAKEN = b"+"
MEMORY_BYTES = 2 << 30
_PR_SET_PDEATHSIG = 1


def serve() -> None:
    daemon, idle_seconds = int(sys.argv[1]), float(sys.argv[2])
    # A regular expression that never ends would not notice a closed pipe, so the kernel does the killing.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != daemon:
        return
    gc.set_threshold(100_000)  # A scan makes very many objects and no cycles.
    inherited = resource.getrlimit(resource.RLIMIT_AS)[0]
    cap = MEMORY_BYTES if inherited == resource.RLIM_INFINITY else min(inherited, MEMORY_BYTES)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    # If the daemon is killed, a pipe may close a moment before the signal arrives.
    with suppress(BrokenPipeError), open(0, "rb") as requests, open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # A stray print must not end up in an answer.
        while header := requests.read(LENGTH.size):
            request = requests.read(*LENGTH.unpack(header))
            work = _work(request)  # It comes first, so that the time of its imports does not make the call seem slow.
            answers.write(TAKEN)
            answers.flush()
            answer = _answer(work)
            answers.write(LENGTH.pack(len(answer)) + answer)
            answers.flush()
            if not select.select([requests], [], [], idle_seconds)[0]:
                return


def _work(request: bytes) -> Callable[[], object]:
    try:
        fn, args = pickle.loads(request)
    except Exception:
        return partial(pickle.loads, request)  # It fails in the same way, and that is the answer.
    return partial(fn, *args)


def _answer(work: Callable[[], object]) -> bytes:
    failure: Exception
    try:
        return pickle.dumps((None, work()))
    except (FleetError, OSError) as error:
        failure = error
    except MemoryError:
        failure = over_limit(f"This needs more than {MEMORY_BYTES >> 30} GiB of memory. Try a smaller job.")
    except Exception:
        failure = RuntimeError(f"in a helper process:\n{traceback.format_exc()}")
    return pickle.dumps((failure, None))
