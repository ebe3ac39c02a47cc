import asyncio
from contextlib import asynccontextmanager

import pytest

from fleetctl.session.prompt_queue import Decision, PromptQueue
from fleetd.protocol.agents import Budget, Limits, Pause
from fleetd_client.state import TopUp, TreeState
from tests.support.waiting import eventually


class Person:
    """Says no to each top-up, when the test lets them."""

    one_at_a_time = True

    def __init__(self):
        self.times_asked = self.times_left_open = 0
        self.may_answer, self.has_answered = asyncio.Semaphore(0), asyncio.Event()

    async def ask(self, question):
        self.times_asked += 1
        await self.may_answer.acquire()
        self.has_answered.set()
        return Decision(False)

    async def left_open(self, question, problem):
        self.times_left_open += 1


@asynccontextmanager
async def asked_to_top_up():
    state, person = TreeState(), Person()
    state.questions["tree"] = TopUp("tree", Limits(), Pause(Budget.TOKENS, "no tokens are left", add_tokens=100))
    state.caught_up = True
    prompts = PromptQueue(None, state, person)
    running = asyncio.create_task(prompts.run())
    try:
        await eventually(lambda: person.times_asked == 1)
        yield prompts, person
    finally:
        running.cancel()
        await asyncio.wait([running])


async def turn_the_loop(times):
    for _ in range(times):
        await asyncio.sleep(0)


@pytest.mark.parametrize("turns_of_the_loop", range(10))
async def test_a_question_is_asked_again_however_soon_after_it_was_put_off(turns_of_the_loop):
    async with asked_to_top_up() as (prompts, person):
        person.may_answer.release()
        await person.has_answered.wait()
        await turn_the_loop(turns_of_the_loop)
        prompts.ask_again()
        await eventually(lambda: person.times_asked == 2)


async def test_a_question_that_is_on_the_screen_is_not_asked_twice():
    async with asked_to_top_up() as (prompts, person):
        prompts.ask_again()
        person.may_answer.release()
        await eventually(lambda: person.times_left_open == 1)
        await turn_the_loop(20)
        assert person.times_asked == 1
