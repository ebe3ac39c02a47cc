"""Pointing at the worktree what an installer pointed at the checkout: editable installs, scripts and links."""

import os
import re
import shlex
from urllib.parse import quote

from fleetd.workspace.paths.names import within

MOST_BYTES = 1 << 20
_SCRIPT_FOLDERS = ("/bin", "/.bin")
_NAMES = ("direct_url.json", "pyvenv.cfg", ".modules.yaml")
_STARTS = ("__editable__", "_editable_", ".pnpm-workspace-state")
_ENDINGS = (".pth", ".egg-link", "_editable.py", "_editable_loader.py")
_SHEBANG_BYTES = 127


class Relocation:
    """`checkouts` are all the paths by which the folders that `worktree` came from are known."""

    def __init__(self, checkouts: list[str], worktree: str) -> None:
        self._worktree = worktree
        # The worktree stands for itself, because it may lie inside a checkout.
        self._new = {os.fsencode(old): os.fsencode(worktree) for old in (*checkouts, worktree)}
        self._new |= {b"file://" + quote(old).encode(): b"file://" + quote(worktree).encode() for old in checkouts}
        either = b"|".join(map(re.escape, sorted(self._new, key=len, reverse=True)))
        self._old = re.compile(rb"(?<![\w.-])(?:%s)(?![\w.+@~\x80-\xff-])" % either)

    @staticmethod
    def concerns(folder: str, name: str) -> bool:
        """Whether installers write absolute paths into such a file."""
        return folder.endswith(_SCRIPT_FOLDERS) or name in _NAMES or name.startswith(_STARTS) or name.endswith(_ENDINGS)

    def path(self, path: str) -> str:
        return os.fsdecode(self._replaced(os.fsencode(path)))

    def link(self, target: str, old_folder: str, old_top: str) -> str:
        """The new target of a link in `old_folder`. One that leaves the checkout still leads where it did."""
        absolute = os.path.normpath(os.path.join(old_folder, target))
        return target if not os.path.isabs(target) and within(absolute, old_top) else self.path(absolute)

    def content(self, data: bytes) -> bytes:
        if b"\0" in data or not any(old in data for old in self._new):
            return data
        new = self._replaced(data)
        line, _, rest = new.partition(b"\n")
        start = b"#!" + os.fsencode(self._worktree)
        if line.startswith(start) and b"python" in line and (b" " in start or len(line) > _SHEBANG_BYTES):
            # The kernel cannot start such an interpreter. The shell can, and to Python these lines are a string.
            program, *options = os.fsdecode(line[len(start) :]).split()
            words = os.fsencode(shlex.join([self._worktree + program, *options]))
            return b"#!/bin/sh\n'''exec' %s \"$0\" \"$@\"\n' '''\n%s" % (words, rest)
        return new

    def _replaced(self, data: bytes) -> bytes:
        return self._old.sub(lambda found: self._new[found[0]], data)
