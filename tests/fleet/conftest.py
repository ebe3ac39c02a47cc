import pytest

from tests.support.rules import Rules


@pytest.fixture
def rules():
    return Rules()
