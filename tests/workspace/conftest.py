import pytest

from tests.support.folders import fresh_workspace


@pytest.fixture
def ws(tmp_path, monkeypatch):
    return fresh_workspace(tmp_path, monkeypatch)
