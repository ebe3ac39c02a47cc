"""What follows `/branch`, which reads the same in a chat and in an editor."""

import re

from fleetd.protocol.errors import invalid

_FROM_TURN = re.compile(r"(?:--turn(?:[ =]+|$)(\S*)|(\d+)$)\s*(.*)", re.DOTALL)


def turn_and_message(words: str) -> tuple[int | None, str]:
    """A number alone is a turn too."""
    if not (found := _FROM_TURN.match(words)):
        return None, words
    number = found[1] or found[2] or ""
    if not re.fullmatch(r"[1-9][0-9]{0,8}", number):
        raise invalid("a turn is a number from 1 up, as in `/branch --turn 2`")
    return int(number), found[3]
