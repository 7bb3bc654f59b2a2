from itertools import pairwise

import pytest
import torch
from torch import nn

import inductor_patterns
from bench.harness import QOPS
from qops import quantize

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

STEPS = 50


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def lstm(width, **options):
    # `quantize_dynamic` swaps only children.
    return nn.Sequential(nn.LSTM(width, width, **options))


# Each has a label, a constructor and an input shape, in which None is the batch.
MODELS = {
    "mlp1024": ("3 layers of 1024", lambda: mlp(1024, 1024, 1024, 1024), (None, 1024)),
    "mlp3072": ("768 to 3072 to 768", lambda: mlp(768, 3072, 768), (None, 768)),
    "lstm256": (f"LSTM of 256, {STEPS} steps", lambda: lstm(256), (STEPS, None, 256)),
    "lstm512": (f"LSTM of 512, {STEPS} steps", lambda: lstm(512), (STEPS, None, 512)),
    "bilstm": (
        f"2-layer bidirectional LSTM of 256, {STEPS} steps",
        lambda: lstm(256, num_layers=2, bidirectional=True),
        (STEPS, None, 256),
    ),
}


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("name", MODELS)
def test_dynamic(bench, name, batch):
    label, build, shape = MODELS[name]
    model = build().eval().to(bench.device)
    shape = [size or batch for size in shape]
    if bench.is_rehearsal:
        shape[:-1] = [min(size, 2) for size in shape[:-1]]
    x = torch.randn(shape, device=bench.device)
    quantized = quantize(model, [x], dynamic=True)
    models = {QOPS: torch.compile(quantized, backend=inductor_patterns.backend, fullgraph=True)}
    if not bench.on_cuda:
        models["quantize_dynamic"] = torch.ao.quantization.quantize_dynamic(model)
    models["fp32 eager"] = model

    def output(each):
        return each(x)[0] if len(shape) == 3 else each(x)

    for contender, each in models.items():
        # Only that the work is the same: tests/ holds qops to 30 dB.
        assert (output(each) - output(model)).norm() < 0.1 * output(model).norm(), contender
    contenders = {key: (lambda each=each: each(x)) for key, each in models.items()}
    bench.time("Dynamic quantization", f"{label}, batch {batch}", contenders)
