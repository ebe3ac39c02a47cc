"""An error, in the words of the command line."""

import re

# The daemon's advice is for any client, so it names methods and params. A person needs commands and flags.
_AS_TYPED = {
    "`agents` lists them": "`fleetctl agents --all` lists them",
    "`approvals` lists them": "`fleetctl approvals` lists them",
    "there is no method 'inbox': rpc.discover lists them": (
        "only a guest has an inbox: set FLEETD_SOCKET to the socket that `fleetctl guest` printed"
    ),
    "ask for read access": "pass --read-only",
}
_BOUNDS = {"<=": "at most", ">": "above"}


def message_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    message = str(error)
    if bound := re.fullmatch(r"limits\.(\w+): Expected `\w+` (<=|>) (\S+)", message):
        from fleetctl.session.tree_flags import LIMIT_FLAGS

        return f"{LIMIT_FLAGS[bound[1]][0]} must be {_BOUNDS[bound[2]]} {float(bound[3]):,.0f}"
    for advice, typed in _AS_TYPED.items():
        message = message.replace(advice, typed)
    return message
