"""The way to the real API: TLS, a proxy's tunnel, and connections that are used again."""

import asyncio
import ssl
import subprocess
from contextlib import AsyncExitStack, suppress

import pytest

from fleetd.model.credentials import Credentials
from fleetd.model.endpoints import Routes
from fleetd.model.failures import Remedy
from fleetd.model.stream import Response
from fleetd.model.transport import Transport
from fleetd_scripted import events
from fleetd_scripted.script import BilledTokens
from tests.support.daemon import eventually
from tests.support.programs import need

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
TEXT = "one word at a time, " * 3
FRAMES = [
    events.opening("m", BilledTokens(input=10)),
    *events.content([{"type": "text", "text": TEXT}], 5),
    *events.closing("end_turn", BilledTokens(output=3)),
]


class Network:
    """An API behind TLS, and a transport that leads to it. `ending` says what follows a response's last event."""

    def __init__(self):
        self.stack = AsyncExitStack()
        self.ending, self.frames = "keep-alive", FRAMES
        self.connections, self.tunnels = [], []
        self.hung_up = asyncio.Event()  # the client has closed its side of a tunnel

    async def listen(self, serve, **options):
        async def served(reader, writer):
            self.stack.callback(writer.transport.abort)
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                await serve(reader, writer)

        server = await asyncio.start_server(served, "127.0.0.1", 0, **options)
        self.stack.callback(server.close)
        return server.sockets[0].getsockname()[1]

    async def api(self, reader, writer):
        self.connections.append(writer)
        chunked = self.ending != "unframed"
        head = HEAD + b"transfer-encoding: chunked\r\n" * chunked
        head += b"connection: close\r\n" * (self.ending != "keep-alive")
        while await reader.readuntil(b"{}"):
            writer.write(head + b"\r\n")
            for frame in self.frames:
                await asyncio.sleep(0.002)
                writer.write(b"%x\r\n%b\r\n" % (len(frame), frame) if chunked else frame)
            if self.ending in ("keep-alive", "close", "abort"):
                writer.write(b"0\r\n\r\n")
            if self.ending in ("abort", "cut"):
                writer.transport.abort()
            elif self.ending in ("close", "unframed"):
                writer.close()

    async def tunnel(self, reader, writer):
        async def pipe(source, sink):
            with suppress(OSError):
                while data := await source.read(65536):
                    sink.write(data)

        self.tunnels.append(await reader.readuntil(b"\r\n\r\n"))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        back = asyncio.create_task(pipe(far_reader, writer))
        self.stack.callback(back.cancel)
        self.stack.callback(far_writer.close)
        await pipe(reader, far_writer)
        self.hung_up.set()

    async def send(self, on_text=lambda *piece: None):
        response = Response(on_text, lambda: None)
        await self.transport.send("m", b"{}", response)
        return response


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    need("openssl", "openssl")
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out cert "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert", folder / "key"


@pytest.fixture
async def network(certificate, tmp_path, monkeypatch):
    network, context = Network(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("https_proxy", "")
    monkeypatch.setenv("all_proxy", "")
    async with network.stack:
        network.port = await network.listen(network.api, ssl=context)
        credentials = Credentials({"ANTHROPIC_API_KEY": "the-key"}, str(tmp_path))
        network.transport = Transport(credentials, Routes(f"https://127.0.0.1:{network.port}"), 60)
        yield network
        await network.transport.close()


@pytest.fixture
async def proxied(network, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://me:secret@127.0.0.1:{await network.listen(network.tunnel)}")
    return network


@pytest.mark.parametrize("ending", ["keep-alive", "close", "abort", "cut", "unframed"])
async def test_a_trickle_over_tls_arrives_whole_however_its_connection_ends(network, ending):
    network.ending = ending
    for _ in range(2):
        response = await network.send()
        assert (response.failure, response.content()) == (None, [{"type": "text", "text": TEXT}])
    assert len(network.connections) == (1 if ending == "keep-alive" else 2)


async def test_a_proxy_gets_its_password_and_never_the_key(proxied):
    assert [(await proxied.send()).complete for _ in range(2)] == [True, True]
    [asked] = proxied.tunnels
    assert (asked[:8], b"Basic bWU6c2VjcmV0" in asked, b"the-key" in asked) == (b"CONNECT ", True, False)


async def test_a_proxys_refusal_is_told_without_its_password(network, monkeypatch):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 407 Who are you\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    monkeypatch.setenv("https_proxy", f"http://me:secret@127.0.0.1:{await network.listen(refuse)}")
    response = await network.send()
    assert (response.billable, "407" in response.failure.reason) == (False, True)
    assert "secret" not in response.failure.reason


@pytest.mark.parametrize("proxy", ["socks5://me:secret@127.0.0.1:{}", "http://me:secret@127.0.0.1:{}x"])
async def test_a_proxy_that_cannot_be_used_is_named_without_its_password(network, monkeypatch, proxy):
    monkeypatch.setenv("all_proxy", proxy.format(await network.listen(network.tunnel)))
    response = await network.send()
    assert (response.billable, network.tunnels, "https_proxy" in response.failure.reason) == (False, [], True)
    assert "secret" not in response.failure.reason


async def test_a_server_that_is_not_trusted_gets_no_request(network, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    response = await network.send()
    assert (response.billable, network.connections, "certificate" in response.failure.reason) == (False, [], True)


@pytest.mark.parametrize("name", ["missing", "empty"])
async def test_a_certificate_file_that_cannot_be_read_is_named(network, monkeypatch, tmp_path, name):
    (tmp_path / "empty").touch()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / name))
    assert await network.transport.describe("m") is None
    response = await network.send()
    assert (response.failure.remedy, "SSL_CERT_FILE" in response.failure.reason) == (Remedy.RETRY_TOGETHER, True)


@pytest.mark.parametrize("how", ["abort", "close"])
async def test_a_kept_connection_that_the_server_has_dropped_costs_nothing(network, how):
    await network.send()
    getattr(network.connections[0].transport, how)()
    response = await network.send()
    assert response.complete or not response.billable
    assert (await network.send()).complete


async def test_a_cancel_closes_the_connection_though_the_server_does_not_answer(proxied):
    proxied.ending, proxied.frames, begun = "silence", [b"".join(FRAMES[:3])], asyncio.Event()
    sending = asyncio.create_task(proxied.send(lambda *piece: begun.set()))
    await begun.wait()
    proxied.connections[0].transport.pause_reading()
    sending.cancel()
    async with asyncio.timeout(10):  # a polite close would wait for 30 seconds
        await proxied.hung_up.wait()


async def test_a_cancel_before_any_answer_closes_the_connection_too(proxied):
    await proxied.send()
    proxied.connections[0].transport.pause_reading()
    response = Response(lambda *piece: None, lambda: None)
    sending = asyncio.create_task(proxied.transport.send("m", b"{}", response))
    await eventually(lambda: response.billable)
    sending.cancel()
    async with asyncio.timeout(10):
        await proxied.hung_up.wait()
