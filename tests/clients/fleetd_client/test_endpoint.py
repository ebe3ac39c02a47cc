import pytest

from fleetd_client import ConnectionLost, NoDaemon
from fleetd_client.endpoint import DaemonEndpoint, Retries
from fleetd_client.errors import NotListening

LOST, CRASHED, STOPPED = ConnectionLost(), NotListening("s", stale=True), NotListening("s", stale=False)


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("fleetd_client.endpoint.time", clock)
    return clock


@pytest.fixture
def endpoint(monkeypatch, tmp_path):
    monkeypatch.setenv("FLEETD_SOCKET", str(tmp_path / "s"))
    monkeypatch.delenv("FLEETD_AGENT", raising=False)
    return DaemonEndpoint(None, start=True, patience=8)


@pytest.mark.parametrize("method", ["spawn", "guest", "message", "resume"])
def test_a_call_that_changes_something_is_repeated_with_the_same_key(endpoint, method):
    tries = Retries(endpoint, method, {"key": None})
    key = tries.params["key"]
    tries.should_start(LOST)
    assert tries.params["key"] == key != Retries(endpoint, method, {}).params["key"]


@pytest.mark.parametrize("method", ["undo", "branch", "approve", "inbox", "compact", "a_future_method"])
def test_a_call_that_is_not_safe_to_repeat_is_not(endpoint, method):
    with pytest.raises(ConnectionLost, match="not safe to repeat"):
        Retries(endpoint, method, {}).should_start(LOST)


def test_a_repeated_wait_has_only_the_time_that_is_left(endpoint, clock):
    tries = Retries(endpoint, "wait", {"timeout": 10})
    clock.now = 7
    tries.should_start(LOST)
    assert tries.params == {"timeout": 3}


def test_a_daemon_that_crashed_is_started_after_its_supervisor_has_had_a_chance(endpoint, clock):
    tries, endpoint.answered = Retries(endpoint, "wait", {}), True
    assert not tries.should_start(LOST)
    assert not tries.should_start(CRASHED)
    clock.now = 3
    assert tries.should_start(CRASHED)


def test_a_daemon_that_was_stopped_is_waited_for_and_never_started(endpoint, clock):
    tries = Retries(endpoint, "wait", {})
    tries.should_start(LOST)
    clock.now = 7
    assert not tries.should_start(STOPPED)
    clock.now = 9
    with pytest.raises(NoDaemon, match="has not come back"):
        tries.should_start(STOPPED)


def test_a_long_wait_outlives_any_number_of_restarts(endpoint, clock):
    tries = Retries(endpoint, "wait", {})
    for day in range(5):
        clock.now = day * 86_400
        assert not tries.should_start(LOST)


def test_no_daemon_is_started_from_a_sandbox_or_for_another_socket(endpoint, monkeypatch):
    assert endpoint.may_start
    assert not DaemonEndpoint("/elsewhere/s", start=True, patience=1).may_start
    monkeypatch.setenv("FLEETD_AGENT", "k3x9")
    assert not DaemonEndpoint(None, start=True, patience=1).may_start
