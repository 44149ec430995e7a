import pytest

from nanguard.checkpoints import scanning, stored


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(stored, "CHUNK", 100)
    monkeypatch.setattr(scanning, "_LEAST_SHARED", 50)
