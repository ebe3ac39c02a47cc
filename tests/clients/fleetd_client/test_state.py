import pytest

from fleetctl.bridges.acp.speech import Speech


def shown(pieces, whole):
    speech = Speech()
    updates = [update for piece in pieces for update in speech.text(piece)]
    speech.settled()
    return [update.content.text for update in [*updates, *speech.said(whole)]]


@pytest.mark.parametrize(
    ("pieces", "rest"),
    [([], ["one two"]), (["one"], [" two"]), (["one ", "two"], []), (["\none\n"], [" two"]), (["onetwo\n"], [])],
)
def test_said_adds_only_what_was_not_streamed(pieces, rest):
    assert shown(pieces, "one two") == pieces + rest


def test_a_response_that_lost_its_middle_is_shown_again_whole():
    *_, note, again = shown(["one ", "three"], "one two three")
    assert "Here it is whole" in note
    assert again.strip() == "one two three"
