import pytest

from tests.support.waiting import eventually


async def test_a_wait_that_runs_out_fails_and_quotes_its_condition():
    apples = []
    with pytest.raises(AssertionError, match=r"waited 0.05 seconds for .*lambda: apples"):
        await eventually(lambda: apples, seconds=0.05)
