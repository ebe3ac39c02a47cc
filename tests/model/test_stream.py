import json
import random

import pytest

from fleetd.model import stream
from fleetd.model.entries import calls_in, raw_blocks, text_in
from fleetd.model.failures import Remedy
from fleetd.model.stream import Response
from fleetd_scripted import events
from fleetd_scripted.events import frame
from fleetd_scripted.script import BilledTokens

BILL = BilledTokens(input=5, written=70, read=900, output=33)
BLOCKS = [
    {"type": "thinking", "thinking": "hm, déjà vu", "signature": "sig"},
    {"type": "text", "text": "naïve 🚀 text\nwith data: lines\n\nand \u2028 more"},
    {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"file_path": "é.txt", "n": [1, {"a": None}]}},
]
START, MIDDLE, END = [events.opening("m", BILL)], events.content(BLOCKS, 5), events.closing("tool_use", BILL)
WHOLE = b"".join(START + MIDDLE + END)
ODD_VALUES = [None, True, -1, 10**30, 1.5, "", "text", "tool_use", [], {}, [[]], {"type": "text"}, "\ud800"]


def parsed(*chunks):
    streamed = []
    response = Response(lambda piece, thinking: streamed.append((piece, thinking)), lambda: None)
    for chunk in chunks:
        response.feed(chunk)
    return response, streamed


def result(*chunks):
    response, streamed = parsed(*chunks)
    return response.complete, response.failure, response.stop_reason, response.usage, response.content(), streamed


def chunked(data, dice):
    cuts = sorted(dice.randrange(len(data) + 1) for _ in range(dice.choice([1, 5, 50, 500])))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def test_a_response_is_put_together_whole_and_in_order():
    response, streamed = parsed(WHOLE)
    assert (response.complete, response.stop_reason, response.content()) == (True, "tool_use", BLOCKS)
    assert (response.usage.input, response.usage.output_tokens) == (975, 33)
    assert "".join(piece for piece, thinking in streamed if not thinking) == BLOCKS[1]["text"]


@pytest.mark.parametrize("data", [WHOLE, WHOLE.replace(b"\n", b"\r\n"), WHOLE.replace(b"\ndata: ", b"\n: hi\ndata:")])
def test_any_chunking_and_any_spelling_give_the_same_response(data):
    dice, expected = random.Random(1), result(WHOLE)
    assert result(*(data[i : i + 1] for i in range(len(data)))) == expected
    for _ in range(200):
        assert result(*chunked(data, dice)) == expected


def test_a_stream_that_ends_anywhere_early_is_not_complete():
    assert not any(parsed(WHOLE[:end])[0].complete for end in range(len(WHOLE)))


@pytest.mark.parametrize(
    "novelty",
    [
        frame("novel"),
        frame("novel", delta="a string", index="x", message=3, usage=[], error=False),
        b"event: keepalive\ndata: not json\n\n",
        frame("content_block_delta", index=2, delta={"type": "novel_delta", "text": "no part of the call"}),
    ],
)
def test_events_and_deltas_that_are_new_to_us_are_passed_over(novelty):
    assert result(*START, *MIDDLE, novelty, *END) == result(WHOLE)


@pytest.mark.parametrize("block", [{"type": "redacted_thinking", "data": "x"}, {"type": "novel", "a": {"b": [1]}}])
def test_a_block_that_is_new_to_us_is_kept_to_be_sent_back(block):
    response, _ = parsed(*START, *MIDDLE, frame("content_block_start", index=3, content_block=block), *END)
    assert response.content() == [*BLOCKS, block]


def test_later_counts_replace_earlier_ones():
    later = frame("message_delta", delta={}, usage={"output_tokens": 9, "input_tokens": 6})
    assert parsed(*START, later, *END)[0].usage.input == 976
    assert parsed(*START)[0].usage.output_tokens is None


@pytest.mark.parametrize("count", [-5, 10**18, "many"])
def test_a_count_that_makes_no_sense_is_a_failure(count):
    response, _ = parsed(*START, frame("message_delta", delta={}, usage={"output_tokens": count}), *END)
    assert (response.complete, response.failure.remedy, response.usage.output_tokens) == (False, Remedy.RETRY, None)


def test_a_response_past_the_size_limit_is_given_up(monkeypatch):
    monkeypatch.setattr(stream, "MOST_BYTES", 2**20)
    assert "passed 1 MB" in parsed(b"data: ", *[b"x" * 2**16] * 17)[0].failure.reason


def with_odd_bytes(dice):
    data = bytearray(WHOLE)
    for _ in range(dice.randint(1, 4)):
        at = dice.randrange(len(data))
        data[at : at + dice.randrange(30)] = dice.choice([dice.randbytes(3), b"\n\n", b"", b"[" * 3000, b'"'])
    return bytes(data)


def with_odd_values(dice):
    frames = START + MIDDLE + END
    at = dice.randrange(len(frames))
    name, _, data = frames[at].partition(b"\ndata: ")
    holder = event = json.loads(data)
    while isinstance(holder[key := dice.choice(list(holder))], dict) and holder[key] and dice.random() < 0.8:
        holder = holder[key]
    holder[key] = dice.choice(ODD_VALUES)
    frames[at] = b"%b\ndata: %b\n\n" % (name, json.dumps(event).encode())
    if dice.random() < 0.3:
        frames.insert(dice.randrange(len(frames)), frames.pop(dice.randrange(len(frames))))
    return b"".join(frames)


@pytest.mark.parametrize("spoil", [with_odd_bytes, with_odd_values, lambda dice: b"data:%b\n\n" % dice.randbytes(20)])
def test_garbage_gives_a_failure_or_content_that_can_be_used_and_never_an_exception(spoil):
    dice, failures = random.Random(2), 0
    for _ in range(1500):
        data = spoil(dice)
        complete, failure, _, _, content, _ = outcome = result(data)
        assert result(*chunked(data, dice)) == outcome
        assert not (complete and failure)
        failures += failure is not None
        if content is not None:
            assert len(calls_in(content)) <= len(raw_blocks(content))
            assert isinstance(text_in(content) + text_in(content, "thinking"), str)
    assert failures > 100
