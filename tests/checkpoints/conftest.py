import pytest

from nanguard.checkpoints import layouts


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(layouts, "CHUNK", 100)
    monkeypatch.setattr(layouts, "LEAST_LARGE", 50)
    layouts.layout_of.cache_clear()
    yield
    layouts.layout_of.cache_clear()
