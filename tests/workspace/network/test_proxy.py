import asyncio
import os
import socket

import pytest

from fleetd.workspace.network import gateway
from fleetd.workspace.network.gateway import Gateway
from fleetd.workspace.network.routes import AllowList
from tests.support.sites import PUBLIC
from tests.support.waiting import eventually

CONNECT = b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443\r\n\r\n"
OPENED = b"HTTP/1.1 200 Connection established\r\n\r\n"


@pytest.fixture
async def proxy(sites):
    async def listen(address, port):
        return socket.create_server(("127.0.0.1", 0))

    sites.names["a.test"] = [PUBLIC]
    opened = Gateway(AllowList(lambda: ["a.test"], {}, []), listen)
    await opened.open()
    yield opened
    await opened.close()


async def send(proxy, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.proxy_port)
    writer.write(data)
    return reader, writer


async def exchange(proxy, data, *, eof=False):
    reader, writer = await send(proxy, data)
    try:
        if eof:
            writer.write_eof()
        return await reader.read()
    finally:
        writer.close()


async def echo(reader, writer):
    writer.write(await reader.read())
    await writer.drain()


async def test_a_tunnel_carries_every_byte_to_the_address_that_was_checked(proxy, sites):
    await sites.tcp(echo, stands_for=443)
    data = os.urandom(3 << 20)
    assert await exchange(proxy, CONNECT + data, eof=True) == OPENED + data
    assert (sites.looked_up, sites.dialled) == (["a.test"], [([PUBLIC], 443)])


async def test_a_plain_request_names_the_checked_host_and_a_second_one_is_not_passed_on(proxy, sites):
    await sites.web(stands_for=80)
    first = b"POST http://a.test/x%2Fy?q=1 HTTP/1.1\r\nHost: b.test\r\nProxy-Authorization: x\r\n"
    body = b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n"
    answer = await exchange(proxy, first + body + b"GET http://b.test/ HTTP/1.1\r\nHost: b.test\r\n\r\n")
    ((request, received),) = sites.requests
    assert (request.raw_path, request.host, received) == ("/x%2Fy?q=1", "a.test", b"body")
    assert ("Proxy-Authorization" in request.headers, answer.endswith(b"SERVED")) == (False, True)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("CONNECT b.test:443", 403),
        ("CONNECT a.test:22", 403),
        ("CONNECT 127.0.0.1:443", 403),
        ("GET http://a.test@b.test/", 403),
        ("HEAD http://[::1]/", 403),
        ("CONNECT a.test", 400),
        ("CONNECT *.a.test:443", 400),
        ("GET /", 400),
        ("GET ftp://a.test/", 400),
        ("GET http://0x7f.1/", 400),
        ("\x16\x03", 400),
    ],
)
async def test_anything_else_is_answered_without_a_connection(proxy, sites, line, status):
    answer = await exchange(proxy, f"{line} HTTP/1.1\r\nHost: a.test\r\n\r\n".encode())
    assert (int(answer.split()[1]), b"fleetd: " in answer, sites.dialled) == (status, True, [])


async def test_headers_are_bounded(proxy):
    answer = await exchange(proxy, b"GET http://a.test/ HTTP/1.1\r\nX: " + b"x" * (64 << 10))
    assert answer.startswith(b"HTTP/1.1 431")


async def test_a_server_that_is_down_or_speaks_no_http_is_reported(proxy, sites):
    async def junk(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"junk\r\n\r\n")

    await sites.tcp(junk, stands_for=80)
    with proxy.watching() as problems:
        for request in (CONNECT, b"GET http://a.test HTTP/1.0\r\n\r\n"):
            assert (await exchange(proxy, request)).startswith(b"HTTP/1.1 502")
    assert [*problems] == [
        "cannot reach a.test:443: Connection refused",
        "a.test:80 did not send a whole HTTP response",
    ]


async def test_connections_are_bounded_and_closing_leaves_none_open(proxy, sites, monkeypatch):
    monkeypatch.setattr(gateway, "MOST_CONNECTIONS", 3)
    ended = []

    async def hold(reader, writer):
        ended.append(await reader.read())

    await sites.tcp(hold, stands_for=443)
    clients = [await send(proxy, CONNECT) for _ in range(3)]
    for reader, _ in clients:
        await reader.readexactly(len(OPENED))
    with proxy.watching() as problems:
        assert await exchange(proxy, b"") == b""
    assert "may have 3 open" in next(iter(problems))
    await proxy.close()
    await eventually(lambda: len(ended) == 3)
    for reader, writer in clients:
        assert await reader.read() == b""
        writer.close()


async def test_a_client_that_hangs_up_frees_the_servers_connection(proxy, sites):
    seen = []

    async def silent(reader, writer):
        seen.append(await reader.readuntil(b"\r\n\r\n"))
        seen.append(await reader.read())

    await sites.tcp(silent, stands_for=80)
    _, writer = await send(proxy, b"GET http://a.test/ HTTP/1.0\r\n\r\n")
    await eventually(lambda: seen)
    writer.close()
    await eventually(lambda: len(seen) == 2)


async def test_the_persons_own_proxy_gets_only_what_is_allowed(proxy, sites):
    heads = []

    async def upstream(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\nFROM-UPSTREAM" if len(heads) < 3 else b"HTTP/1.1 407 No\r\n\r\n")

    proxy.allowed.env = {"all_proxy": f"http://me:pw@127.0.0.1:{await sites.tcp(upstream)}"}
    sites.names.clear()
    assert await exchange(proxy, CONNECT) == OPENED + b"FROM-UPSTREAM"
    assert (await exchange(proxy, b"GET http://a.test/p HTTP/1.0\r\n\r\n")).endswith(b"FROM-UPSTREAM")
    assert b" 403 " in await exchange(proxy, CONNECT.replace(b"a.test", b"b.test"))
    denied = await exchange(proxy, CONNECT)
    assert (b"answered 407" in denied, b"pw" in denied, sites.dialled) == (True, False, [])
    assert [head.split()[1] for head in heads] == [b"a.test:443", b"http://a.test/p", b"a.test:443"]
    assert all(b"Proxy-Authorization: Basic bWU6cHc=" in head for head in heads)
