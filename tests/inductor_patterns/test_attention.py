import pytest
import torch
import torch.nn.functional as F

from tests.inductor_patterns.harness import check_close, check_declined, codes, dq, q, run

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


def test_merged_heads_and_their_gains_through_inductor(device):
    def model(x, gains):
        return F.scaled_dot_product_attention(*heads(x)).transpose(1, 2).reshape(4, 7, 16) * gains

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
