import pytest
from triton.runtime.interpreter import InterpretedFunction

from qops.triton import tuning, views


@pytest.fixture(autouse=True)
def _quick_helper_calls(monkeypatch):
    """The interpreter patches `tl` anew on each call of a helper, though its launch has done so."""
    call = InterpretedFunction.__call__

    def quick(helper, *arguments, **keywords):
        if helper.fn.__module__.startswith("qops."):
            return helper.rewrite()(*arguments, **keywords)
        return call(helper, *arguments, **keywords)

    monkeypatch.setattr(InterpretedFunction, "__call__", quick)


@pytest.fixture(autouse=True)
def _empty_tables(monkeypatch, tmp_path):
    monkeypatch.setenv("QOPS_TILE_TABLES", str(tmp_path / "tables"))
    tuning.table.cache_clear()
    yield
    tuning.table.cache_clear()


@pytest.fixture
def force_wide(monkeypatch):
    """Call it to make every tensor from then on count as too large for 32-bit offsets."""

    def force():
        monkeypatch.setattr(views, "WIDE_FROM", 0)
        views._layout.cache_clear()

    yield force
    views._layout.cache_clear()
