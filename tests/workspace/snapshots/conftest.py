import pytest

from fleetd.workspace.snapshots import contents
from tests.support.turns import Turn


@pytest.fixture(autouse=True)
def however_full_the_disk_is(monkeypatch):
    monkeypatch.setattr(contents, "SPARE_BYTES", 0)


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "state" / "snapshots")


@pytest.fixture
def begin(store, ws):
    """Begins a turn, by default in the whole workspace."""
    turns = []

    def begin(place=ws):
        turns.append(Turn(store, place))
        return turns[-1]

    yield begin
    for turn in turns:
        turn.close()
