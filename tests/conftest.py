import pytest
import uvloop
from hypothesis import HealthCheck, settings

from fleetd_scripted import ScriptedModel
from tests.support.clock import FakeClock
from tests.support.daemon import InProcess, Process
from tests.support.sites import Sites
from tests.support.waiting import deadline, source_of

# Every run has the same seed, and none is cut short on a busy machine. `--hypothesis-profile explore` takes a new seed.
settings.register_profile("explore", database=None, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("repeatable", settings.get_profile("explore"), derandomize=True)
settings.load_profile("repeatable")


class ModelWithDeadline(ScriptedModel):
    async def until(self, condition):
        async with deadline(lambda: f"{source_of(condition)}, after {len(self.requests)} requests"):
            await super().until(condition)


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def model():
    """The strict stand-in. A test fails if it had to refuse a request."""
    scripted = ModelWithDeadline()
    async with scripted.serving():
        yield scripted
    assert scripted.refused == []


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
async def fleet(tmp_path, model, clock, monkeypatch):
    """A daemon in this event loop, on the fake clock. Nothing in the test may block the loop."""
    daemon, model.now = InProcess(tmp_path, model, clock), clock.monotonic
    monkeypatch.setenv("HOME", str(daemon.home))
    await daemon.start()
    yield daemon
    await daemon.stop()


@pytest.fixture
async def unstarted(tmp_path, model):
    """The places of a daemon process that the test starts itself."""
    daemon = Process(tmp_path, model)
    yield daemon
    await daemon.stop()


@pytest.fixture
async def daemon(unstarted):
    """The real `fleetd`, as a process."""
    await unstarted.start()
    return unstarted


@pytest.fixture
async def sites(monkeypatch):
    made = Sites(monkeypatch)
    async with made.stack:
        yield made
