"""Scripts for the stand-in model, written as one list of responses for each agent."""

import asyncio

from fleetd_scripted import Reply, calls, says


def by_name(**parts):
    """Each agent, by name, gives its responses in order and then repeats the last. Any other says that it is done."""

    def script(request):
        part = parts.get(request.name, [says(f"{request.name} is done")])
        reply = part[min(request.step, len(part) - 1)]
        return reply(request) if callable(reply) else reply

    return script


def spawns(*names, tool="amnemon", **input):
    return sum((calls(tool, prompt=f"be {name}", name=name, **input) for name in names), Reply())


def held(reply=None):
    """A response that begins, and ends once `reply.until.set()` is called."""
    reply = reply or says("released")
    reply.until = asyncio.Event()
    return reply


def looks(text=""):
    """A step that calls a harmless tool."""
    return says(text) + calls("agents")
