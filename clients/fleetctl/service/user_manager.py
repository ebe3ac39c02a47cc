"""The person's systemd user manager: whether there is one, where it reads units, and how long it lives."""

import os
import pwd
import re
from pathlib import Path

from fleetctl.exits import CommandError
from fleetd_client import launch

_LINGERERS = Path("/var/lib/systemd/linger")
_FIRST_PATH = re.compile(r'"((?:\\.|[^"\\])*)/user\.control"|(/.*?)/user\.control')


def manager_problem() -> str | None:
    asked = launch.systemctl("show", "--property=Version")
    return (asked.stderr.strip() or "systemctl failed") if asked.returncode else None


def require_manager() -> None:
    if os.environ.get("FLEETD_AGENT"):
        raise CommandError("only the owner can manage the service, and this is an agent's shell")
    if problem := manager_problem():
        raise CommandError(
            f"there is no systemd user manager to run the service ({problem}).\n"
            "After `su` or `sudo`, log in as this user instead. Without systemd, as in a container, no service is "
            "needed: fleetctl starts the daemon when a command needs it."
        )


def unit_folder() -> Path:
    """The manager is asked, because an XDG_CONFIG_HOME that a shell's profile sets never reaches it."""
    listed = launch.systemctl("show", "--property=UnitPath", "--value").stdout
    if (first := _FIRST_PATH.match(listed)) is None:
        raise CommandError(
            "the user manager does not say where it reads units: see `systemctl --user show -p UnitPath`"
        )
    return Path(first[2] or re.sub(r"\\(.)", r"\1", first[1]), "user")


def lingers() -> bool:
    try:
        return (_LINGERERS / pwd.getpwuid(os.getuid()).pw_name).exists()
    except (KeyError, OSError):
        return False


def linger_advice() -> str | None:
    if lingers():
        return None
    return "it runs only while you are logged in. To run it from boot, turn on lingering:\n  loginctl enable-linger"
