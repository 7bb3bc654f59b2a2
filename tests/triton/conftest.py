import pytest

from qops.ops import replay
from qops.triton import devices, tiles, tuning, views
from qops.triton.launch import launch
from tests.triton.calls import replace_launch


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


def _forget_tiles():
    for function in vars(tiles).values():
        getattr(function, "cache_clear", lambda: None)()


@pytest.fixture
def largest_tiles(request, monkeypatch):
    """Any layer fills this GPU, so each gets the tile of a large one."""
    for fixture in {"simulated", "triton_device"} & {*request.fixturenames}:
        request.getfixturevalue(fixture)
    describe = devices.describe
    with monkeypatch.context() as patch:
        patch.setattr(devices, "describe", lambda device: describe(device)._replace(processors=1))
        patch.setattr(tiles, "_PROGRAMS_TO_FILL_A_GPU", 1)
        _forget_tiles()
        yield
    _forget_tiles()


@pytest.fixture
def in_pairs(monkeypatch):
    """Every convolution that could run in pairs on an H100 does so, in bands of three rows."""
    offered = tiles.with_pairs

    def pairs_first(_, others, *layer):
        return sorted(offered(devices.H100, others, *layer), key=lambda tile: not tile.in_pairs)

    monkeypatch.setattr(tiles, "with_pairs", pairs_first)
    monkeypatch.setattr(tiles, "band_of_pairs", lambda *_: 3)


@pytest.fixture
def launched(monkeypatch):
    """The tile of each launch that has one to choose, and that was not replayed."""
    tiles_so_far = []

    def note(kernel, programs, tile, *arguments):
        tiles_so_far.append(tile)
        launch(kernel, programs, tile, *arguments)

    replace_launch(monkeypatch, note)
    return tiles_so_far
