"""Functions for the pool's tests to run in its helpers."""

import os
import pathlib
import re
import signal

from fleetd.protocol.errors import over_limit


def spin(pid_file):
    pathlib.Path(pid_file).write_text(str(os.getpid()))
    re.match(r"(a+)+$", "a" * 100 + "!")


def refuse():
    raise over_limit("too much")


def surroundings():
    print("noise", flush=True)
    return dict(os.environ), os.getcwd()


def block(folder):
    pathlib.Path(folder, str(os.getpid())).touch()
    signal.pause()
