import pytest

from tests.support.terminal import kill_started_daemon


@pytest.fixture
async def cold(unstarted):
    """Places with no daemon, for a client to start one in."""
    yield unstarted
    await kill_started_daemon(unstarted)
