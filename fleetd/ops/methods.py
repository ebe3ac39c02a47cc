"""Runs one call from a socket: it checks the params, runs the handler, and answers once the result is on disk."""

import asyncio
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from fleetd.agent.session import Session
from fleetd.fleet.gates import Caller
from fleetd.ops.operation import OnStall, Operation, Peer, Request, Via
from fleetd.ops.table import view_of
from fleetd.ops.toolbox import Tools
from fleetd.protocol.agents import Agent
from fleetd.protocol.errors import Code, FleetError, invalid, wrong_state
from fleetd.protocol.validation import checked
from fleetd.runtime.parts import Runtime


class Methods:
    def __init__(self, runtime: Runtime, sessions: Mapping[str, Session]) -> None:
        self.runtime, self._sessions = runtime, sessions
        self._keys_in_use: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def find(self, caller: Caller, name: str) -> Operation:
        op = view_of(caller.gates, Via.METHOD).get(name)
        if op is None:
            raise FleetError(Code.NO_SUCH_METHOD, f"there is no method {name[:100]!r}: rpc.discover lists them")
        return op

    async def call(self, caller: Caller, peer: Peer, op: Operation, given: object) -> Any:
        if isinstance(given, list) and given:
            raise invalid("params go by name: send an object, not an array")
        params = checked(given or {}, op.params)
        request = Request(self.runtime, self._sessions, Tools.preamble, caller, peer=peer)
        syncer = request.committer.syncer
        if syncer.stall is not None and op.on_stall is OnStall.REFUSE:
            await syncer.or_fail()
        if caller.id is not None and not request.me()[1].live:
            raise wrong_state(f"{caller.id}, whose socket this is, has ended")
        try:
            key = getattr(params, "key", None)
            result = await (op.handler(request, params) if key is None else self._once(request, op, params, key))
        finally:
            syncer.later()
        if op.on_stall is not OnStall.ANSWER:
            await syncer.or_fail()
        return result

    async def _once(self, request: Request, op: Operation, params: Any, key: str) -> Agent:
        """A key belongs to one caller, method and target. It is stored in the same commit as the effect."""
        target = request.find(params.id)[1].id if hasattr(params, "id") else ""
        scoped = f"{request.caller.id or ''}/{op.name}/{target}/{key}"
        async with self._keys_in_use.setdefault(scoped, asyncio.Lock()):
            if earlier := request.committer.rows.keyed(scoped):
                return request.describe(earlier)
            agent: Agent = await op.handler(request, params)
            request.committer.rows.save_key(scoped, agent.tree, agent.id)
            return agent
