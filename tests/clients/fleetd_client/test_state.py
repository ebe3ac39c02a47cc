import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetd.protocol import events
from fleetd.protocol.agents import Approval
from fleetd_client import AsyncClient, Client, TreeState
from fleetd_client.state import ConversationState, TopUp
from fleetd_scripted import calls, says
from tests.support.waiting import deadline, in_thread

WHOSE = {"agent": "a", "tree": "a"}


def folded(*items):
    conversation = ConversationState()
    return [shown for item in items for shown in conversation.apply(item)]


def shown(pieces, whole):
    """The text that a client shows, with None where it is told to discard what came before."""
    *items, end = folded(
        *(events.TextEvent(text=piece, **WHOSE) for piece in pieces), events.SaidEvent(text=whole, **WHOSE)
    )
    assert isinstance(end, events.SaidEvent)
    return [None if isinstance(item, events.DiscardedEvent) else item.text for item in items]


@pytest.mark.parametrize(
    ("pieces", "rest"),
    [([], ["one two"]), (["one"], [" two"]), (["one ", "two"], []), (["\none\n"], [" two"]), (["onetwo\n"], [])],
)
def test_said_adds_only_what_was_not_streamed(pieces, rest):
    assert shown(pieces, "one two") == pieces + rest


@settings(max_examples=100)
@given(st.text("ab \n`", min_size=1), st.integers(0, 20))
def test_however_much_was_streamed_each_character_is_shown_once(text, streamed):
    assert "".join(shown(list(text[:streamed]), text)) == text


def test_a_response_that_lost_its_middle_is_shown_again_whole():
    assert shown(["one ", "three"], "one two three") == ["one ", "three", None, "one two three"]


def test_only_text_that_was_shown_is_discarded():
    text, discarded = events.TextEvent(text="x", **WHOSE), events.DiscardedEvent(**WHOSE)
    assert folded(discarded, text, discarded, discarded) == [text, discarded]


def test_a_call_comes_once_and_has_one_result_even_if_its_turn_ends_first():
    call, again = (events.ToolCallEvent(call="c", name="bash", title="bash", input={}, **WHOSE) for _ in range(2))
    end, late = (
        events.TurnEndedEvent(turn=1, **WHOSE),
        events.ToolResultEvent(call="c", is_error=True, text="x", **WHOSE),
    )
    stopped = events.ToolResultEvent(call="c", is_error=True, text="", **WHOSE)
    assert folded(call, again, end, late) == [call, stopped, end]


async def test_the_questions_are_the_open_cards_and_the_paused_trees(fleet, model):
    model.script = lambda request: says("ok") if request.step else calls("bash", command="true", unsandboxed=True)
    await fleet.reaches(await fleet.spawn(name="asks"), waiting_for="approval")
    await fleet.run(name="poor", limits={"max_tree_tokens": 100})
    state = TreeState()
    async with (
        deadline("the questions to open and close"),
        AsyncClient(fleet.socket) as client,
        client.stream() as stream,
    ):
        async for item in state.follow(stream):
            if isinstance(item, events.CaughtUpEvent):
                assert [type(question) for question in state.questions.values()] == [TopUp, Approval]
                await client.approve("asks", allow=False)
                await client.cancel("poor")
            elif state.caught_up and not state.questions:
                break


async def test_the_blocking_client_goes_on_from_a_cursor(fleet):
    id = (await fleet.run("hello", kind="chat"))["id"]

    def read():
        with Client(fleet.socket).stream(id, conversation=id) as first:
            assert next(first).mail.text == "hello"
        with Client(fleet.socket).stream(id, conversation=id, cursor=first.cursor) as second:
            return next(second).text

    assert await in_thread(read) == "ok"
