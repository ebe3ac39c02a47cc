"""What processes use of the machine, as /proc tells it."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct


class Memory(Struct, frozen=True):
    """In bytes. Pages of files are left out, because the kernel can take them back."""

    private: int = 0  # swap included
    shared: int = 0


def resident_memory(pids: Iterable[int]) -> Memory:
    """Quick, but it counts a page again for each forked process that shares it."""
    found = [_fields(pid, "status") for pid in pids]
    return _total(found, (b"RssAnon", b"VmSwap"), b"RssShmem")


def exact_memory(pids: Iterable[int]) -> Memory:
    """Slow, and each page counts once. A process that hides its pages counts with all that it has resident."""
    found = [
        fields if b"Pss_Anon" in (fields := _fields(pid, "smaps_rollup")) else _fields(pid, "status") for pid in pids
    ]
    return _total(found, (b"Pss_Anon", b"SwapPss", b"RssAnon", b"VmSwap"), b"Pss_Shmem", b"RssShmem")


def bytes_written(pids: Iterable[int]) -> int:
    """To disks, by these processes and by the children that they have waited for."""
    return sum(_fields(pid, "io").get(b"write_bytes", 0) for pid in pids)


def bytes_in(folder: str) -> int:
    """How much of a file system is in use."""
    with suppress(OSError):
        status = os.statvfs(folder)
        return (status.f_blocks - status.f_bfree) * status.f_frsize
    return 0


def _total(found: list[dict[bytes, int]], private: tuple[bytes, ...], *shared: bytes) -> Memory:
    return Memory(*(1024 * sum(each.get(name, 0) for each in found for name in names) for names in (private, shared)))


def _fields(pid: int, name: str) -> dict[bytes, int]:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return {key: int(value) for key, value in re.findall(rb"^(\w+):\s+(\d+)(?: kB)?$", file.read(), re.MULTILINE)}
    return {}
