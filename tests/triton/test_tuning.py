"""Tables and the search that fills them. The timer is made up, so nothing here is timed."""

import json
import sys

import pytest
import torch
from triton.runtime.errors import OutOfResources

import inductor_patterns
from qops.spec.tuning import autotuning
from qops.triton import devices, tuning
from qops.triton.tools import tune
from qops.triton.tools.cases import CASES, Case
from tests.inductor_patterns.harness import codes, dq, q
from tests.triton.calls import CALLS, Tensors, gemm, guarded_result, replace_launch, run

SMALL_GEMM = gemm(1, 20, 20, 32)


class Bench:
    """Notes each launch's tile. Its timer runs no kernel, and prefers the last tile that fits."""

    def __init__(self, device, monkeypatch):
        self.device, self.launched, self.timed = torch.device(device), [], []
        self.is_timing, self.most_warps = False, 8
        self.path = tuning.table_path(devices.architecture(self.device))
        self._launch = tuning.launch
        replace_launch(monkeypatch, self.launch)
        monkeypatch.setitem(tuning.TIMERS, device, self.time)

    def launch(self, kernel, programs, tile, *arguments):
        if not self.is_timing:
            self.launched.append(tile)
            return self._launch(kernel, programs, tile, *arguments)
        self.timed.append(tile)
        if tile.warps > self.most_warps:
            raise OutOfResources(tile.warps, self.most_warps, "warps")

    def time(self, call):
        self.is_timing = True
        try:
            call()
        finally:
            self.is_timing = False
        return -len(self.timed)

    def run(self, call=SMALL_GEMM):
        return run(call, Tensors(self.device))


@pytest.fixture
def bench(triton_device, monkeypatch):
    return Bench(triton_device, monkeypatch)


def test_a_plain_call_times_nothing(bench):
    bench.run()
    assert len(bench.launched) == 1
    assert not bench.timed
    assert not bench.path.exists()


def test_the_saved_table_overrides_the_heuristic_in_its_bucket_alone(bench):
    tune.tune(bench.run, bench.device)
    heuristic, fastest, timings = bench.timed[0], bench.timed[-1], len(bench.timed)
    assert fastest != heuristic
    assert list(json.loads(bench.path.read_text()).values()) == [fastest.name]
    tuning.table.cache_clear()
    bench.run(gemm(1, 23, 19, 32))
    bench.run(gemm(2, 20, 20, 32))
    assert bench.launched == [fastest, fastest, heuristic]
    assert len(bench.timed) == timings


def test_tuning_again_replaces_what_it_measures_and_keeps_the_rest(bench):
    tune.tune(bench.run, bench.device)
    (bucket,) = json.loads(bench.path.read_text())
    bench.path.write_text(json.dumps({bucket: bench.timed[0].name, "other": "kept"}))
    tune.tune(bench.run, bench.device)
    assert json.loads(bench.path.read_text()) == {bucket: bench.timed[-1].name, "other": "kept"}


def test_a_tile_that_does_not_fit_the_gpu_is_passed_over(bench):
    bench.most_warps = 4
    with autotuning():
        bench.run(CALLS["pointwise"])
    assert bench.timed[-1].warps == 8
    assert bench.launched[0].warps == 4


def test_an_unknown_tile_is_reported_and_not_launched(bench):
    tune.tune(bench.run, bench.device)
    (bucket,) = json.loads(bench.path.read_text())
    bench.path.write_text(json.dumps({bucket: "3x5x7-w1-s1"}))
    tuning.table.cache_clear()
    with pytest.warns(UserWarning, match="unknown tile, 3x5x7"):
        bench.run()
    assert bench.launched[-1] == bench.timed[0]


@pytest.mark.parametrize("text", ["{", "[]", '{"bucket": [1]}'])
def test_a_broken_table_is_named(bench, text):
    bench.path.parent.mkdir()
    bench.path.write_text(text)
    with pytest.raises(ValueError, match=rf"{bench.path.name} is not a table"):
        bench.run()


@pytest.mark.parametrize(
    "name",
    [
        *("shuffle", "shuffle-gathered", "nearest-interleaved", "bilinear", "small-nk"),
        *("one-column", "gemm", "conv", "conv-shuffled-rows", "depthwise-3x3", "pointwise"),
        *("max-pool", "adaptive-pool"),
    ],
)
def test_another_tile_gives_the_same_result(bench, name):
    expected = guarded_result(name, bench.device.type)
    with autotuning():
        assert torch.equal(bench.run(CALLS[name]), expected)
    assert bench.launched[-1] != bench.timed[0]


@pytest.mark.parametrize(("mode", "tunes"), [(None, False), ("max-autotune-no-cudagraphs", True)])
def test_compiling_tunes_only_under_max_autotune(bench, mode, tunes):
    def model(x):
        return q(torch.pixel_shuffle(dq(x), 2))

    torch.compiler.reset()
    compiled = torch.compile(model, backend=inductor_patterns.backend, mode=mode)
    x = codes(1, 4, 3, 5, device=bench.device)
    assert torch.equal(compiled(x), model(x))
    timings = len(bench.timed)
    assert bool(timings) == tunes
    compiled(x)  # PyTorch watches the first call through a mode, so this one is recorded.
    bench.launched.clear()
    assert torch.equal(compiled(x), model(x))
    bench.run()
    assert len(bench.launched) == 1
    assert len(bench.timed) == timings
    assert not bench.path.exists()


def test_the_command_tunes_a_script(bench, tmp_path, monkeypatch):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, qops\n"
        "x = qops.QTensor(torch.ones(5, device=sys.argv[1]))\n"
        "qops.pointwise(x, out=qops.QParams(0.1))\n"
    )
    monkeypatch.setattr(sys, "argv", [])
    tune.tune(lambda: tune._run_script([str(script), bench.device.type]), bench.device)
    (bucket,) = json.loads(bench.path.read_text())
    assert bucket.startswith("pointwise_kernel float32 to int8")


def test_the_typical_calls_get_memory():
    lstm = CASES["LSTM: steps, projected"]
    x, (direction,) = tune._with_memory(Case(print, lstm.arguments), "cpu").arguments
    assert x.shape == lstm.arguments[0].shape
    assert direction.projection.qparams.scale.min() > 0
    assert direction.projection.data.any()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_real_timer_fills_a_table():
    expected, device = run(CALLS["pointwise"], Tensors("cuda")), torch.device("cuda")
    tune.tune(lambda: run(CALLS["pointwise"], Tensors("cuda")), device)
    assert len(tuning.read_table(devices.architecture(device))) == 1
    assert torch.equal(run(CALLS["pointwise"], Tensors("cuda")), expected)
