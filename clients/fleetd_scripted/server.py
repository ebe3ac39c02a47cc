"""The HTTP server, and its bill."""

import asyncio
import inspect
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import count

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from fleetd_scripted import events
from fleetd_scripted.models import capabilities_of
from fleetd_scripted.prompt import Cache, Prompt, Refusal, call_tokens
from fleetd_scripted.script import BilledTokens, Fault, Json, Reply, Script, ScriptedRequest, says

_ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}
_NO_WORKSPACE = (
    "This API key is not scoped to a workspace, so the request must include the anthropic-workspace-id header"
)
_OVERLOADED = {"type": "overloaded_error", "message": "Overloaded"}


class ScriptedModel:
    """Set `script`, then read `requests`, `refused`, `peak`, `tokens` and `usd`.

    It bills as claude-sonnet-5-6, and bills a whole response even if the client hangs up, as some providers do.
    """

    def __init__(self, script: Script = lambda request: says("ok")) -> None:
        self.script = script
        self.bytes_per_token = 4
        self.window = 1_000_000
        self.first_byte = 0.0  # seconds before a response begins
        self.keep_requests = True  # a benchmark turns this off
        self.needs_key = True
        self.bad_keys: set[str] = set()  # those that it answers with 401
        self.needs_workspace = False  # the key is not scoped to one workspace
        self.is_gateway = False  # it then reports no capabilities, counts no tokens, and words its errors differently
        self.bad_images: set[str] = set()  # those that it cannot process, as base64
        self.now: Callable[[], float] = time.monotonic  # the cache's clock
        self.url = ""
        self.headers: list[str] = []  # those of each request, also to the Models API
        self.requests: list[ScriptedRequest] = []
        self.renewals: list[ScriptedRequest] = []  # the requests with `max_tokens: 0`
        self.counts = 0  # the calls of `count_tokens`
        self.refused: list[str] = []
        self.bill = BilledTokens()
        self.in_flight = self.peak = 0
        self._cache: Cache = {}
        self._attempts: Counter[tuple[str, int]] = Counter()
        self._ids = count(1)
        self._changed = asyncio.Event()

    @property
    def tokens(self) -> int:
        """The billed tokens as a wallet counts them, which is without cache reads."""
        return self.bill.input + self.bill.written + self.bill.output

    @property
    def usd(self) -> float:
        return self.bill.usd

    def of(self, name: str) -> list[ScriptedRequest]:
        return [request for request in self.requests if name in (request.name, request.agent)]

    async def until(self, condition: Callable[[], object]) -> None:
        """The condition is checked again whenever a response begins or ends."""
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    @asynccontextmanager
    async def serving(self, port: int = 0) -> AsyncIterator[str]:
        app = web.Application(client_max_size=32 * 2**20, middlewares=[self._admit])
        app.add_routes([web.post("/v1/messages", self._messages), web.get("/v1/models/{name}", self._describe)])
        app.add_routes([web.post("/v1/messages/count_tokens", self._count)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield self.url
        finally:
            await runner.cleanup()

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self.headers += [str(request.raw_headers)] * self.keep_requests
        if _key_of(request) in self.bad_keys:
            return _error(Reply(status=401, text="invalid key"))
        if self.needs_workspace and "anthropic-workspace-id" not in request.headers:
            return _error(Reply(status=400, text=_NO_WORKSPACE))
        return await handler(request)

    async def _describe(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        capabilities = None if self.is_gateway else capabilities_of(name)
        limits = {"max_input_tokens": self.window, "max_tokens": 128_000, "capabilities": capabilities}
        return web.json_response({"type": "model", "id": name, **limits})

    async def _read(self, http: web.Request) -> tuple[Prompt, ScriptedRequest]:
        key = _key_of(http)
        try:
            if (self.needs_key and not key) or "anthropic-version" not in http.headers:
                raise Refusal("the key or the anthropic-version header is missing")
            body = msgspec.json.decode(await http.read())
            if ("max_tokens" in body) == http.path.endswith("count_tokens"):
                raise Refusal("max_tokens is required in a message, and not permitted in count_tokens")
            return Prompt(body, self.bytes_per_token), ScriptedRequest(body, key)
        except (Refusal, LookupError, TypeError, ValueError) as error:
            self.refused.append(repr(error))
            answer = _error(Reply(status=400, text=str(error)))
            raise web.HTTPBadRequest(text=answer.text, content_type=answer.content_type) from None

    async def _count(self, http: web.Request) -> web.Response:
        if self.is_gateway:
            return _error(Reply(status=404, text="Not Found"))
        prompt, _ = await self._read(http)
        self.counts += 1
        return web.json_response({"input_tokens": prompt.tokens})

    def _objection(self, prompt: Prompt) -> str | None:
        """Why a valid request is refused all the same. No client can foresee these, so they are not in `refused`."""
        if prompt.tokens > self.window and self.is_gateway:
            return f"This model's maximum context length is {self.window} tokens"
        if prompt.tokens > self.window:
            return f"prompt is too long: {prompt.tokens} tokens > {self.window} maximum"
        if len(prompt.images) > (most := 600 if self.window >= 1_000_000 else 100):
            return f"too much media: 0 document pages + {len(prompt.images)} images > {most}"
        return "Could not process image" if self.bad_images.intersection(prompt.images) else None

    def _charge(self, prompt: Prompt, request: ScriptedRequest, output: int) -> tuple[BilledTokens, Cache]:
        bill, entries = prompt.bill(self._cache, self.now())
        request.bill, bill.output = bill, output
        for field in bill.__struct_fields__:
            setattr(self.bill, field, getattr(self.bill, field) + getattr(bill, field))
        return bill, entries

    async def _messages(self, http: web.Request) -> web.StreamResponse:
        prompt, request = await self._read(http)
        if objection := self._objection(prompt):
            return _error(Reply(status=400, text=objection))
        if not request.body["max_tokens"]:
            bill, entries = self._charge(prompt, request, 0)
            self._cache |= entries
            self.renewals.append(request)
            self._changed.set()
            return web.json_response(events.message(request.body["model"], bill, 0, "max_tokens"))
        request.attempt = self._attempts[request.agent, request.step]
        if self.keep_requests:
            self._attempts[request.agent, request.step] += 1
            self.requests.append(request)
        self._changed.set()
        answer = self.script(request)
        reply = await answer if inspect.isawaitable(answer) else answer
        return _error(reply) if reply.status != 200 else await self._stream(http, prompt, request, reply)

    async def _stream(
        self, http: web.Request, prompt: Prompt, request: ScriptedRequest, reply: Reply
    ) -> web.StreamResponse:
        failure = events.frame("error", error=reply.error or _OVERLOADED)
        if reply.fault is Fault.ERROR_FIRST:
            return web.Response(body=failure, content_type="text/event-stream")
        blocks, stop, output = self._compose(prompt, request, reply)
        bill, entries = self._charge(prompt, request, 0 if reply.fault is Fault.ERROR_BEFORE_CONTENT else output)
        buffered = {tool["name"] for tool in request.body.get("tools", []) if not tool.get("eager_input_streaming")}
        frames = events.content(blocks, reply.piece, buffered)
        if reply.fault is None:
            frames += events.closing(stop, bill)
        elif reply.fault is Fault.ERROR_BEFORE_CONTENT:
            frames = [failure]
        else:
            frames = frames[: len(frames) // 2 + 1] + [failure] * (reply.fault is Fault.ERROR_EVENT)
        opening = events.opening(reply.model or request.body["model"], bill)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            with suppress(ConnectionError):
                await asyncio.sleep(self.first_byte)
                self._cache |= entries
                await response.prepare(http)
                await response.write(opening + events.frame("ping"))
                self._changed.set()
                if reply.until is not None:
                    await reply.until.wait()
                for data in frames if reply.pace else [b"".join(frames)]:
                    await asyncio.sleep(reply.pace)
                    await response.write(data)
                if reply.fault is Fault.STALL:
                    await asyncio.Event().wait()
        finally:
            self.in_flight -= 1
            self._changed.set()
        return response

    def _compose(self, prompt: Prompt, request: ScriptedRequest, reply: Reply) -> tuple[list[Json], str, int]:
        """Return the blocks, the stop reason and the output tokens. As later input, the blocks cost the same tokens."""
        blocks: list[Json] = [{"type": "text", "text": reply.text}] if reply.text else []
        tokens = reply.thinking_tokens + (3 + len(reply.text.encode()) // self.bytes_per_token) * bool(reply.text)
        for name, input in reply.calls:
            id = f"toolu_{'' if name in request.tools else 'undeclared_'}{next(self._ids):08}"
            blocks.append({"type": "tool_use", "id": id, "name": name, "input": input})
            tokens += call_tokens(name, input, self.bytes_per_token)
        if tokens > request.body["max_tokens"]:
            return [{"type": "text", "text": reply.text[:100] or "..."}], "max_tokens", request.body["max_tokens"]
        if reply.thinking_tokens:
            signature = f"{prompt.digest}/{reply.thinking_tokens}"
            blocks.insert(0, {"type": "thinking", "thinking": reply.notes, "signature": signature})
        return blocks, reply.stop or ("tool_use" if reply.calls else "end_turn"), tokens


def _key_of(http: web.Request) -> str:
    return http.headers.get("x-api-key") or http.headers.get("authorization", "").removeprefix("Bearer ")


def _error(reply: Reply) -> web.Response:
    kind = "overloaded_error" if reply.status == 529 else _ERROR_TYPES.get(reply.status, "api_error")
    error = reply.error or {"type": kind, "message": reply.text or "a scripted fault"}
    return web.json_response({"type": "error", "error": error}, status=reply.status, headers=reply.headers)
