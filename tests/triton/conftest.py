import pytest

from qops.ops import replay
from qops.triton import tuning, views


@pytest.fixture(autouse=True)
def _empty_tables(monkeypatch, tmp_path):
    monkeypatch.setenv("QOPS_TILE_TABLES", str(tmp_path / "tables"))
    tuning.table.cache_clear()
    replay.forget()
    yield
    tuning.table.cache_clear()
    replay.forget()


@pytest.fixture
def force_wide(monkeypatch):
    """Call it to make every tensor from then on count as too large for 32-bit offsets."""

    def force():
        monkeypatch.setattr(views, "WIDE_FROM", 0)
        views._layout.cache_clear()

    yield force
    views._layout.cache_clear()
