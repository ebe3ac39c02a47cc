"""The floor: aiohttp and msgspec, with no SDK, no limits and no journal."""

import os

import aiohttp
import harness
import msgspec

encode, decode = msgspec.json.encode, msgspec.json.decode
TOOLS = [{"name": "read", "input_schema": {"type": "object", "properties": {"file_path": {"type": "string"}}}}]


async def blocks_of(response):
    blocks, rest = [], b""
    async for chunk in response.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for event in (decode(line[5:]) for line in lines if line.startswith(b"data:")):
            if event["type"] == "content_block_start":
                blocks.append((event["content_block"], []))
            elif event["type"] == "content_block_delta":
                blocks[-1][1].append(event["delta"].get("text") or event["delta"]["partial_json"])
    return [
        {**block, "text": "".join(parts)} if block["type"] == "text" else {**block, "input": decode("".join(parts))}
        for block, parts in blocks
    ]


async def set_up(job):
    headers = {"x-api-key": os.environ["ANTHROPIC_API_KEY"], "anthropic-version": "2023-06-01"}
    http = aiohttp.ClientSession(
        os.environ["ANTHROPIC_BASE_URL"], headers=headers, connector=aiohttp.TCPConnector(limit=0)
    )

    async def run(prompt):
        messages = [msgspec.Raw(encode({"role": "user", "content": prompt}))]
        body = {"model": harness.MODEL, "max_tokens": 8192, "stream": True, "tools": TOOLS, "messages": messages}
        while True:
            async with http.post("/v1/messages", data=encode(body)) as response:
                content = await blocks_of(response)
            results = [
                {"type": "tool_result", "tool_use_id": block["id"], "content": await harness.read(**block["input"])}
                for block in content
                if block["type"] == "tool_use"
            ]
            if not results:
                return
            for role, blocks in (("assistant", content), ("user", results)):
                messages.append(msgspec.Raw(encode({"role": role, "content": blocks})))

    return run


harness.main(set_up)
