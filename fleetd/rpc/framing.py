"""Splits bytes into lines, parses lines into calls, and encodes answers and notifications."""

from typing import Any

import msgspec
from msgspec import Struct

from fleetd.protocol import sizes
from fleetd.protocol.errors import Code, FleetError, over_limit

_encode = msgspec.json.Encoder().encode
_EVENT = b'{"jsonrpc":"2.0","method":"event","params":%b}\n'
_ITEM = b'{"jsonrpc":"2.0","method":"item","params":{"cursor":"%b","item":%b}}\n'


class RpcCall(Struct, frozen=True):
    """One request. `answered` is false for a notification. An invalid one has a `refusal`, and is always answered."""

    id: Any = None
    answered: bool = True
    method: str = ""
    params: Any = None
    refusal: FleetError | None = None


class LineSplitter:
    """Splits a stream at line feeds. A line that is too long is reported as None at once, and then skipped."""

    def __init__(self) -> None:
        self._start = bytearray()
        self._skipping = False

    def feed(self, chunk: bytes) -> list[bytes | None]:
        lines: list[bytes | None] = []
        parts = chunk.split(b"\n")
        for index, part in enumerate(parts, 1):
            if not self._skipping:
                self._start += part
            if len(self._start) > sizes.LINE_BYTES:
                self._start, self._skipping = bytearray(), True
                lines.append(None)
            if index < len(parts):
                if self._start and not self._start.isspace():
                    lines.append(bytes(self._start))
                self._start, self._skipping = bytearray(), False
        return lines


def parse(line: bytes | None) -> RpcCall | list[RpcCall]:
    if line is None:
        return RpcCall(
            refusal=over_limit(f"the line is longer than {sizes.LINE_BYTES // 2**20} MB: send less at a time")
        )
    if _too_many_values(line):
        return RpcCall(refusal=over_limit(f"the line has more than {sizes.LINE_VALUES:,} values: send less at a time"))
    try:
        value = msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return RpcCall(refusal=FleetError(Code.PARSE_ERROR, f"the line is not one JSON value in UTF-8: {error}"))
    except RecursionError:
        return RpcCall(refusal=FleetError(Code.PARSE_ERROR, _TOO_DEEP))
    if not isinstance(value, list):
        return _call(value)
    if not value:
        return _invalid(None, "a batch must hold at least one request")
    if len(value) > sizes.BATCH:
        return RpcCall(refusal=over_limit(f"the batch has more than {sizes.BATCH:,} requests: split it"))
    return [_call(item) for item in value]


_TOO_DEEP = f"the JSON is nested more than {sizes.NESTING} levels deep"


def _too_many_values(line: bytes) -> bool:
    """Counted before decoding, because a line full of `[],` would hold the loop for seconds and take 500 MB."""
    if len(line) < sizes.LINE_VALUES:
        return False
    most_quotes = 4 * sizes.LINE_VALUES  # a key and a string for each value
    parts = line.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', most_quotes)
    outside_strings = b"".join(parts[::2])
    return len(parts) > most_quotes or 1 + sum(map(outside_strings.count, b",[{")) > sizes.LINE_VALUES


def _call(value: Any) -> RpcCall:
    if not isinstance(value, dict):
        return _invalid(None, "a request must be an object")
    id, method, params = value.get("id"), value.get("method"), value.get("params", {})
    if isinstance(id, bool) or not isinstance(id, str | int | float | None):
        return _invalid(None, "`id` must be a string, a number or null")
    if value.get("jsonrpc") != "2.0":
        return _invalid(id, '`jsonrpc` must be "2.0"')
    if not isinstance(method, str):
        return _invalid(id, "`method` must be a string")
    if not isinstance(params, dict | list):
        return _invalid(id, "`params` must be an object")
    refusal = FleetError(Code.INVALID_PARAMS, _TOO_DEEP) if sizes.too_deep(params) else None
    return RpcCall(id, "id" in value, method, params, refusal)


def _invalid(id: Any, why: str) -> RpcCall:
    return RpcCall(id, refusal=FleetError(Code.INVALID_REQUEST, why))


def result(id: Any, value: object) -> bytes:
    return _encode({"jsonrpc": "2.0", "id": id, "result": value})


def error(id: Any, code: Code, message: str, data: dict[str, str] | None = None) -> bytes:
    extra = {"data": {name: _printable(value) for name, value in data.items()}} if data else {}
    return _encode({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": _printable(message), **extra}})


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def notifications(events: list[tuple[int | str, bytes]], *, with_cursors: bool) -> bytes:
    return b"".join([_ITEM % (str(at).encode(), body) if with_cursors else _EVENT % body for at, body in events])
