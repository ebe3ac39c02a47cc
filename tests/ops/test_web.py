import asyncio
import gzip
import re
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from aiohttp import web

from fleetd.ops.web import PAGE_CHARS
from fleetd.workspace.network import fetch
from fleetd_scripted import calls
from tests.support.playing import cast, next_card, play, results
from tests.support.waiting import eventually

SECRET = "s3cr3t_value_0123456789"


def get(url, **more):
    return calls("web_fetch", url=url, **more)


def redirect(to):
    return lambda request: web.Response(status=302, headers={"Location": to})


async def fetched(fleet, sites, answer, **more):
    host = f"localhost:{await sites.web(answer)}"
    return (await play(fleet, get(f"http://{host}/docs/page", **more), allow_hosts=[host], approvals="deny"))[0]


async def test_a_page_comes_as_markdown(fleet, sites):
    html = '<meta charset="windows-1252"><script>JUNK</script><h1>Café</h1><a href="next">On</a><pre>a_b *c</pre>'
    text = await fetched(fleet, sites, lambda _: web.Response(body=html.encode("cp1252"), content_type="text/html"))
    assert re.search(r"# Café\n\n\[On\]\(http://localhost:\d+/docs/next\)\s+```\na_b \*c\n```$", text), text
    assert "JUNK" not in text


async def test_a_name_is_looked_up_once(fleet, sites):
    port, sites.names["docs.test"] = await sites.web(), ["127.0.0.1"]
    said = await play(fleet, get(f"http://docs.test:{port}"), allow_hosts=[f"docs.test:{port}", f"localhost:{port}"])
    assert (said[0].endswith("SERVED"), sites.looked_up) == (True, ["docs.test"])


async def test_each_redirect_passes_the_gate(fleet, sites, model):
    last = await sites.web("THE-END")
    first = await sites.web(redirect(f"http://127.0.0.1:{last}/moved"))
    cast(model, trunk=[get(f"http://localhost:{first}/")])
    trunk = await fleet.spawn()
    for seen, port in enumerate((first, last)):
        card = await next_card(fleet)
        assert (card["hosts"], len(sites.requests)) == ([f"localhost:{port}"], seen)
        await fleet.call("approve", id=card["id"], allow=True)
    await fleet.wait(trunk)
    assert results(model) == [f"[http://127.0.0.1:{last}/moved answered 200]\nTHE-END"]


async def test_with_nobody_to_ask_a_redirect_elsewhere_is_not_followed(fleet, sites):
    other = await sites.web()
    text = await fetched(fleet, sites, redirect(f"http://localhost:{other}/"))
    assert (f"--allow-host 'localhost:{other}'" in text, len(sites.requests)) == (True, 1)


async def test_a_long_page_comes_in_parts_and_a_secret_across_the_cut_is_masked(fleet, sites):
    (fleet.work / ".env").write_text(f"API_TOKEN={SECRET}\n")
    page = "x" * (PAGE_CHARS - 10) + f" {SECRET} END"
    first, second, past = [await fetched(fleet, sites, page, offset=offset) for offset in (0, PAGE_CHARS, 10**6)]
    assert (first.endswith(f"offset {PAGE_CHARS}]"), second.endswith("] END"), "only 30," in past) == (True,) * 3
    assert ("s3cr3t" in first, "0123456789" in second, "[secret:API_TOKEN:" in first) == (False, False, True)


@pytest.mark.parametrize("spell", [str, quote])
async def test_a_placeholder_is_not_sent(fleet, sites, spell):
    (fleet.work / ".env").write_text(f"API_TOKEN={SECRET}\n")
    host = f"localhost:{await sites.web()}"

    def send(request):
        return get(f"http://{host}/?t=" + spell(re.search(r"\[secret:.*?\]", request.results[0])[0]))

    said = await play(fleet, calls("read", file_path=".env"), send, allow_hosts=[host])
    assert ("is a placeholder" in said[1], sites.requests) == (True, [])


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (redirect("/again"), "redirects more than 10 times"),
        (redirect("file:///nowhere"), "is not an address such as"),
        (lambda _: web.Response(status=404, text="No such page"), "answered 404]\nNo such page"),
        (lambda _: web.Response(body=b"\x89PNG\0\0\0\r\0\0\1", content_type="image/png"), "image/png, and not text"),
        (lambda _: web.Response(body=gzip.compress(bytes(6 << 20)), headers={"Content-Encoding": "gzip"}), "5 MiB"),
    ],
)
async def test_what_cannot_be_shown_is_an_error_that_says_why(fleet, sites, answer, said):
    text = await fetched(fleet, sites, answer)
    assert (text.startswith("error: "), said in text) == (True, True), text


async def test_a_bad_address_raises_no_card(fleet, sites):
    urls = ["a.test", "file:///nowhere", "http://", "http://a.test:99999", "http://me:pw@a.test", "http://0x7f.1/"]
    assert [text[:11] for text in await play(fleet, *map(get, urls))] == ["error: url:"] * len(urls)


async def test_a_slow_page_is_given_up_and_its_connection_closed(fleet, sites, monkeypatch):
    limits, closed = [], asyncio.Event()

    def timeout_at(when):
        limits.append(asyncio.timeout_at(when))
        return limits[-1]

    async def silent(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        limits[0].reschedule(limits[0].when() - fetch.SECONDS)  # as if it had been silent for that long
        await reader.read()
        closed.set()

    monkeypatch.setattr(fetch, "asyncio", SimpleNamespace(**vars(asyncio) | {"timeout_at": timeout_at}))
    host = f"localhost:{await sites.tcp(silent)}"
    assert "did not arrive" in (await play(fleet, get(f"http://{host}"), allow_hosts=[host]))[0]
    await eventually(closed.is_set)


async def test_a_page_comes_through_the_persons_proxy(fleet, sites):
    env = {"http_proxy": f"http://127.0.0.1:{await sites.web()}"}
    said = await play(fleet, get("http://docs.test/page"), allow_hosts=["docs.test"], env=env)
    assert (said[0].endswith("SERVED"), sites.requests[0][0].raw_path) == (True, "http://docs.test/page")
