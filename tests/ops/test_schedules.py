import json

from fleetd_scripted import calls, says
from tests.support.scripts import by_name, held, looks, spawns

WAITS = says("waiting")


async def test_a_wakeup_fires_on_time_survives_a_restart_and_restarts_the_steps(fleet, model, clock):
    model.script = by_name(trunk=[calls("schedule", note="check CI", after=600), WAITS, looks(), says("green")])
    id = await fleet.spawn(allow_schedule=True, limits={"max_steps": 2})
    await fleet.reaches(id, waiting_for="wakeup")
    await fleet.restart()
    clock.advance(599)
    assert (await fleet.agent(id))["waiting_for"] == "wakeup"
    clock.advance(2)
    assert (await fleet.wait(id))["result"] == "green"
    assert '<mail from="wakeup"' in model.requests[2].news[0]
    assert "check CI" in model.requests[2].news[0]


async def test_firings_that_pile_up_are_one_and_unscheduling_lets_the_worker_end(fleet, model, clock):
    def unschedule(request):
        (listed,) = json.loads(request.results[0])
        return calls("unschedule", id="nonsense") + calls("unschedule", id=listed["id"])

    slow = held(calls("schedules"))
    model.script = by_name(trunk=[calls("schedule", note="tick", after=10, every=10), slow, unschedule, says("over")])
    id = await fleet.spawn(allow_schedule=True)
    await model.until(lambda: len(model.requests) == 2)
    clock.advance(100)
    slow.until.set()
    assert (await fleet.wait(id))["result"] == "over"
    assert model.requests[-1].heard.count('from="wakeup"') == 1
    assert [result.startswith("error: ") for result in model.requests[-1].results] == [True, False]


async def test_a_child_inherits_the_grant_and_cannot_schedule_past_its_own_ceiling(fleet, model):
    model.script = by_name(trunk=[spawns("child"), WAITS], child=[calls("schedule", note="x", after=90), says("over")])
    await fleet.run(allow_schedule=True, limits={"ceiling": 100})
    assert model.of("child")[1].results[0].startswith("error: your ceiling is 1m30s away")


async def test_a_wakeup_that_came_due_while_the_machine_slept_fires_soon_after(fleet, model, clock):
    model.script = by_name(trunk=[calls("schedule", note="morning", after=30_000), WAITS, says("awake")])
    id = await fleet.spawn(allow_schedule=True, kind="chat")
    await fleet.reaches(id, waiting_for="wakeup")
    clock.suspend(40_000)
    clock.advance(61)
    assert (await fleet.wait(id))["result"] == "awake"
