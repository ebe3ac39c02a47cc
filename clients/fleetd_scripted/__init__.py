"""A scripted stand-in for the Messages API, for the demo, the tests and the benchmarks.

It speaks real HTTP, refuses what the API is documented to refuse, models the prompt cache, and keeps its own bill.
"""

from fleetd_scripted.script import Fault, Reply, ScriptedRequest, calls, says
from fleetd_scripted.server import ScriptedModel

__all__ = ["Fault", "Reply", "ScriptedModel", "ScriptedRequest", "calls", "says"]
