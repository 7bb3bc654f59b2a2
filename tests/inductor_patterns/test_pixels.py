"""On the CPU, the ops beside a conversion of 8-bit pixels read and write those themselves."""

import pytest
import torch
import torch.nn.functional as F

from tests.inductor_patterns.harness import check_exact, codes, dq, q, run

pytestmark = pytest.mark.native

TO_BYTES = {
    "clamped first": lambda y: (y.clamp(0, 1) * 255).round().byte(),
    "clamped last": lambda y: y.mul(255).round().clamp(0, 255).to(torch.uint8),
    "in place": lambda y: y.clamp_(0, 1).mul_(255.0).round_().byte(),
    "not scaled": lambda y: y.clamp(16, 235).round().byte(),
    "as a frame": lambda y: (y[0].permute(1, 2, 0).clip(0, 1) * 255).round().byte(),
    "cropped": lambda y: (y[..., 1:5].clamp(0, 1) * 255).round().byte(),
}
OTHER_BYTES = {
    "truncated": lambda y: (y.clamp(0, 1) * 255).byte(),
    "wrapping": lambda y: (y.clamp(0, 1.5) * 255).round().byte(),
    "rounded early": lambda y: (y.clamp(0, 1).round() * 255).byte(),
    "with a bound between two levels": lambda y: y.round().clamp(0, 100.7).byte(),
}


def picture(x, finish):
    return finish(
        F.pixel_shuffle(dq(x, 0.0071 if finish is not TO_BYTES["not scaled"] else 2.3), 2)
    )


def casts_in(found):
    names = [str(node.target) for graph in found.graphs for node in graph.nodes]
    return [each for each in names if any(word in each for word in ("round", "byte", "aten.to"))]


@pytest.mark.parametrize("finish", TO_BYTES.values(), ids=TO_BYTES)
def test_pixels_are_written_by_the_last_op(finish):
    found = check_exact(lambda x: picture(x, finish), codes(1, 12, 5, 6), fused=["pixel_shuffle"])
    assert not casts_in(found)


@pytest.mark.parametrize("finish", OTHER_BYTES.values(), ids=OTHER_BYTES)
def test_other_conversions_keep_their_values(finish):
    x = codes(1, 12, 5, 6)
    found = run(lambda x: picture(x, finish), x)
    assert torch.equal(found.result, picture(x, finish))
    assert casts_in(found)


@pytest.mark.parametrize(
    "start",
    [
        lambda frame: frame.permute(2, 0, 1)[None].float() / 255,
        lambda frame: frame.to(torch.float32).permute(2, 0, 1).unsqueeze(0).mul(1 / 255),
    ],
)
def test_pixels_are_read_by_the_first_op(start):
    def model(frame):
        return q(F.interpolate(start(frame), scale_factor=2.0), 1 / 255, -128)

    found = run(model, frame := codes(5, 6, 3, dtype=torch.uint8))
    assert found.fused == {"upsample": 1}
    assert not casts_in(found)
    assert torch.equal(found.result, model(frame))


def test_a_division_whose_last_bit_would_show_stays():
    def model(levels):
        image = levels.float() / 255
        return q(image), image > 3 / 255, (image * 85).ceil()

    check_exact(model, torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16), fused=[])
