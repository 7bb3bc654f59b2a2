"""Trained upscalers on the GPU, in float16 at both ends, against fp16 `torch.compile`."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor_config

import inductor_patterns
import qops
from bench import ntire
from bench.harness import QOPS, inductor
from bench.store import LOSSES, PLAIN_CALL, UPSCALERS
from tests import models

# Only that the work is the same. docs/accuracy.md has what a fuller calibration gives.
MOST_LOST_DECIBELS = 0.25


@pytest.fixture
def trained(request):
    if (folder := request.config.getoption("trained")) is None:
        pytest.skip("needs --trained")
    return folder


@pytest.mark.parametrize("bench", [pytest.param("CUDA", id="cuda")], indirect=True)
@pytest.mark.parametrize("name", ntire.TIMED)
@pytest.mark.cuda
def test_trained(bench, trained, name):
    model, peak = ntire.upscaler(trained / "NTIRE2024_ESR", name)
    crops = [peak * each.to(bench.device) for each in models.crops()]
    quantized = qops.quantize(model := model.to(bench.device), crops).half()
    half = copy.deepcopy(model).half().to(memory_format=torch.channels_last)
    set5 = ntire.set5(trained / "IMDN")[: 1 if bench.is_rehearsal else None]

    def psnr(net, dtype):
        return ntire.luma_psnr(lambda x: net(x.to(bench.device, dtype)).float().cpu(), peak, set5)

    best = psnr(model, torch.float)
    lost = {QOPS: best - psnr(quantized, torch.half), "fp16": best - psnr(half, torch.half)}
    assert lost[QOPS] < MOST_LOST_DECIBELS
    rows = {}
    for size in [(32, 32)] if bench.is_rehearsal else [(270, 480), (540, 960)]:
        x = (peak * F.interpolate(set5[0][1], size, mode="area")).to(bench.device, torch.half)
        ours = partial(inductor, quantized, x, backend=inductor_patterns.backend)
        theirs = partial(inductor, half, x.contiguous(memory_format=torch.channels_last))
        contenders = {
            QOPS: ours(mode="reduce-overhead"),
            "fp16 Inductor": theirs(mode="reduce-overhead"),
        }
        with inductor_config.patch(freezing=True):
            for call in [*contenders.values()] * 3:  # CUDA graphs are recorded on the second call.
                call()
        contenders[PLAIN_CALL] = partial(quantized, x)
        expected = contenders[PLAIN_CALL]().float()
        assert (contenders[QOPS]() - expected).norm() < 0.01 * expected.norm()
        rows[f"{name}, {size[0]}×{size[1]}"] = contenders
    for case, contenders in rows.items():
        bench.time(UPSCALERS, case, contenders, budget=0.05)
    bench.record(LOSSES, name, lost)
