"""The defaults that a new tree takes from the process that starts it: its folder and its toolchain."""

import os

from fleetd.protocol.errors import invalid
from fleetd.protocol.toolchain import toolchain_env
from fleetd_client.wire import Json

OPENS_A_TREE = ("spawn", "guest")


def with_local_defaults(params: Json, *, owner: bool) -> Json:
    """Fill in this process's folder and toolchain for the owner. A child inherits both, so nothing is filled in."""
    filled = dict(params)
    if owner or params.get("cwd"):
        try:
            filled["cwd"] = os.path.abspath(params.get("cwd") or os.curdir)
        except FileNotFoundError:
            raise invalid("the current folder has been deleted: change to one that exists") from None
    if owner and params.get("env") is None:
        # A value that is not UTF-8 cannot be sent, and is no reason to refuse the whole spawn.
        filled["env"] = {name: value for name, value in toolchain_env(os.environ).items() if _is_utf8(value)}
    return filled


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
