import pytest
import torch
from torch import nn

import inductor_patterns
import qops

pytestmark = pytest.mark.slow


def net():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.ReLU()),
        *(nn.Conv2d(16, 24, 1), nn.ReLU(), nn.ConvTranspose2d(24, 8, 2, 2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 10)),
    ).eval()


def codes_of(quantized):
    return [each for each in quantized.buffers() if each.dtype == torch.int8 and each.dim() > 1]


@torch.no_grad()
def test_seven_bits_narrow_the_wide_layers_and_survive_saving(tmp_path):
    model, images = net(), list(torch.randn(8, 8, 3, 12, 12))
    quantized, x = qops.quantize(model, images, weight_bits=7), images[0]
    largest = {each.numel(): int(each.abs().max()) for each in codes_of(quantized)}
    assert largest == {432: 127, 144: 127, 384: 63, 768: 63, 320: 63}
    assert inductor_patterns.explain(quantized, x).int8_share == 1
    assert (quantized(x) - model(x)).norm() < 0.03 * model(x).norm()

    qops.save(quantized, tmp_path / "net.qops")
    assert torch.equal(qops.load(tmp_path / "net.qops")(x), quantized(x))
    again = qops.quantize(net(), images[:1], weight_bits=7)
    again.load_state_dict(quantized.state_dict())
    assert torch.equal(again(x), quantized(x))


def test_fitted_weights_keep_their_layout():
    quantized = qops.quantize(net(), list(torch.randn(8, 8, 3, 12, 12)))
    matrices = [each.flatten(1) for each in codes_of(quantized) if each.shape[2:].numel() == 1]
    assert [each.stride(1) for each in matrices] == [1, 1]


@pytest.mark.parametrize("bits", [4, 16, "7", None])
def test_other_widths_are_refused(bits):
    with pytest.raises(ValueError, match="weight_bits must be 7 or 8"):
        qops.quantize(net(), [torch.randn(1, 3, 12, 12)], weight_bits=bits)
