import pytest

from fleetctl.session.slash import file_flags, turn_and_message
from fleetd.protocol.errors import FleetError


@pytest.mark.parametrize(
    ("words", "read"),
    [("", (None, "")), ("2", (2, "")), ("2 more ideas", (None, "2 more ideas")), ("--turn=3 why?", (3, "why?"))],
)
def test_a_turn_is_a_flag_or_a_number_alone(words, read):
    assert turn_and_message(words) == read


@pytest.mark.parametrize("words", ["--turn", "--turn two", "0"])
def test_a_turn_that_is_no_number_is_refused_and_not_sent(words):
    with pytest.raises(FleetError, match="from 1 up"):
        turn_and_message(words)


@pytest.mark.parametrize(
    ("words", "flags", "read"),
    [
        ("--turn 2 --files try --files", ["--files"], (2, "try --files")),
        ("--files --keep-later --turn=2", ["--files", "--keep-later"], (2, "")),
        ("2 --files", ["--files"], (2, "")),
        ("what does --files do?", [], (None, "what does --files do?")),
    ],
)
def test_the_flags_for_files_count_only_before_the_message(words, flags, read):
    found, rest = file_flags(words)
    assert (found, turn_and_message(rest)) == (flags, read)
