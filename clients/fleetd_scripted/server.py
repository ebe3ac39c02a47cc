"""The HTTP server, and its bill."""

import asyncio
import inspect
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import count

import msgspec
from aiohttp import web

from fleetd_scripted import events
from fleetd_scripted.prompt import Prompt, Refusal, call_tokens
from fleetd_scripted.script import BilledTokens, Fault, Json, Reply, Script, ScriptedRequest, says

_ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}
_OVERLOADED = {"type": "overloaded_error", "message": "Overloaded"}


class ScriptedModel:
    """Set `script`, then read `requests`, `refused`, `peak`, `tokens` and `usd`. It bills as claude-sonnet-5-6."""

    def __init__(self, script: Script = lambda request: says("ok")) -> None:
        self.script = script
        self.bytes_per_token = 4
        self.window = 1_000_000
        self.first_byte = 0.0  # seconds before a response begins
        self.keep_requests = True  # a benchmark turns this off
        self.needs_key = True
        self.url = ""
        self.headers: list[str] = []  # those of each request, also to the Models API
        self.requests: list[ScriptedRequest] = []
        self.refused: list[str] = []
        self.bill = BilledTokens()
        self.in_flight = self.peak = 0
        self._cache: set[str] = set()
        self._attempts: Counter[tuple[str, int]] = Counter()
        self._ids = count(1)
        self._changed = asyncio.Event()

    @property
    def tokens(self) -> int:
        """The billed tokens as a wallet counts them, which is without cache reads."""
        return self.bill.input + self.bill.written + self.bill.output

    @property
    def usd(self) -> float:
        return (self.bill.input * 2 + self.bill.written * 2.5 + self.bill.read * 0.1 + self.bill.output * 10) / 1e6

    def of(self, name: str) -> list[ScriptedRequest]:
        return [request for request in self.requests if name in (request.name, request.agent)]

    async def until(self, condition: Callable[[], object]) -> None:
        """The condition is checked again whenever a response begins or ends."""
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    @asynccontextmanager
    async def serving(self, port: int = 0) -> AsyncIterator[str]:
        app = web.Application(client_max_size=32 * 2**20)
        app.add_routes([web.post("/v1/messages", self._messages), web.get("/v1/models/{name}", self._describe)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield self.url
        finally:
            await runner.cleanup()

    async def _describe(self, http: web.Request) -> web.Response:
        self.headers += [str(http.raw_headers)] * self.keep_requests
        capabilities = {"thinking": {"supported": True, "types": {"adaptive": {"supported": True}}}}
        limits = {"max_input_tokens": self.window, "max_tokens": 128_000, "capabilities": capabilities}
        return web.json_response({"type": "model", "id": http.match_info["name"], **limits})

    async def _messages(self, http: web.Request) -> web.StreamResponse:
        self.headers += [str(http.raw_headers)] * self.keep_requests
        key = http.headers.get("x-api-key") or http.headers.get("authorization", "").removeprefix("Bearer ")
        try:
            if (self.needs_key and not key) or "anthropic-version" not in http.headers:
                raise Refusal("the key or the anthropic-version header is missing")
            body = msgspec.json.decode(await http.read())
            prompt, request = Prompt(body, self.bytes_per_token), ScriptedRequest(body, key)
        except (Refusal, LookupError, TypeError, ValueError) as error:
            self.refused.append(repr(error))
            return _error(Reply(status=400, text=str(error)))
        if prompt.tokens > self.window:
            return _error(Reply(status=400, text=f"prompt is too long: {prompt.tokens} tokens > {self.window} maximum"))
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
        bill = request.bill = prompt.bill(self._cache)
        blocks, stop, bill.output = self._compose(prompt, request, reply)
        for field in bill.__struct_fields__:
            setattr(self.bill, field, getattr(self.bill, field) + getattr(bill, field))
        frames = events.content(blocks, reply.piece)
        if reply.fault is None:
            frames += events.closing(stop, bill)
        else:
            frames = frames[: len(frames) // 2 + 1]
            frames += [events.frame("error", error=reply.error or _OVERLOADED)] * (reply.fault is Fault.ERROR_EVENT)
        opening = events.opening(reply.model or request.body["model"], bill)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            with suppress(ConnectionError):
                await asyncio.sleep(self.first_byte)
                self._cache |= prompt.entries()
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


def _error(reply: Reply) -> web.Response:
    kind = "overloaded_error" if reply.status == 529 else _ERROR_TYPES.get(reply.status, "api_error")
    error = reply.error or {"type": kind, "message": reply.text or "a scripted fault"}
    return web.json_response({"type": "error", "error": error}, status=reply.status, headers=reply.headers)
