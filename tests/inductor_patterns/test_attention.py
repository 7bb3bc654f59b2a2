import pytest
import torch
import torch.nn.functional as F

from tests.inductor_patterns.harness import (
    OUT,
    check_close,
    check_declined,
    codes,
    dq,
    dq_weight,
    q,
    run,
)

FUSED = ["attention"]


def heads(packed):
    """As [3, B, H, L, D], from one projection."""
    return dq(packed, 0.02).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind(0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.2},
        {"attn_mask": torch.randn(2, 7, 7)},
        {"attn_mask": torch.rand(4, 1, 1, 7) > 0.3},
    ],
)
def test_one_op(options):
    def model(x):
        return F.scaled_dot_product_attention(*heads(x), **options)

    check_close(model, codes(4, 7, 48), fused=FUSED)


def test_three_dimensions_and_shared_heads():
    def model(x, y):
        return F.scaled_dot_product_attention(
            dq(x, 0.02), dq(y, 0.02), dq(y), enable_gqa=x.dim() > 3
        )

    check_close(model, codes(3, 5, 8), codes(3, 9, 8), fused=FUSED)
    check_close(model, codes(2, 4, 5, 8), codes(2, 2, 9, 8), fused=FUSED, quantized=False)


@pytest.mark.parametrize("reshapes", [False, True])
def test_merged_heads_and_their_gains_through_inductor(device, reshapes):
    def model(x, gains):
        mixed = F.scaled_dot_product_attention(*heads(x))
        mixed = mixed.reshape(4, -1, 7, 8) if reshapes else mixed
        return mixed.transpose(1, 2).reshape(4, 7, 16) * gains

    inputs = codes(4, 7, 48, device=device), torch.rand(16, device=device) + 1
    (graph,) = check_close(model, *inputs, fused=FUSED, inductor=True).graphs
    assert "clone" not in str(graph)
    assert "aten.mul" not in str(graph)


def windows(scores, bias, mask):
    scores = (scores + bias).view(-1, 2, 2, 7, 7) + mask.unsqueeze(1).unsqueeze(0)
    return scores.view(-1, 2, 7, 7)


SCORES = {
    "plain": lambda s, bias, mask: s,
    "divided": lambda s, bias, mask: bias + s / 3,
    "shifted windows": windows,
    "filled": lambda s, bias, mask: (s * 0.5).masked_fill(mask[0] > 1, -torch.inf),
}


@pytest.mark.parametrize("name", SCORES)
def test_written_out(name):
    def model(x, bias, mask):
        query, key, value = heads(x)
        scores = SCORES[name]((query * 0.3) @ key.transpose(-2, -1), bias, mask)
        return F.dropout(scores.softmax(-1), 0.1, training=False) @ value

    check_close(model, codes(4, 7, 48), *torch.randn(2, 2, 7, 7), fused=FUSED)


def in_windows(image, shift):
    """Each is 4 by 2."""
    n, h, w, c = image.shape
    rolled = image.roll((-shift, -1), (1, 2)) if shift else image
    return rolled.view(n, h // 4, 4, w // 2, 2, c).permute(0, 1, 3, 2, 4, 5).reshape(-1, 8, c)


def as_image(windows, like, shift):
    n, h, w, _ = like.shape
    image = windows.view(n, h // 4, w // 2, 4, 2, -1).permute(0, 1, 3, 2, 4, 5).reshape(n, h, w, -1)
    return image.roll((shift, 1), (1, 2)) if shift else image


@pytest.mark.parametrize(("shift", "dynamic"), [(0, False), (2, False), (2, True)])
@pytest.mark.long(but=["*-False"])
def test_windows_cost_no_copy(device, shift, dynamic):
    def model(x, first, second):
        tokens = dq(q(in_windows(F.layer_norm(x, [16]), shift), 0.03), 0.03, OUT.zero_point)
        mixed = F.scaled_dot_product_attention(*heads(q(F.linear(tokens, dq_weight(first)))))
        mixed = dq(q(mixed.transpose(1, 2).reshape(-1, 8, 16), 0.01), 0.01, OUT.zero_point)
        return x + as_image(F.linear(mixed, dq_weight(second)), x, shift)

    x, *weights = torch.randn(2, 12, 10, 16), codes(48, 16), codes(16, 16)
    x, *weights = (each.to(device) for each in (x, *weights))
    for dim in (1, 2) * dynamic:
        torch._dynamo.maybe_mark_dynamic(x, dim)
    actual = run(model, x, *weights, inductor=True)
    assert actual.fused == {"layer_norm": 1, "gemm": 2, "attention": 1}
    assert "clone" not in str(actual.graphs[0])
    torch.testing.assert_close(actual.result, model(x, *weights), rtol=0, atol=0.03)


LOOK_ALIKES = {
    "over the queries": lambda s, bias: s.softmax(-2),
    "scaled after its bias": lambda s, bias: ((s + bias) * 2).softmax(-1),
    "filled with a small number": lambda s, bias: s.masked_fill(bias > 0, -3.0).softmax(-1),
    "read twice": lambda s, bias: (s - s.amax(-1, True) / 2).softmax(-1),
    "regrouped": lambda s, bias: (s.view(4, 7, 2, 7) + bias[0]).view(4, 2, 7, 7).softmax(-1),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_keep_their_products(name):
    def model(x, bias):
        query, key, value = heads(x)
        return LOOK_ALIKES[name](query @ key.mT, bias) @ value

    inputs = codes(4, 7, 48), torch.randn(7, 7)
    actual = run(model, *inputs)
    assert actual.fused == {"gemm": 1}
    torch.testing.assert_close(actual.result, model(*inputs), rtol=0, atol=1e-3)


def test_wide_heads_are_declined():
    def model(x):
        return q(F.scaled_dot_product_attention(dq(x), dq(x), dq(x)))

    op = "scaled_dot_product_attention"
    check_declined(model, codes(1, 1, 2, 300), op=op, reason="wider than 256")


def test_16_bit_operands():
    def model(*operands):
        return F.scaled_dot_product_attention(*(dq(each, 8e-5, -1001) for each in operands))

    check_close(model, *(codes(2, 3, 7, 8, dtype=torch.int16) for _ in "qkv"), fused=FUSED)
