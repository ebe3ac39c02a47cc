from fleetd_scripted import calls, says


async def test_an_agent_out_of_fuel_is_not_shown_the_spawn_tools(fleet, model):
    model.script = lambda request: says("back") if request.step else calls("amnemon", prompt="redo this")
    trunk = await fleet.run("redo this")
    assert trunk["outcome"] == "done"
    assert ["amnemon" in request.tools for request in model.requests if not request.step] == [True, True, True, False]
