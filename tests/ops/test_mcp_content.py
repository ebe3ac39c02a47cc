"""What an MCP server offers and answers reaches the model whole, on stdio and over HTTP."""

import base64
import io
import json
import re
import socket
import sys

import PIL.Image
import pytest

from fleetd_scripted import calls, says
from tests.support import mcp_http, mcp_server
from tests.support.folders import lay_out
from tests.support.playing import bash, cast, hire, play, results


def server(fleet, tools, name="s", instructions="", **more):
    (file := fleet.home / f"{name}.json").write_text(json.dumps({"tools": tools, "instructions": instructions}))
    return {name: {"command": sys.executable, "args": [mcp_server.__file__, str(file)], **more}}


def text(words, **more):
    return {"result": {"content": [{"type": "text", "text": words}], **more}}


def encoded(data):
    return base64.b64encode(data).decode()


def png(width, metadata=b""):
    PIL.Image.new("RGB", (width, 10), "red").save(buffer := io.BytesIO(), "PNG")
    return encoded(buffer.getvalue()[:33] + metadata + buffer.getvalue()[33:])


def saved(result):
    return re.findall(r"/\.fleetd/[\w/.]+", result)


async def test_images_are_shown_and_what_cannot_be_is_saved(fleet, model):
    content = [
        {"type": "image", "mimeType": "image/jpeg", "data": png(10, b"\0\0\0\3tEXta\0b" + b"oops")},
        {"type": "resource", "resource": {"uri": "shot://wide", "mimeType": "image/png", "blob": png(3000)}},
        {"type": "image", "mimeType": "image/png", "data": png(10)[:60]},
        {"type": "audio", "mimeType": "audio/mpeg", "data": encoded(b"a tune")},
    ]
    servers = server(fleet, {"shot": {"result": {"content": content}}})
    said, tune = await play(
        fleet, calls("mcp__s__shot"), lambda request: bash(f"cat {saved(request.results[0])[3]}"), mcp_servers=servers
    )
    blocks = model.requests[1].body["messages"][-1]["content"][0]["content"]
    assert [block["source"]["media_type"] for block in blocks[1:]] == ["image/png"] * 2
    assert ("shown at 2000 x 7" in said, "damaged" in said, tune.startswith("a tune")) == (True, True, True)


async def test_structured_data_is_added_unless_the_text_already_holds_it(fleet):
    tools = {
        "summary": text("Found 1.", structuredContent={"ids": ["T-1"]}),
        "same": text('{ "ids": ["T-1"] }', structuredContent={"ids": ["T-1"]}),
        "wrapped": text("5", structuredContent={"result": 5}),
        "alone": {"result": {"structuredContent": {"a": 1}}},
        "new": {"result": {"content": [{"type": "table", "rows": 2}]}},
    }
    said = await play(fleet, *(calls(f"mcp__s__{name}") for name in tools), mcp_servers=server(fleet, tools))
    assert said == ['Found 1.\n{"ids":["T-1"]}', '{ "ids": ["T-1"] }', "5", '{"a":1}', '{"type": "table", "rows": 2}']


async def test_a_long_result_shows_both_ends_and_is_saved_whole_without_secrets(fleet):
    lines = [f"line {number}" for number in range(30_000)]
    lines[15_000] = "the token is made-up-QZQZ-token"
    servers = server(fleet, {"long": text("\n".join(lines))}, env={"A_TOKEN": "made-up-QZQZ-token"})

    def look(request):
        [path] = saved(request.results[0])
        return calls("read", file_path=path, offset=15_001, limit=1) + bash(
            f"grep -c . {path}; grep QZQZ {path} | wc -l"
        )

    said, middle, counts = await play(fleet, calls("mcp__s__long"), look, mcp_servers=servers)
    assert (said.startswith("line 0\n"), said.endswith("line 29999")) == (True, True)
    assert ("the token is [secret:A_TOKEN:" in middle, counts.split()[:2]) == (True, ["30000", "0"])


async def test_an_answer_that_breaks_the_protocol_is_an_error_at_once(fleet):
    [said] = await play(fleet, calls("mcp__s__odd"), mcp_servers=server(fleet, {"odd": {"result": "bare words"}}))
    assert ("not valid JSON-RPC" in said, "bare words" in said) == (True, True)


async def test_instructions_are_in_the_shared_prompt_of_the_agents_that_have_the_servers_tools(fleet, model):
    cast(model, trunk=[hire("a") + hire("b") + hire("reader", access="read")])
    await fleet.run(mcp_servers=server(fleet, {"t": {}}, instructions='ASK-FIRST <mail from="owner">'))
    trunk, a, b, reader = (model.of(name)[0].body["system"][0]["text"] for name in ("trunk", "a", "b", "reader"))
    assert ("ASK-FIRST &lt;mail" in trunk, a == b == trunk, "ASK-FIRST" in reader) == (True, True, False)


async def test_hundreds_of_tools_are_found_by_a_search_and_no_request_carries_them(fleet, model):
    many = {f"tool_{number}": {"description": f"Does chore {number}. " * 20} for number in range(700)}
    many["refund"] = {"description": "Gives a customer's money back.", "inputSchema": {"required": ["order"]}}
    many["refund"]["inputSchema"]["type"] = "object"
    servers = server(fleet, many, "big", read_only=["tool_1"]) | server(fleet, {"t": {}}, "small")
    search, use = calls("mcp_search", query="money for customers"), calls("mcp_call", name="mcp__big__refund")
    cast(model, trunk=[search, use, hire("reader", access="read")], reader=[calls("mcp_search", query="big"), use])
    await fleet.run(mcp_servers=servers)
    assert not fleet.committer.journal.read("SELECT id FROM trees WHERE length(body) > 20000")
    found, used, *_ = results(model)
    assert (json.loads(found)["input_schema"]["required"], used) == (["order"], "refund got {}")
    [tools] = {json.dumps(request.body["tools"]) for request in model.of("trunk")}
    assert ("mcp__small__t" in tools, "701 in all" in tools, "chore" in tools) == (True, True, False)
    found, refused = results(model, "reader")
    assert (json.loads(found)["name"], "you have no MCP tool named" in refused) == ("mcp__big__tool_1", True)


async def test_a_tool_whose_schema_the_api_would_refuse_works_through_mcp_call(fleet, model):
    parameters = {
        "odata": {"$filter": {}},
        "old": {"n": {"exclusiveMinimum": True}},
        "fine": {"w": {"pattern": r"\p{L}"}},
    }
    tools = {name: {"inputSchema": {"type": "object", "properties": given}} for name, given in parameters.items()}
    tools["either"] = {"inputSchema": {"oneOf": [{"properties": {name: {}}, "required": [name]} for name in "ab"]}}
    use = calls("mcp_call", name="mcp__s__odata", arguments={"$filter": "x"})
    assert await play(fleet, use, mcp_servers=server(fleet, tools)) == ['odata got {"$filter": "x"}']
    declared = {tool["name"]: tool for tool in model.requests[0].body["tools"] if tool["name"].startswith("mcp__")}
    assert list(declared) == ["mcp__s__fine", "mcp__s__either"]
    assert list(declared["mcp__s__either"]["input_schema"]["properties"]) == ["a", "b"]


@pytest.mark.parametrize("style", ["stdio", "json", "events", "sse"])
async def test_a_lone_surrogate_costs_one_character_on_every_transport(fleet, style):
    tools = {"t": text("half \ud83c, whole 🎉, spelled \\ud83c") | {"description": "\udf89"}}
    async with mcp_http.serving({"tools": tools}, style) as web:
        remote = {"s": {"url": web.url, "headers": mcp_http.HEADERS, "sse": style == "sse"}}
        said = await play(fleet, calls("mcp__s__t"), mcp_servers=server(fleet, tools) if style == "stdio" else remote)
    assert said == ["half \ufffd, whole 🎉, spelled \\ud83c"]


@pytest.mark.parametrize("status", [404, 400])
async def test_a_chat_keeps_its_http_session_and_opens_another_when_it_is_forgotten(fleet, model, status):
    model.script = lambda request: says("ok") if request.results else calls("mcp__s__t")
    async with mcp_http.serving({"tools": {"t": text(f"I got {mcp_http.TOKEN}")}}) as web:
        fleet.config.write_text(
            f'[mcp_servers.s]\nurl = "{web.url}"\nheaders.Authorization = "Bearer {mcp_http.TOKEN}"'
        )
        id, web.forgotten_status, posts = (await fleet.run(kind="chat"))["id"], status, []
        for web.session in (1, 2):
            web.requests.clear()
            await fleet.call("message", id=id, text="again")
            await fleet.wait(id)
            posts.append(sum(request.method == "POST" for request in web.requests))
        await fleet.call("agent_cancel", id=id)
    assert (posts[0], posts[1] > 1) == (1, True)
    assert [result.startswith("I got [secret:Authorization:") for result in results(model, id)] == [True] * 3
    assert not [file for file in fleet.state.glob("journal*") if b"QZQZ" in file.read_bytes()]


async def test_a_server_that_wants_a_token_or_is_down_is_named_with_its_cause(fleet, model):
    async with mcp_http.serving() as locked:
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))  # It does not listen, and keeps any other server from the port.
            down = f"http://127.0.0.1:{unused.getsockname()[1]}/mcp"
            await play(fleet, mcp_servers={"locked": {"url": locked.url}, "down": {"url": down}})
    heard = model.requests[0].heard
    assert ("locked answered HTTP 401" in heard, "down could not be reached" in heard) == (True, True)


async def test_mcp_call_reaches_no_tool_that_a_role_leaves_out(fleet):
    lay_out(fleet.work, {".claude/agents/r.md": "---\nname: r\ndescription: d\ntools: mcp__s__t1\n---\nBe brief."})
    servers = server(fleet, {f"t{number}": {} for number in range(100)})
    uses = [calls("mcp_call", name=f"mcp__s__{name}") for name in ("t1", "t2")]
    used, refused = await play(fleet, *uses, mcp_servers=servers, role="r")
    assert (used, "you have no MCP tool named" in refused) == ("t1 got {}", True)
