"""Agents that make a fixed list of calls, for the tests of the workspace through a daemon."""

from fleetd_scripted import calls, says
from tests.support.waiting import eventually

# Holds a lock from a new session, two forks away, and deaf to SIGTERM.
HIDE = """(setsid flock lock bash -c "trap '' TERM HUP; touch hidden; sleep 100" &); sleep 100"""


def bash(command, **more):
    return calls("bash", command=command, **more)


def hire(name, **more):
    return calls("amnemon", prompt=f"be {name}", name=name, **more)


def cast(model, **parts):
    """Each agent, by name, gives these replies in turn, and then says `ok`. A function is called for its reply."""

    def script(request):
        part = parts.get(request.name, ())
        reply = part[request.step] if request.step < len(part) else says("ok")
        return reply(request) if callable(reply) else reply

    model.script = script


def results(model, agent="trunk"):
    return [result for request in model.of(agent) for result in request.results]


async def play(fleet, *replies, **params):
    """The results of a trunk's calls."""
    cast(fleet.model, trunk=replies)
    trunk = await fleet.run(**params)
    assert trunk["outcome"] == "done", trunk
    return results(fleet.model, trunk["id"])


async def next_card(fleet):
    async def cards():
        return (await fleet.call("approvals"))["approvals"]

    return (await eventually(cards))[0]
