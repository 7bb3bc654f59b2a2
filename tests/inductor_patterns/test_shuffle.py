import pytest
import torch
import torch.nn.functional as F

from tests.inductor_patterns.harness import (
    check_declined,
    check_exact,
    codes,
    decomposed,
    dq,
    dq_weight,
    q,
    scales,
)

pytestmark = pytest.mark.oldest

SPELLINGS = {
    "function": lambda x: F.pixel_shuffle(x, 2),
    "keyword": lambda x: torch.pixel_shuffle(x, upscale_factor=2),
    "module": torch.nn.PixelShuffle(2),
    "packet": lambda x: torch.ops.aten.pixel_shuffle(x, 2),
    "overload": lambda x: torch.ops.aten.pixel_shuffle.default(x, 2),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_fuses(spelling):
    shuffle = SPELLINGS[spelling]
    check_exact(lambda x: q(shuffle(dq(x))), codes(2, 8, 3, 5), fused=["pixel_shuffle"])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("op", [F.pixel_shuffle, F.pixel_unshuffle])
def test_through_inductor(device, op, memory_format):
    x = codes(2, 8, 4, 6, device=device).contiguous(memory_format=memory_format)
    check_exact(lambda x: q(op(dq(x), 2)), x, fused=[op.__name__], inductor=True)


@pytest.mark.parametrize("shape", [(8, 3, 5), (2, 3, 8, 3, 5), (0, 8, 3, 5)])
def test_other_ranks_and_empty(shape):
    check_exact(lambda x: q(F.pixel_shuffle(dq(x), 2)), codes(*shape), fused=["pixel_shuffle"])


def test_float_result():
    check_exact(lambda x: F.pixel_shuffle(dq(x), 2), codes(1, 4, 3, 5), fused=["pixel_shuffle"])


def test_float_input_is_quantized_first():
    x = torch.randn(1, 4, 3, 5)
    check_exact(lambda x: q(F.pixel_shuffle(x, 2)), x, fused=["pointwise", "pixel_shuffle"])


def test_mixed_dtypes_and_a_narrow_clamp():
    def model(x):
        shuffled = F.pixel_shuffle(dq(x, 0.1, 200), 2)
        return decomposed.quantize_per_tensor(shuffled, 0.2, 0, -20, 30, torch.int8)

    check_exact(model, codes(1, 4, 8, 8, dtype=torch.uint8), fused=["pixel_shuffle"])


def test_tensor_scales(device):
    def model(x, scale, zero_point):
        values = decomposed.dequantize_per_tensor(x, scale, zero_point, -128, 127, torch.int8)
        shuffled = F.pixel_shuffle(values, 2)
        return decomposed.quantize_per_tensor(shuffled, scale, zero_point, 0, 255, torch.uint8)

    parameters = torch.tensor(0.1, device=device), torch.tensor(7, device=device)
    x = codes(1, 4, 3, 5, device=device)
    check_exact(model, x, *parameters, fused=["pixel_shuffle"], inductor=True)


def test_sees_through_any_chain_of_clones():
    def model(x):
        values = dq(x.clone()).clone().contiguous().detach().float()
        values = F.dropout(torch.clone(values), training=False)
        shuffled = F.pixel_shuffle(values, 2).clone().clone(memory_format=torch.channels_last)
        return q(shuffled.clone().clone().clone())

    check_exact(model, codes(1, 8, 3, 5), fused=["pixel_shuffle"])


def test_chains_keep_their_own_scalars():
    def model(x):
        first = q(F.pixel_shuffle(dq(x, 0.1), 2), 0.2)
        return first, q(F.pixel_shuffle(dq(x, 0.1), 3), 0.2), q(F.pixel_shuffle(dq(x, 0.3), 2), 0.2)

    check_exact(model, codes(1, 36, 3, 5), fused=["pixel_shuffle"] * 3)


def test_a_look_alike_is_not_a_shuffle():
    def model(x):
        return q(dq(x).view(1, 2, 2, 2, 3, 5).permute(0, 1, 4, 3, 5, 2).reshape(1, 2, 6, 10))

    check_exact(model, codes(1, 8, 3, 5), fused=["pointwise"])


def test_per_channel_input_is_declined():
    def model(x, scale):
        return F.pixel_shuffle(dq_weight(x, scale, axis=1), 2)

    check_declined(model, codes(1, 4, 3, 5), scales(4), op="pixel_shuffle", reason="per channel")


def test_codes_of_32_bits_are_declined():
    def model(x):
        return F.pixel_shuffle(dq(x), 2)

    x = codes(1, 4, 3, 5, dtype=torch.int32)
    check_declined(model, x, op="pixel_shuffle", reason="int8, uint8 or int16")


def test_half_precision_is_declined():
    def model(x):
        parameters = 0.1, 0, -128, 127, torch.int8
        values = decomposed.dequantize_per_tensor(x, *parameters, out_dtype=torch.float16)
        return F.pixel_shuffle(values, 2)

    check_declined(model, codes(1, 4, 3, 5), op="pixel_shuffle", reason="float16")
