"""Float models through `quantize` and the backend, compared with float."""

import pytest
import torch

import qops
from tests.contract import unfused
from tests.inductor_patterns.harness import run
from tests.quantizer.graphs import sqnr
from tests.random_models import random_model, seeds

pytestmark = pytest.mark.slow

pytest.importorskip("torchao")


@pytest.mark.parametrize("seed", seeds(16))
@pytest.mark.long(but=["[0-1]"])
@torch.no_grad()
def test_random_models(seed):
    model, x = random_model(seed)
    other = torch.rand(3, 3, 10, 9)
    quantized = qops.quantize(model, [x, other])
    for image in (x, other):
        reference = sqnr(model(image), unfused(quantized, image))
        compiled = run(quantized, image, inductor=seed % 8 == 0)
        assert compiled.fused["conv2d"]
        assert reference > 15
        for result in (compiled.result, quantized(image)):
            assert sqnr(model(image), result) > min(reference, 40) - 3


@pytest.mark.parametrize("seed", seeds(12))
@pytest.mark.long(but=["1"])
@torch.no_grad()
def test_random_models_with_sixteen_bit_inputs(seed):
    model, x = random_model(seed)
    plain = sqnr(model(x), qops.quantize(model, [x], precision="int8")(x))
    quantized = qops.quantize(model, [x], min_sqnr=plain + 6)
    reference = sqnr(model(x), unfused(quantized, x))
    assert reference >= plain + 6
    for result in (run(quantized, x).result, quantized(x)):
        assert sqnr(model(x), result) > min(reference, 60) - 3
