"""What a whole network spends outside its kernels, and the memory that a large photo takes."""

import statistics
import time

import pytest
import torch

import inductor_patterns
from bench import timing
from bench.harness import QOPS, inductor, shape_label
from bench.store import MEMORY_BEYOND, OUTSIDE
from qops import quantize
from qops.native import library
from tests import models

_CALLS = 60


@pytest.fixture(autouse=True)
def _on_the_cpu(bench):
    if bench.on_cuda:
        pytest.skip("programs run on the CPU")


def share_outside_kernels(call):
    """In percent, as the median of calls that are each timed inside and out."""
    shares = []
    for _ in range(_CALLS):
        with library.timing() as layers:
            start = time.perf_counter()
            call()
            seconds = time.perf_counter() - start
        assert layers
        shares.append(100 * (1 - sum(taken for *_, taken in layers) / seconds))
    return statistics.median(shares)


@pytest.mark.parametrize("name", ["resnet50", "mobilenetv3"])
def test_time_outside_kernels(bench, name, tmp_path):
    quantized, image = (
        quantize(models.build(name), models.calibration(name)),
        models.inputs(name)[0],
    )
    shares = {"torch.compile": share_outside_kernels(inductor(quantized, image, backend="qops"))}
    torch.compiler.reset()
    with torch._inductor.config.patch(freezing=True):
        shares["with freezing"] = share_outside_kernels(inductor(quantized, image, backend="qops"))
    program = inductor_patterns.fuse(torch.export.export(quantized, (image,)), freeze=True)
    module, path = program.module(), str(tmp_path / "model.pt2")
    shares["frozen .pt2"] = share_outside_kernels(lambda: module(image))
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    loader = torch._inductor.aoti_load_package(path).loader
    shares["AOTInductor"] = share_outside_kernels(lambda: loader.run([image]))
    bench.record(OUTSIDE, f"{name}, {shape_label(image)}", shares)


@pytest.mark.parametrize("size", [(1080, 1920), (3000, 4000)], ids=str)
def test_memory_for_a_large_photo(bench, size):
    name = "compact_x2"
    quantized = quantize(models.build(name), models.calibration(name))
    image = models.inputs(name, size=size)[0]
    call = inductor(quantized, image, backend="qops")
    result_bytes = 4 * image.nbytes
    beyond = timing.peak_bytes(call, bench.device) - result_bytes
    assert beyond > 0, "the result lies in memory that was already resident"
    bench.record(MEMORY_BEYOND, f"compact ×2, {shape_label(image)}", {QOPS: beyond / 1e6})
