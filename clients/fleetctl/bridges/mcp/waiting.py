"""The `wait` tool. Unlike a guest's `wait` on the socket, it has a time limit, and returns when the user is needed."""

from collections.abc import Awaitable, Callable

import msgspec

from fleetctl.session.first_of import first_of
from fleetctl.term import wording
from fleetd.protocol.agents import State
from fleetd.protocol.events import ToolCallEvent
from fleetd.protocol.params import Wait
from fleetd.protocol.validation import checked
from fleetd_client.async_client import AsyncClient
from fleetd_client.state import Question, TopUp, TreeState
from fleetd_client.wire import Json

LONGEST_WAIT = 45.0
"""Many clients give up on a tool call after a minute."""

_WORKING = "It has not ended, and `result` is only its findings so far. Call `wait` again, or do other work first."
_PAUSED = (
    "All workers are paused: {why}. Nothing is lost, and `result` has the findings so far. Only the user can let them "
    "go on. Tell the user, who can run `{command}`, and then call `wait` again."
)
_ASKING = (
    "Worker {id} needs {what}, and does nothing until then. Tell the user, who can see and "
    "answer it with `fleetctl approvals`, and then call `wait` again."
)

Progress = Callable[[str], Awaitable[None]]


class WaitTool:
    """A new question for the user ends one wait early. Later waits ignore it, or a model would call in a tight loop."""

    def __init__(self, guest: AsyncClient) -> None:
        self._guest = guest
        self._told: dict[str, Question] = {}

    async def wait(self, arguments: Json, progress: Progress) -> Json:
        params = checked(arguments, Wait)
        timeout = LONGEST_WAIT if params.timeout is None else min(params.timeout, LONGEST_WAIT)
        state = TreeState(agent := await self._guest.get(params.id))
        if agent.state is not State.ENDED:
            await first_of(self._until_news(state, timeout), self._report(state, progress))
            agent = await self._guest.get(agent.id)
        result: Json = msgspec.to_builtins(agent)
        if agent.state is State.ENDED:
            return result
        self._told |= state.questions
        return {"note": " ".join(map(_note, state.questions.values())) or _WORKING} | result

    async def _until_news(self, state: TreeState, timeout: float) -> None:
        await state.until(lambda: state.caught_up)
        has_news = state.until(lambda: any(self._told.get(id) != each for id, each in state.questions.items()))
        await first_of(self._guest.wait(state.root_id, timeout=timeout), has_news)

    async def _report(self, state: TreeState, progress: Progress) -> None:
        async with self._guest.stream(state.root_id, text=False) as stream:
            async for item in state.follow(stream):
                if isinstance(item, ToolCallEvent):
                    await progress(f"{item.agent}: {item.title}")


def _note(question: Question) -> str:
    if isinstance(question, TopUp):
        return _PAUSED.format(why=question.pause.message, command=wording.resume_command(question.id, question.pause))
    what = f"the user's answer to {question.question!r}" if question.question else "the user's approval for a command"
    return _ASKING.format(id=question.agent, what=what)
