import pytest
import torch
import torch.nn.functional as F

import inductor_patterns
import qops
from examples import espcn

pytestmark = pytest.mark.slow


def test_the_demo_net_beats_bicubic_on_a_held_out_photo():
    data = pytest.importorskip("skimage.data")
    truth, other = (
        torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
        for pixels in (data.astronaut(), data.coffee())
    )
    model, small = espcn.load(), espcn.downscale(truth)
    quantized = qops.quantize(model, [espcn.downscale(other)])
    bicubic = espcn.psnr(F.interpolate(small, scale_factor=2, mode="bicubic"), truth)
    assert espcn.psnr(model(small), truth) > bicubic + 1.5
    assert espcn.psnr(quantized(small), truth) > espcn.psnr(model(small), truth) - 0.1
    assert inductor_patterns.explain(quantized, small).int8_share == 1
