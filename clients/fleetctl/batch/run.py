"""One run of a batch."""

import asyncio
import os
import time
from contextlib import suppress

from msgspec.structs import replace

from fleetctl.batch.plan import BatchSpec, Plan, plan
from fleetctl.batch.progress import BatchProgress
from fleetctl.batch.record import BatchRecord, Item, RecordFile, items_of
from fleetctl.exits import CommandError, Exit, UsageError, status_of_outcome
from fleetctl.progress.display import client_for
from fleetctl.progress.run import RunFollower, StopRequest, until_stopped
from fleetctl.session.first_of import first_of
from fleetctl.term import attachments, inputs, mentions, report, screen
from fleetctl.term.parsing import Args
from fleetctl.term.screen import STDERR, YELLOW
from fleetd.protocol import sizes
from fleetd.protocol.agents import Agent, Outcome, State
from fleetd.protocol.errors import Code, FleetError
from fleetd.protocol.figures import format_duration, plural
from fleetd.protocol.results import CHECK_CANNOT_START
from fleetd_client.async_client import AsyncClient
from fleetd_client.link import Link
from fleetd_client.wire import Json

MOST_LINES = 10_000
# Spawns that are sent together share one sync of the journal.
_AT_ONCE = 32
_FOR_EACH_WORKER = ("schema", "role", "worktree", "until", "check_timeout", "merge", "commit")


def spawn_each(
    link: Link, args: Args, template: str, lines: list[tuple[int, str]], params: Json, files: list[str]
) -> Exit:
    if not link.is_owner:
        raise UsageError("only the owner can run --each: here, run `fleetctl spawn -d` for each line")
    if not 0 < len(lines) <= MOST_LINES:
        raise UsageError(f"--each takes 1 to {MOST_LINES:,} lines, and {args.each} has {len(lines):,}")
    worker: Json = {key: params.pop(key) for key in _FOR_EACH_WORKER if key in params}
    spec = BatchSpec(template, items_of(lines), {"name": "batch"} | params, worker)
    for item in spec.items:  # Only the prompt can attach a file. An `@` in a line of the list stays text.
        named = mentions.mentioned(args.prompt or "", attachments.folders(params["cwd"]), line=item.text)
        if paths := [*map(os.path.abspath, files), *named]:
            spec.files[item.key] = paths
    source = os.path.realpath(args.each) if inputs.is_saved_file(args.each) else [text for _, text in lines]
    file = RecordFile(
        [os.fsencode(str(source)), os.fsencode(template), os.fsencode(params["cwd"]), worker.get("schema")]
    )
    with file.locked():
        batch = _Batch(spec, file, file.load(or_empty=args.fresh))
        began = time.monotonic()
        guest = asyncio.run(batch.run(args))
        if args.detach and guest is not None:
            screen.err("Run the same command without -d to follow the batch and get its results.")
            screen.err(f"`fleetctl summary {guest.id}` shows how each line has fared.")
            screen.out_result(args, guest, guest.id)
            return Exit.DONE
        return batch.conclude(link, guest, time.monotonic() - began)


class _Batch:
    def __init__(self, spec: BatchSpec, file: RecordFile, record: BatchRecord) -> None:
        self._spec, self._file, self._record = spec, file, record
        self._stopped: Exit | None = None
        self._out_of_spawns = False
        self._uploaded: dict[str, str] = {}  # the id of each attached path

    async def run(self, args: Args) -> Agent | None:
        """Return the guest's state at the end of the run, or None if nothing was left to do."""
        stop = StopRequest(args.timeout)
        progress = self._progress = BatchProgress(len(self._spec.items))
        try:
            async with client_for(progress) as fleet:
                todo = await plan(fleet, self._spec, self._record, self._file, fresh=args.fresh, detach=args.detach)
                if todo.guest is None or not args.detach:
                    self._repeat_earlier()
                if (guest := todo.guest) is None:
                    return None
                progress.note(report.opening(guest.id, await fleet.limits(guest.id)))
                work = self._work(fleet, guest, todo, detach=args.detach)
                try:
                    guest = await until_stopped(fleet, guest.id, stop, work)
                except BrokenPipeError:
                    # As with `| head`: nobody wants the other results, so nobody should pay for them.
                    await fleet.cancel(guest.id)
                    raise
                except FleetError:
                    if len(await fleet.all_agents(guest.id)) == 1:
                        await fleet.cancel(guest.id)
                    raise
                self._stopped = stop.status
                if progress.waiting:
                    # Collect the results that came in while this run was stopping.
                    for worker in await fleet.all_agents(guest.id, ended=True):
                        if worker.outcome is Outcome.DONE or (worker.outcome and guest.outcome is Outcome.FAILED):
                            progress.finished(worker)
                return guest
        finally:
            progress.close()

    def _repeat_earlier(self) -> None:
        """Print the results of earlier runs again, so that `> FILE` always ends up with the whole batch."""
        earlier = [(item, row) for item in self._spec.items if (row := self._record.done.get(item.key))]
        if earlier:
            total = len(self._spec.items)
            screen.err(f"going on: {len(earlier):,} of {total:,} lines were done earlier (--fresh starts over)")
        for item, row in earlier:
            self._progress.emit(item, replace(row, line=item.line, earlier=True))

    async def _work(self, fleet: AsyncClient, guest: Agent, todo: Plan, *, detach: bool) -> Agent:
        """Each file is uploaded before any worker starts, so a bad one costs nothing. A guest could not read it."""
        paths = list(dict.fromkeys(path for item in todo.to_start for path in self._spec.files.get(item.key, ())))
        for start in range(0, len(paths), sizes.ATTACHMENTS):
            stored = (await fleet.upload(guest.id, some := paths[start : start + sizes.ATTACHMENTS])).attachments
            self._uploaded |= {path: each.id for path, each in zip(some, stored, strict=True)}
        if not detach:
            return await self._follow(fleet, guest, todo)
        if refused := await self._start(guest, todo.to_start):
            raise CommandError(
                f"the workers delegated, and left no spawns for {plural(refused, 'line')}. The other lines go on, but "
                f"the batch cannot end by itself: run it again without -d, or end it with `fleetctl cancel {guest.id}`",
                Exit.LIMIT,
            )
        return guest

    async def _follow(self, fleet: AsyncClient, guest: Agent, todo: Plan) -> Agent:
        self._progress.expect(guest.id, todo.todo, todo.over)
        follower = RunFollower(fleet, guest, self._progress)
        started = asyncio.Event()

        async def finish() -> Agent:
            refused = await self._start(guest, todo.to_start)
            started.set()
            await follower.state.until(lambda: len(self._progress.waiting) <= refused)
            await fleet.cancel(guest.id)
            return await fleet.get(guest.id)

        async def follow() -> Agent:
            stopped = await follower.follow()
            if stopped.state is State.PAUSED:
                # Every line is handed over first, so that `fleetctl resume` finishes the batch.
                await started.wait()
            return stopped

        return await first_of(finish(), follow())

    async def _start(self, guest: Agent, items: list[Item]) -> int:
        """Start a worker for each item, and return how many `max_spawns` refused. They queue for slots in order."""
        if not items:
            return 0  # An earlier run's guest may have ended by now, and closed its socket.
        queue, started = iter(items), 0

        async def send(client: AsyncClient) -> None:
            nonlocal started
            for item in queue:
                prompt = self._spec.template.replace("{}", item.text)
                params = self._spec.worker | {"prompt": prompt, "name": item.worker_name}
                if paths := self._spec.files.get(item.key):
                    params["attachments"] = [{"id": self._uploaded[path]} for path in paths]
                try:
                    await client.call("spawn", Agent, params)
                except FleetError as error:
                    if error.code is not Code.LIMIT:
                        raise
                    self._out_of_spawns = True
                    return
                started += 1

        async with AsyncClient(guest.socket, start=False) as client:
            await asyncio.gather(*(send(client) for _ in range(_AT_ONCE)))
        return len(items) - started

    def conclude(self, link: Link, guest: Agent | None, seconds: float) -> Exit:
        progress, total = self._progress, len(self._spec.items)
        left = total - len(progress.done)
        if left:
            self._record.done |= progress.done
            with suppress(OSError):  # The journal has these too, until it is pruned.
                self._file.save(self._record)
        else:
            self._file.forget()
        failed = f", {len(progress.failed):,} failed" if progress.failed else ""
        screen.err(f"{len(progress.done):,} of {plural(total, 'line')} done{failed}")
        if guest is None:
            return Exit.DONE
        report.verdict(link, guest)
        if guest.state is State.PAUSED:
            report.cause(guest)
        elif self._out_of_spawns:
            screen.err(
                f"{STDERR.paint(YELLOW, 'stopped:')} the batch used all {guest.limits.max_spawns:,} of its spawns"
            )
        elif self._stopped is Exit.TIMED_OUT:
            screen.err(f"{STDERR.paint(YELLOW, 'timed out:')} the workers were cancelled (--timeout)")
        if any((row.error or "").startswith(CHECK_CANNOT_START) for row in progress.failed):
            screen.err(f"Correct --until, and run the command again to go on with the other {plural(left, 'line')}.")
        elif left:
            screen.err(f"Run the same command again to go on with the other {plural(left, 'line')}.")
        report.changes(link, guest)
        report.bill(guest, format_duration(seconds))
        return self._status(guest) if left else Exit.DONE

    def _status(self, guest: Agent) -> Exit:
        if self._stopped is not None:
            return self._stopped
        if guest.state is State.PAUSED or self._out_of_spawns:
            return Exit.LIMIT
        statuses = (status_of_outcome(row.outcome or "failed") for row in self._progress.failed)
        return min(statuses, default=Exit.CANCELLED)
