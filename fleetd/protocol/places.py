"""Where the socket, the state and the config file are."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

CREDENTIAL = "anthropic-api-key"
PROVIDER_NAME = r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}"  # it is part of a file's name
KEY_ADDRESS = "for "  # what starts the second line of a provider's key file
_SUN_PATH = 107


def _xdg(variable: str, default: str) -> str:
    base = os.environ.get(variable, "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser(default), "fleetd")


def state_dir() -> str:
    return os.path.abspath(os.environ.get("FLEETD_STATE_DIR") or _xdg("XDG_STATE_HOME", "~/.local/state"))


def config_file() -> str:
    default = os.path.join(_xdg("XDG_CONFIG_HOME", "~/.config"), "config.toml")
    return os.path.abspath(os.environ.get("FLEETD_CONFIG") or default)


def socket_path() -> str:
    if chosen := os.environ.get("FLEETD_SOCKET"):
        return os.path.abspath(chosen)
    # cron and `su` leave XDG_RUNTIME_DIR unset, and must still find the daemon of the login session.
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    if os.path.isabs(runtime) and os.access(runtime, os.W_OK):
        return os.path.join(runtime, "fleetd", "fleetd.sock")
    return os.path.join(state_dir(), "run", "fleetd.sock")


def agent_sockets(socket: str) -> str:
    """The folder of the sockets that belong to one agent each."""
    return f"{socket}.d"


def socket_lock(socket: str) -> str:
    return f"{socket}.lock"


def is_agents_socket(path: str) -> bool:
    main = os.path.dirname(path).rpartition(".")[0]
    return os.path.dirname(path) == agent_sockets(main) and os.path.exists(socket_lock(main))


def key_file(state: str, provider: str | None = None) -> str:
    """Where `fleetctl login` keeps the default server's API key, or a provider's."""
    return os.path.join(state, f"api-key.{provider}" if provider else "api-key")


@contextmanager
def socket_address(path: str) -> Iterator[str]:
    """An address for `bind` or `connect`, which take no path longer than 107 bytes."""
    if len(os.fsencode(path)) <= _SUN_PATH:
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def ripgrep() -> str | None:
    """The system's ripgrep. It runs outside the sandbox, so PATH is not searched: that may lead into a workspace."""
    folders = ("/usr/bin", "/usr/local/bin", "/run/current-system/sw/bin")
    return next((path for folder in folders if os.access(path := f"{folder}/rg", os.X_OK)), None)
