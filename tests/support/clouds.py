"""Loopback stand-ins for Bedrock, Vertex and Foundry.

Each checks a request as its cloud would, passes it to the scripted model, and frames the answer in its cloud's way.
"""

import base64
import hashlib
import hmac
import json
import re
import struct
import zlib
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

AWS_ID, AWS_SECRET, TOKEN = "AKIDEXAMPLE", "a-made-up-aws-secret", "a-made-up-access-token"


def aws_frame(payload, **headers):
    """One message of application/vnd.amazon.eventstream."""
    head = b""
    for key, value in headers.items():
        name = f":{key.replace('_', '-')}".encode()
        head += bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value.encode()
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))


def is_signed(request, body):
    """Signature Version 4, computed here without AWS's library."""
    pattern = rf"AWS4-HMAC-SHA256 Credential={AWS_ID}/(\d+/eu-west-1/bedrock/aws4_request), SignedHeaders=(.*), Signature=(.*)"  # noqa: E501
    if not (found := re.fullmatch(pattern, request.headers.get("authorization", ""))):
        return False
    scope, names, signature = found.groups()
    headers = "".join(f"{name}:{request.headers.get(name)}\n" for name in names.split(";"))
    path = request.raw_path.replace("%", "%25").replace(":", "%3A")
    canonical = "\n".join(["POST", path, "", headers, names, hashlib.sha256(body).hexdigest()])
    text = ["AWS4-HMAC-SHA256", request.headers["x-amz-date"], scope, hashlib.sha256(canonical.encode()).hexdigest()]
    key = f"AWS4{AWS_SECRET}".encode()
    for part in (*scope.split("/"), "\n".join(text)):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature


class Cloud:
    """`calls` has the path and the headers of each request. Besides the cloud's credentials, it takes `key`."""

    key = "a-made-up-cloud-key"

    def __init__(self, model):
        self.model, self.calls, self.tokens_given = model, [], 0
        self.corrupts = False

    @asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=32 * 2**20)
        app.router.add_route("*", "/token", self._token)
        app.router.add_post("/model/{model}/{action}", self._bedrock)
        app.router.add_post("/v1/projects/made-up/locations/global/publishers/anthropic/models/{call}", self._vertex)
        app.router.add_post("/anthropic/v1/{path:messages.*}", self._foundry)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            async with aiohttp.ClientSession() as self._http:
                yield self
        finally:
            await runner.cleanup()

    async def _token(self, request):
        self.tokens_given += 1
        return web.json_response({"access_token": TOKEN, "expires_in": 3600, "expires_on": 2**32, "resource": "r"})

    def _has_bearer(self, request):
        return request.headers.get("authorization") in (f"Bearer {self.key}", f"Bearer {TOKEN}")

    async def _bedrock(self, request):
        raw, action = await request.read(), request.match_info["action"]
        if not (is_signed(request, raw) or self._has_bearer(request)):
            return web.json_response({"message": "The security token is invalid."}, status=403)
        body = json.loads(raw)
        if action == "count-tokens":
            body = json.loads(base64.b64decode(body["input"]["invokeModel"]["body"]))
            del body["max_tokens"]
        assert body.pop("anthropic_version")
        assert not {"model", "stream"} & body.keys()
        body |= {"model": request.match_info["model"]} | ({"stream": True} if action.endswith("stream") else {})
        return await self._relay(request, body, counts=action == "count-tokens", as_aws=True)

    async def _vertex(self, request):
        if not self._has_bearer(request):
            return web.json_response([{"error": {"code": 401, "message": "invalid credentials"}}], status=401)
        body, (model, _, action) = await request.json(), request.match_info["call"].partition(":")
        assert body.pop("anthropic_version")
        assert action == ("streamRawPredict" if body.get("stream") else "rawPredict")
        assert ("model" in body) == (model == "count-tokens")
        return await self._relay(request, {"model": model} | body, counts=model == "count-tokens")

    async def _foundry(self, request):
        if request.headers.get("x-api-key") != self.key and request.headers.get("authorization") != f"Bearer {TOKEN}":
            return web.json_response({"error": {"code": "401", "message": "Access denied"}}, status=401)
        assert request.headers["anthropic-version"]
        return await self._relay(request, await request.json(), counts=request.path.endswith("count_tokens"))

    async def _relay(self, request, body, *, counts, as_aws=False):
        self.calls.append((request.path, str(request.raw_headers)))
        url = f"{self.model.url}/v1/messages{'/count_tokens' * counts}"
        async with self._http.post(url, json=body, headers={"x-api-key": "cloud", "anthropic-version": "1"}) as answer:
            if answer.content_type == "application/json":
                data = await answer.json()
                if as_aws and (counts or not answer.ok):
                    data = {"inputTokens": data["input_tokens"]} if answer.ok else {"message": data["error"]["message"]}
                return web.json_response(data, status=answer.status)
            kind = "application/vnd.amazon.eventstream" if as_aws else "text/event-stream"
            response = web.StreamResponse(headers={"content-type": kind})
            await response.prepare(request)
            async for line in answer.content:
                await response.write(self._as_aws(line) if as_aws else line)
            return response

    def _as_aws(self, line):
        if not line.startswith(b"data:"):
            return b""
        if error := json.loads(line[5:]).get("error"):
            return aws_frame({"message": error["message"]}, message_type="exception", exception_type=error["type"])
        frame = aws_frame({"bytes": base64.b64encode(line[5:]).decode()}, message_type="event", event_type="chunk")
        return frame[:-4] + b"junk" if self.corrupts and b"message_delta" in line else frame
