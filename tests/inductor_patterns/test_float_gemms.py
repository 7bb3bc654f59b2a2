import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_patterns
from inductor_patterns.float_gemms import rewrite_float_gemms
from qops.ops.float_gemm import DTYPES
from tests.floats import assert_rounded_once, randn
from tests.inductor_patterns.harness import codes, dq, fused_ops, q, run

ON = {"qops.float_gemms": True}


def rewritten(function, *inputs):
    """The result through the rewrite alone, and its graph."""
    actual = run(function, *inputs, rewrite=rewrite_float_gemms)
    return actual.result, actual.graphs[0]


def check_fused(function, inputs, replaces, terms):
    (fused,) = inductor_patterns.explain(function, *inputs, options=ON).fused
    assert (fused.op, fused.replaces) == ("float_gemm", replaces)
    actual, graph = rewritten(function, *inputs)
    assert fused_ops(graph) == {"float_gemm": 1}
    assert actual.stride() == function(*inputs).stride()
    exact = function(*(each.double() for each in inputs))
    assert_rounded_once(actual, exact, inputs[0].dtype, terms)


def _in_place(x, weight, residual):
    y = F.linear(x, weight)
    y += residual
    return F.relu(y, inplace=True)


@pytest.mark.parametrize(
    ("function", "shapes", "replaces"),
    [
        (F.linear, [(2, 9, 16), (8, 16), (8,)], ("linear",)),
        (_in_place, [(9, 5), (3, 5), (9, 3)], ("linear", "add", "relu")),
        (
            lambda x, w, b: (x @ w + b).sigmoid(),
            [(9, 5), (5, 3), (3,)],
            ("matmul", "add", "sigmoid"),
        ),
        (lambda x, w, b: torch.addmm(b, x, w), [(9, 5), (5, 3), (9, 1)], ("addmm",)),
        (lambda x, w: F.hardswish(x.bmm(w.mT)), [(3, 9, 24), (3, 1, 24)], ("bmm", "hardswish")),
    ],
)
def test_products(triton_device, function, shapes, replaces):
    inputs = [randn(shape, torch.float16, triton_device) for shape in shapes]
    check_fused(function, inputs, replaces, shapes[0][-1])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_1x1_convolution(triton_device, layout, dtype):
    def block(x, weight, bias, residual, slope):
        return F.prelu(F.conv2d(x, weight, bias) + residual, slope)

    shapes = (2, 20, 3, 5), (12, 20, 1, 1), (12,), (12, 1, 5), (12,)
    x, *rest = (randn(shape, dtype, triton_device) for shape in shapes)
    check_fused(block, [x.to(memory_format=layout), *rest], ("conv2d", "add", "prelu"), 20)


def test_autocast(triton_device):
    def layer(x, weight, bias):
        with torch.autocast(triton_device, torch.bfloat16):
            return F.linear(x, weight, bias).relu()

    inputs = [randn(shape, torch.float32, triton_device) for shape in ((9, 5), (3, 5), (3,))]
    actual, graph = rewritten(layer, *inputs)
    assert fused_ops(graph) == {"float_gemm": 1}
    exact = F.linear(*(each.bfloat16().double() for each in inputs)).relu()
    assert_rounded_once(actual, exact, torch.bfloat16, 5)


def _overwrites(x, weight):
    x = x * 2
    y = F.linear(x, weight)
    x.zero_()
    return y.relu()


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (F.linear, [(4, 16), (9, 16)], "at most 8 columns"),
        (F.linear, [(4, 17), (8, 17)], "at most 8 columns"),
        (F.conv2d, [(1, 2, 5, 5), (3, 2, 3, 3)], "must be 1×1"),
        (lambda x, w: F.conv2d(x, w, stride=2), [(1, 2, 5, 5), (3, 2, 1, 1)], "must be 1×1"),
        (lambda x, w: F.conv2d(x, w, padding=1), [(1, 2, 5, 5), (3, 2, 1, 1)], "must be 1×1"),
        (lambda x, w: F.conv2d(x, w, groups=2), [(1, 2, 5, 5), (4, 1, 1, 1)], "must be 1×1"),
        (lambda x, w: F.linear(x.double(), w.double()), [(4, 5), (3, 5)], "must be float16"),
        (_overwrites, [(4, 5), (3, 5)], "may write"),
    ],
)
def test_what_does_not_fit_is_declined(triton_device, function, shapes, reason):
    inputs = [randn(shape, torch.float32, triton_device) for shape in shapes]
    report = inductor_patterns.explain(function, *inputs, options=ON)
    assert not report.fused
    assert [reason in entry.reason for entry in report.skipped] == [True]
    assert torch.equal(rewritten(function, *inputs)[0], function(*inputs))


def test_training_is_declined(triton_device):
    model = nn.Sequential(nn.Linear(5, 3), nn.ReLU(inplace=True)).to(triton_device)
    x = randn((4, 5), torch.float32, triton_device)
    (skipped,) = inductor_patterns.explain(model, x, options=ON).skipped
    assert "needs a gradient" in skipped.reason
    actual, expected = rewritten(model, x)[0], model(x)
    gradients = (torch.autograd.grad(y.sum(), model[0].weight) for y in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_int8_goes_first(triton_device):
    def model(x, weight, head):
        return F.linear(dq(q(F.linear(dq(x), dq(weight)))), head)

    inputs = codes(4, 5), codes(3, 5), torch.randn(2, 3)
    report = inductor_patterns.explain(model, *(t.to(triton_device) for t in inputs), options=ON)
    assert [entry.op for entry in report.fused if "gemm" in entry.op] == ["gemm", "float_gemm"]


def _float_gemm_calls(compiled, x):
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    return sum(event.name == "qops::float_gemm" for event in profile.events())


@torch.no_grad()
def test_the_option_alone_turns_it_on_for_all_sizes(triton_device):
    model = nn.Sequential(nn.Conv2d(4, 3, 1)).to(triton_device)
    x = randn((2, 4, 5, 7), torch.float32, triton_device)
    assert not inductor_patterns.explain(model, x).fused
    compiled = torch.compile(model, backend=inductor_patterns.backend, options=ON, dynamic=True)
    assert _float_gemm_calls(compiled, x) == 1
    larger = randn((3, 4, 6, 9), torch.float32, triton_device)
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = compiled(larger)
    assert actual.is_contiguous()
    assert_rounded_once(actual, copy.deepcopy(model).double()(larger.double()), x.dtype, 4)
    # Inductor's cache now holds the fused graph.
    torch.compiler.reset()
    plain = torch.compile(model, backend=inductor_patterns.backend, dynamic=True)
    assert _float_gemm_calls(plain, x) == 0


@pytest.mark.native
@torch.no_grad()
def test_the_cpu_is_declined():
    report = inductor_patterns.explain(nn.Linear(5, 3), torch.randn(4, 5), options=ON)
    assert not report.fused
    assert "CUDA" in report.skipped[0].reason


def test_the_option_must_be_a_bool():
    with pytest.raises(TypeError, match=r"qops\.float_gemms"):
        inductor_patterns.explain(F.relu, torch.ones(1), options={"qops.float_gemms": "no"})
