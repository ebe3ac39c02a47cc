"""The examples in section 7 of the JSON-RPC 2.0 specification, with their methods added to the table."""

import json

import pytest
from msgspec import Struct

from fleetd.fleet.gates import Gate
from fleetd.ops import methods
from fleetd.ops.operation import Operation, Via
from tests.support.wire import connect


class Subtract(Struct):
    minuend: int
    subtrahend: int


class Nothing(Struct):
    pass


async def subtract(request, params):
    return params.minuend - params.subtrahend


async def get_data(request, params):
    return ["hello", 5]


@pytest.fixture(autouse=True)
def examples_methods(monkeypatch):
    view = {
        "subtract": Operation("subtract", Gate.ALWAYS, Via.METHOD, Subtract, subtract, ""),
        "sum": Operation("sum", Gate.ALWAYS, Via.METHOD, Nothing, get_data, ""),
        "get_data": Operation("get_data", Gate.ALWAYS, Via.METHOD, Nothing, get_data, ""),
    }
    monkeypatch.setattr(methods, "view_of", lambda gates, via: view)


def brief(answer):
    """An id, with the result or the error's code."""
    if isinstance(answer, list):
        return list(map(brief, answer))
    assert answer["jsonrpc"] == "2.0"
    assert ("result" in answer) != ("error" in answer)
    return answer["id"], answer["result"] if "result" in answer else answer["error"]["code"]


BY_NAME_ONLY = -32602
SUM = '{"jsonrpc": "2.0", "method": "sum", "params": [1,2,4], "id": "1"}'
HELLO = '{"jsonrpc": "2.0", "method": "notify_hello", "params": [7]}'
EXAMPLES = [
    ('{"jsonrpc": "2.0", "method": "subtract", "params": [42, 23], "id": 1}', (1, BY_NAME_ONLY)),
    ('{"jsonrpc": "2.0", "method": "subtract", "params": [23, 42], "id": 2}', (2, BY_NAME_ONLY)),
    ('{"jsonrpc": "2.0", "method": "subtract", "params": {"subtrahend": 23, "minuend": 42}, "id": 3}', (3, 19)),
    ('{"jsonrpc": "2.0", "method": "subtract", "params": {"minuend": 42, "subtrahend": 23}, "id": 4}', (4, 19)),
    ('{"jsonrpc": "2.0", "method": "update", "params": [1,2,3,4,5]}', None),
    ('{"jsonrpc": "2.0", "method": "foobar"}', None),
    ('{"jsonrpc": "2.0", "method": "foobar", "id": "1"}', ("1", -32601)),
    ('{"jsonrpc": "2.0", "method": "foobar, "params": "bar", "baz]', (None, -32700)),
    ('{"jsonrpc": "2.0", "method": 1, "params": "bar"}', (None, -32600)),
    (f'[{SUM}, {{"jsonrpc": "2.0", "method"]', (None, -32700)),
    ("[]", (None, -32600)),
    ("[1]", [(None, -32600)]),
    ("[1,2,3]", [(None, -32600)] * 3),
    (
        f'[{SUM}, {HELLO}, {{"jsonrpc": "2.0", "method": "subtract", "params": [42,23], "id": "2"}}, {{"foo": "boo"}}, '
        '{"jsonrpc": "2.0", "method": "foo.get", "params": {"name": "myself"}, "id": "5"}, '
        '{"jsonrpc": "2.0", "method": "get_data", "id": "9"}]',
        [("1", BY_NAME_ONLY), ("2", BY_NAME_ONLY), (None, -32600), ("5", -32601), ("9", ["hello", 5])],
    ),
    (f'[{{"jsonrpc": "2.0", "method": "notify_sum", "params": [1,2,4]}}, {HELLO}]', None),
]
CORNERS = [
    ('{"jsonrpc": "2.0", "method": "get_data", "id": null}', (None, ["hello", 5])),
    ('{"jsonrpc": "2.0", "method": "get_data", "id": 1.5, "params": []}\r', (1.5, ["hello", 5])),
    ('{"jsonrpc": "2.0", "method": "get_data", "id": true}', (None, -32600)),
    ('{"jsonrpc": "1.0", "method": "get_data", "id": 1}', (1, -32600)),
    ("  \r", None),
]


async def test_each_example_gets_the_answer_that_the_specification_gives(fleet):
    for line, expected in EXAMPLES + CORNERS:
        async with connect(fleet.socket) as wire:
            wire.writer.write(line.encode() + b"\n")
            wire.writer.write_eof()
            answers = [brief(json.loads(answer)) for answer in (await wire.reader.read()).splitlines()]
        assert (line, answers) == (line, [expected] if expected else [])
