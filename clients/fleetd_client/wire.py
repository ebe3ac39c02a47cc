"""JSON-RPC lines, and a blocking connection that carries them."""

import json
import socket
from typing import Any

from fleetd.protocol import sizes
from fleetd.protocol.errors import Code, ErrorReason, FleetError, invalid
from fleetd_client.errors import ConnectionLost, NoDaemon

Json = dict[str, Any]


def request(id: int, method: str, params: Json) -> bytes:
    """A line that the daemon could not parse is refused here, because the daemon's refusal would have no `id`."""
    message = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
    try:
        line = json.dumps(message, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode() + b"\n"
    except UnicodeEncodeError as error:
        before, after = error.object[: error.start][-20:], error.object[error.start : error.start + 20]
        nearby = before.rpartition('"')[2] + after.partition('"')[0]
        raise invalid(f"the text near {nearby!r} is not valid UTF-8: convert or rename it") from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"the params of {method} cannot be written as JSON: {error}") from None
    if len(line) > sizes.LINE_BYTES:
        raise invalid(f"this call is {len(line):,} bytes, and the most is {sizes.LINE_BYTES:,}: send less")
    return line


def parse(line: bytes) -> Json:
    if not line.endswith(b"\n"):
        raise ConnectionLost("the daemon hung up")
    try:
        message = json.loads(line)
    except ValueError:
        message = None
    if not isinstance(message, dict):
        raise NoDaemon("what answers on the socket is not fleetd: check FLEETD_SOCKET")
    return message


def result_of(answer: Json) -> Json:
    if error := answer.get("error"):
        # Under socket activation, a daemon that fails turns away the clients that waited for it.
        if answer.get("id") is None and error.get("data", {}).get("reason") == ErrorReason.CANNOT_START:
            raise NoDaemon(error["message"])
        code = next((code for code in Code if code == error["code"]), Code.INTERNAL)
        raise FleetError(code, error["message"], error.get("data"))
    result: Json = answer["result"]
    return result


class BlockingConnection:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._lines = connected.makefile("rb", 2**16)

    def send(self, lines: bytes) -> None:
        try:
            self._socket.sendall(lines)
        except ConnectionError as error:
            raise ConnectionLost("the daemon hung up") from error

    def receive(self) -> Json:
        try:
            return parse(self._lines.readline())
        except ConnectionResetError as error:
            raise ConnectionLost("the daemon hung up") from error

    def close(self) -> None:
        self._lines.close()
        self._socket.close()
