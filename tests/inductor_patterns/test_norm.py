import pytest
import torch
import torch.nn.functional as F

from tests.inductor_patterns.harness import check_close, check_declined, codes, dq, dq_weight, q

NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x, [6], w, b),
    "rms": lambda x, w, b: F.rms_norm(x, [6], w),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
}


def op_of(name):
    return ["layer_norm" if name in ("layer", "rms") else "group_norm"]


@pytest.mark.parametrize("shape", [(2, 6, 6), (2, 6, 5, 6), (2, 6, 2, 3, 6)])
@pytest.mark.parametrize("name", NORMS)
def test_with_the_add_before_and_the_epilogue_after(name, shape):
    def model(x, y, weight, bias):
        return F.silu(NORMS[name](dq(x) + y, weight, bias) + dq(x))

    check_close(model, codes(*shape), torch.randn(shape), *torch.randn(2, 6), fused=op_of(name))


@pytest.mark.parametrize(("name", "shape"), [("layer", (6,)), ("group", (6, 1, 1))])
def test_gains_on_both_sides_through_inductor(device, name, shape):
    def model(x, before, after, weight, bias):
        return NORMS[name](dq(x) * before, weight, bias) * after

    gains = [torch.rand(shape, device=device) + 0.5 for _ in range(2)]
    inputs = codes(2, 6, 5, 6, device=device), *gains, *torch.randn(2, 6, device=device)
    (graph,) = check_close(model, *inputs, fused=op_of(name), inductor=True).graphs
    assert "aten.mul" not in str(graph)


def test_several_dimensions():
    def model(x, weight):
        return F.layer_norm(dq(x), [5, 6], weight).relu()

    check_close(model, codes(2, 3, 5, 6), torch.randn(5, 6), fused=["layer_norm"])


def test_floats_between_two_layers():
    def model(x, weight):
        return F.layer_norm(F.linear(dq(x), dq_weight(weight)), [6])

    check_close(model, codes(5, 8), codes(6, 8), fused=["gemm", "layer_norm"], quantized=False)


def test_a_sum_with_a_second_reader_stays():
    def model(x, y):
        return F.layer_norm(total := dq(x) + y, [6]) + total

    check_close(model, codes(5, 6), torch.randn(5, 6), fused=["layer_norm"])


def test_a_convolution_writes_its_channels_last_for_a_norm_of_tokens():
    def model(x, weight):
        y = q(F.conv2d(dq(x), dq_weight(weight), stride=2), 0.05, 3)
        return F.layer_norm(dq(y).flatten(2).transpose(1, 2), [6]) / 50

    inputs = codes(2, 3, 8, 8), codes(6, 3, 2, 2)
    (graph,) = check_close(model, *inputs, fused=["conv2d", "layer_norm"]).graphs
    assert "channels_last" in str(graph)
    assert "clone" not in str(graph)


def test_running_statistics_are_declined():
    def model(x, mean, variance):
        return q(F.instance_norm(dq(x), mean, variance, use_input_stats=False))

    inputs = codes(2, 6, 5, 6), torch.randn(6), torch.rand(6) + 1
    check_declined(model, *inputs, op="instance_norm", reason="running statistics")
