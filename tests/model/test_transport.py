"""Faults below the level of HTTP, from a server that writes whatever bytes it is given."""

import asyncio
import gzip
import re
import socket
import struct
from contextlib import asynccontextmanager

import pytest

from fleetd.model import sdk
from fleetd.model.catalog import Catalog
from fleetd.model.credentials import Credentials
from fleetd.model.endpoints import Routes
from fleetd.model.failures import Remedy
from fleetd.model.prices import ModelSettings
from fleetd.model.stream import Response
from fleetd.model.transport import Transport
from fleetd_scripted import ScriptedModel, events, says
from fleetd_scripted.script import BilledTokens
from tests.support.waiting import SECONDS

STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
OPENING = events.opening("m", BilledTokens(input=10))
OVERLOAD = events.frame("error", error={"type": "overloaded_error"})
WHOLE = OPENING + b"".join(events.closing("end_turn", BilledTokens(output=3)))


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@asynccontextmanager
async def transport_to(url, tmp_path, stall_timeout=60):
    transport = Transport(Credentials({"ANTHROPIC_API_KEY": "key"}, str(tmp_path)), Routes(url), stall_timeout)
    try:
        yield transport
    finally:
        await transport.close()


async def attempt(tmp_path, answer, *, hang_up, stall_timeout=60, body=b"{}", reset=False, later=False):
    """A `later` request follows one that succeeded, so it is sent with that one's headers."""
    writers = []

    async def serve(reader, writer):
        writers.append(writer)
        await reader.readuntil(b"}" if body == b"{}" else b"{")
        if later and len(writers) == 1:
            writer.write(STREAM.replace(b"OK", b"OK\r\nconnection: close") + chunk(WHOLE) + chunk(b""))
            return
        writer.write(answer)
        if reset:
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if hang_up:
            writer.close()

    response = Response(lambda *piece: None, lambda: None)
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with transport_to(url, tmp_path, stall_timeout) as transport:
            if later:
                await transport.send("m", b"{}", first := Response(lambda *piece: None, lambda: None))
                assert first.complete
            await transport.send("m", body, response)
            for writer in writers:
                writer.close()
    return response


@pytest.mark.parametrize(
    ("answer", "billable", "remedy", "reason"),
    [
        (b"", True, Remedy.RETRY, "took the request and hung up (Server disconnected"),
        (b"SSH-2.0-OpenSSH\r\n\r\n", True, Remedy.RETRY, "hung up"),
        (b"HTTP/1.1 200 OK\r\ncontent-type: text/html\r\n\r\n<p>Log in", True, Remedy.RETRY, "a web page"),
        (b"HTTP/1.1 502 Bad Gateway\r\n\r\n<h1>nginx</h1>", False, Remedy.RETRY, "502: <h1>nginx"),
        (b'HTTP/1.1 529 No\r\ncontent-length: 99\r\n\r\n{"err', False, Remedy.RETRY_TOGETHER, "overloaded"),
        (STREAM + chunk(OVERLOAD), False, Remedy.RETRY_TOGETHER, "overloaded"),
        (STREAM + chunk(b""), True, Remedy.RETRY, "cut off"),
        (STREAM, True, Remedy.RETRY, "cut off"),
        (STREAM + chunk(OPENING) + b"ff\r\ndata", True, Remedy.RETRY, "cut off"),
        (STREAM + chunk(OPENING) + chunk(b""), True, Remedy.RETRY, "cut off"),
    ],
)
@pytest.mark.parametrize("later", [False, True])
async def test_a_broken_answer_is_a_failure_that_knows_if_it_may_be_billed(
    tmp_path, answer, billable, remedy, reason, later
):
    response = await attempt(tmp_path, answer, hang_up=True, later=later)
    assert (response.complete, response.billable, response.failure.remedy) == (False, billable, remedy)
    assert reason in response.failure.reason


@pytest.mark.parametrize("answer", [b"", STREAM + chunk(OPENING)])
@pytest.mark.parametrize("later", [False, True])
async def test_silence_before_or_during_a_response_is_a_stall(tmp_path, answer, later):
    seconds = 3 if later else 0.5  # The request that has to succeed first has the same limit.
    response = await attempt(tmp_path, answer, hang_up=False, stall_timeout=seconds, later=later)
    assert (response.billable, response.failure.reason) == (True, f"the response stalled for {seconds} seconds")


async def test_a_short_stall_timeout_leaves_time_to_connect(tmp_path):
    response = await attempt(tmp_path, b"", hang_up=False, stall_timeout=1e-6)
    assert "stalled" in response.failure.reason


async def test_an_upload_that_is_not_taken_is_a_stall_too(tmp_path, monkeypatch):
    monkeypatch.setattr(sdk, "CONNECT_TIMEOUT", 6)
    response = await attempt(tmp_path, b"", hang_up=False, stall_timeout=0.1, body=b"{" + b" " * 30_000_000)
    assert (response.billable, "stalled" in response.failure.reason) == (False, True)


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize(("body", "billable"), [(b"{}", True), (b"{" + b" " * 30_000_000, False)], ids=["all", "part"])
async def test_a_hang_up_may_be_billed_only_after_the_whole_upload(tmp_path, body, billable, reset):
    response = await attempt(tmp_path, b"", hang_up=True, body=body, reset=reset)
    assert (response.billable, response.complete) == (billable, False)


async def test_a_tunnel_that_accepts_and_then_finds_no_server_costs_nothing(tmp_path, monkeypatch):
    async def serve(reader, writer):
        await reader.read(1)
        await asyncio.sleep(0.01)
        writer.close()

    monkeypatch.setattr(sdk, "_PAUSE_AFTER_FAILURE", SECONDS)  # The hang-up ends it, however late that comes.
    response = Response(lambda *piece: None, lambda: None)
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    async with server, transport_to(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", tmp_path) as transport:
        assert await transport.describe("m") is None
        await transport.send("m", b"{}", response)
    assert (response.billable, response.failure.remedy) == (False, Remedy.RETRY_TOGETHER)


@pytest.mark.parametrize(
    ("answer", "steps", "charged"),
    [
        (b"", 5, "all"),
        (b"HTTP/1.1 200 OK\r\ncontent-type: text/html\r\n\r\n<p>Hello", 5, "all"),
        (STREAM + chunk(b""), 5, "all"),
        (b"HTTP/1.1 504 Gateway Timeout\r\n\r\n", 0, "nothing"),
        (STREAM + chunk(OPENING + OVERLOAD), 7, "input"),
    ],
    ids=["hang-up", "web page", "no events", "gateway timeout", "overload"],
)
async def test_a_request_that_may_be_billed_is_not_repeated_without_end(fleet, monkeypatch, answer, steps, charged):
    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if head.startswith(b"POST"):
            uploads.append(await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1])))
        writer.write(answer if head.startswith(b"POST") else b"HTTP/1.1 404 No\r\nconnection: close\r\n\r\n")
        writer.close()

    uploads = []
    monkeypatch.setattr(sdk, "_PAUSE_AFTER_FAILURE", 0)
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        fleet.env["ANTHROPIC_BASE_URL"] = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        trunk = await fleet.run(limits={"max_steps": 7})
    assert (trunk["state"], trunk["steps"], len(uploads)) == ("ended", steps, steps or 5)
    assert trunk["spent"]["tokens"] == {"all": trunk["spent"]["assumed"], "nothing": 0, "input": 70}[charged]
    assert (trunk["spent"]["usd"] > 0) == (charged != "nothing")


@pytest.mark.parametrize("hang_up", [True, False])
async def test_a_complete_response_counts_however_its_connection_ends(tmp_path, hang_up):
    response = await attempt(tmp_path, STREAM + chunk(WHOLE), hang_up=hang_up, stall_timeout=10_000)
    assert (response.complete, response.failure) == (True, None)


async def test_a_model_that_could_not_be_described_is_asked_about_again(tmp_path, clock, closed_port):
    model = ScriptedModel()
    model.window = 50_000
    async with transport_to(f"http://127.0.0.1:{closed_port}", tmp_path) as transport:
        catalog = Catalog(transport, clock)
        assert (await catalog.model("local", ModelSettings())).window == 200_000
        async with model.serving(closed_port):
            clock.advance(61)
            described = await catalog.model("local", ModelSettings())
    assert (described.window, described.shows_thinking) == (50_000, True)


@pytest.mark.parametrize(("no_proxy", "complete"), [("", True), ("127.0.0.1", False)])
async def test_a_request_goes_through_the_proxy_of_the_environment(
    tmp_path, monkeypatch, closed_port, no_proxy, complete
):
    async def relay(reader, writer):
        asked.append(await reader.readuntil(b"{}"))
        writer.write(STREAM + chunk(WHOLE) + chunk(b""))
        writer.close()

    asked, response = [], Response(lambda *piece: None, lambda: None)
    closed = f"http://127.0.0.1:{closed_port}"
    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        monkeypatch.setenv("http_proxy", f"me:secret@127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", no_proxy)
        async with transport_to(f"{closed}/prefix", tmp_path) as transport:
            await transport.send("m", b"{}", response)
    assert response.complete is complete
    wanted = (f"POST {closed}/prefix/v1/messages ".encode(), b"Basic bWU6c2VjcmV0")
    assert [all(part in head for part in wanted) for head in asked] == [True] * complete


async def test_a_compressed_error_is_read_and_a_redirect_is_not_followed(tmp_path):
    body = gzip.compress(b'{"error": {"message": "moved"}}')
    head = b"HTTP/1.1 307 Moved\r\nlocation: /v2\r\ncontent-encoding: gzip\r\ncontent-length: %d\r\n\r\n" % len(body)
    response = await attempt(tmp_path, head + body, hang_up=True)
    assert (response.billable, response.failure.remedy) == (False, Remedy.NONE)
    assert "307: moved" in response.failure.reason


async def test_a_stream_that_trickles_arrives_whole(fleet, model):
    text = "one word at a time, " * 10
    model.script = lambda request: says(text, pace=0.002, piece=5, calls=[] if request.step else [("agents", {})])
    trunk = await fleet.run()
    assert (trunk["result"], trunk["steps"], trunk["spent"]["assumed"]) == (text, 2, 0)
