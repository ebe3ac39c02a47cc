"""One client's connection. Its calls run at the same time, and hanging up cancels only its waits and leases."""

import asyncio
import select
from contextlib import suppress

import structlog

from fleetd.fleet.gates import Caller
from fleetd.ops.methods import Methods
from fleetd.protocol import sizes
from fleetd.protocol.errors import Code, FleetError, over_limit
from fleetd.rpc import framing
from fleetd.rpc.framing import LineSplitter, RpcCall
from fleetd.runtime.events import Watcher

_CHUNK = 1 << 20
_CONGESTED = 256 * 1024  # a watcher with this much unread gets no more text
_BACKLOG = 8 * 2**20  # a client with this much unread gets no more calls run
# In a batch, all calls of these may begin before any is answered. They change nothing, so it is safe to refuse one
# after it has run.
_ONLY_READ = ("wait", "agents", "diff", "log")
log = structlog.get_logger()


class Connection:
    def __init__(
        self, methods: Methods, caller: Caller, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._methods, self._caller, self._reader, self._writer = methods, caller, reader, writer
        self._committer, self._scrub = methods.runtime.committer, methods.runtime.credentials.scrub
        self._open_calls = 0
        self._waits: set[asyncio.Task[object]] = set()
        self._watcher: Watcher | None = None
        self._next_watcher: Watcher | None = None
        self._over = asyncio.Event()
        self._has_sent_all = False

    async def serve(self) -> None:
        lines = LineSplitter()
        try:
            with suppress(OSError):
                while not self._has_sent_all:
                    chunk = await self._reader.read(_CHUNK)
                    for line in lines.feed(chunk or b"\n"):
                        await self._take(line)
                    self._has_sent_all = not chunk
                await self._wait_for_hangup()
        finally:
            self._over.set()
            for wait in self._waits:
                wait.cancel()
            if self._watcher is not None:
                self._committer.events.remove(self._watcher)
            self._writer.close()

    async def _wait_for_hangup(self) -> None:
        """A client such as socat closes its sending half and still wants its answers. A real hang-up ends the wait."""
        if not (self._open_calls or self._watcher) or self._writer.is_closing():
            return
        loop = asyncio.get_running_loop()
        with select.epoll() as hangups:
            hangups.register(self._writer.get_extra_info("socket").fileno(), select.EPOLLHUP)
            loop.add_reader(hangups.fileno(), self._over.set)
            self._committer.background.start(self._notice_close())
            try:
                await self._over.wait()
            finally:
                loop.remove_reader(hangups.fileno())

    async def _notice_close(self) -> None:
        """A failed write closes the socket, and epoll reports no hang-up on a closed socket."""
        with suppress(OSError):
            await self._writer.wait_closed()
        self._over.set()

    async def _take(self, line: bytes | None) -> None:
        """Start the calls on one line. It yields after each, so that one busy client cannot delay the others."""
        if self._unread > _BACKLOG:
            await self.drained()
        parsed = framing.parse(line)
        calls = parsed if isinstance(parsed, list) else [parsed]
        self._open_calls += len(calls)
        self._committer.background.start(self._answer(calls, batch=isinstance(parsed, list)))
        await asyncio.sleep(0)

    async def _answer(self, calls: list[RpcCall], *, batch: bool) -> None:
        budget = [sizes.BATCH_ANSWER_BYTES]
        try:
            if not batch:
                answers = [await self._run(calls[0], budget)]
            else:
                tasks = []
                for call in calls:
                    tasks.append(self._committer.background.start(self._run(call, budget)))
                    await asyncio.sleep(0)
                answers = await asyncio.gather(*tasks)
            if written := b",".join(filter(None, answers)):
                self._write(b"[%b]\n" % written if batch else written + b"\n")
            if any(call.method in ("watch", "stream") for call in calls):
                self._begin_watching()
        finally:
            self._open_calls -= len(calls)
            if self._has_sent_all and not self._open_calls and self._watcher is None:
                self._over.set()

    async def _run(self, call: RpcCall, budget: list[int]) -> bytes | None:
        """`budget[0]` is how many bytes the answers to this call's batch may still take."""
        try:
            result = await self._result(call) if budget[0] >= 0 else None
            if budget[0] < 0 and (result is None or call.method in _ONLY_READ):
                raise over_limit("the answers to this batch are too large, so this request was not run: split it")
            answer = framing.result(call.id, result)
        except FleetError as error:
            scrub = self._scrub
            data = {name: scrub(value) for name, value in error.data.items()}
            answer = framing.error(call.id, error.code, scrub(error.message), data)
        except Exception as error:
            log.exception("a method failed", method=call.method)
            message = self._scrub(f"a bug in fleetd, which its log shows: {error!r:.300}")
            answer = framing.error(call.id, Code.INTERNAL, message)
        budget[0] -= len(answer)
        return answer if call.answered else None

    async def _result(self, call: RpcCall) -> object:
        if call.refusal is not None:
            raise call.refusal
        op = self._methods.find(self._caller, call.method)
        if self._open_calls > sizes.CALLS_PER_CONNECTION:
            raise over_limit(f"this connection has {sizes.CALLS_PER_CONNECTION:,} calls open: wait for some answers")
        task = asyncio.current_task()
        assert task is not None
        if op.only_waits:
            if self._over.is_set():
                return None
            self._waits.add(task)
        try:
            return await self._methods.call(self._caller, self, op, call.params)
        finally:
            self._waits.discard(task)

    def watch(self, watcher: Watcher) -> None:
        self._next_watcher = watcher

    def _begin_watching(self) -> None:
        """This runs after the answer to `watch` or `stream` is written, so the answer comes before any event."""
        if self._next_watcher is not None and not self._over.is_set():
            if self._watcher is not None:
                self._committer.events.remove(self._watcher)
            self._watcher, self._next_watcher = self._next_watcher, None
            self._committer.events.add(self._watcher)

    @property
    def _unread(self) -> int:
        return 0 if self._writer.is_closing() else self._writer.transport.get_write_buffer_size()

    @property
    def congested(self) -> bool:
        return self._unread > _CONGESTED

    def send_events(self, events: list[tuple[int | str, bytes]], *, with_cursors: bool) -> None:
        self._write(framing.notifications(events, with_cursors=with_cursors))

    async def drained(self) -> None:
        with suppress(OSError):
            await self._writer.drain()

    def _write(self, data: bytes) -> None:
        if data and not self._writer.is_closing():
            self._writer.write(data)
