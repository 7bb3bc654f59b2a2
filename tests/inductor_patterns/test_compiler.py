"""The backend as torch.compile uses it: options, caches, weights, threads and what it leaves."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config, cudagraph_trees, lowering
from torch._inductor.utils import run_and_get_code

import inductor_patterns
import qops
from inductor_patterns import backend
from tests import contract
from tests.inductor_patterns.harness import (
    OUT,
    check_declined,
    codes,
    dq,
    dq_weight,
    q,
    run,
    scales,
    walked,
)

pytestmark = [pytest.mark.slow, pytest.mark.oldest]


class Net(torch.nn.Module):
    """A float image through a convolution and a shuffle."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", codes(16, 8, 3, 3))
        self.register_buffer("scale", scales(16) / 4)
        self.bias = torch.nn.Parameter(torch.randn(16))

    def unrounded(self, x):
        weight = dq_weight(self.weight, self.scale)
        return F.pixel_shuffle(F.conv2d(dq(q(x, 0.05, 3)), weight, self.bias, padding=1), 2)

    def forward(self, x):
        return q(self.unrounded(x))


def _check(compiled, net, x):
    contract.assert_within_step(compiled(x), net.unrounded(x).detach(), OUT)


def _called_ops(compiled, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*inputs)
    return {event.name for event in profile.events()}


def test_dynamic_shapes_compile_once(device):
    net = Net().to(device)
    compiled = torch.compile(net, backend=backend, dynamic=True)
    _check(compiled, net, torch.randn(2, 8, 9, 11, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in [(3, 8, 16, 5), (4, 8, 7, 7), (2, 8, 33, 40)]:
            x = torch.randn(shape, device=device)
            _check(compiled, net, x)
    assert walked(device, "qops::conv2d", "qops::_walk") in _called_ops(compiled, x)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_new_weights_are_seen(device, grad_mode, mode):
    with grad_mode():
        net, x = Net().to(device), torch.randn(1, 8, 12, 12, device=device)
        compiled = torch.compile(net, backend=backend, mode=mode)
        for _ in range(3):
            _check(compiled, net, x)
        net.load_state_dict(Net().state_dict())
        _check(compiled, net, x)
        net.weight.data[3, 2, 1, 1] ^= 0x55
        _check(compiled, net, x)


@pytest.mark.parametrize("options", [{"mode": "lite"}, {"options": {"use_pre_grad_passes": False}}])
def test_it_fuses_when_inductor_runs_no_pass(device, options):
    net, x = Net().to(device), torch.randn(1, 8, 6, 6, device=device)
    compiled = torch.compile(net, backend=backend, **options)
    with torch.no_grad():
        _check(compiled, net, x)
        assert walked(device, "qops::conv2d", "qops::_walk") in _called_ops(compiled, x)


def test_resetting_the_compiler_frees_its_cuda_graphs(monkeypatch):
    resets = []
    monkeypatch.setattr(cudagraph_trees, "reset_cudagraph_trees", lambda: resets.append(1))
    torch.compile(lambda x: x, backend=backend, mode="reduce-overhead")(torch.ones(1))
    assert not resets
    torch.compiler.reset()
    assert resets


def test_lines_that_differ_in_strides_alone_share_no_plan(device):
    def model(*images):
        return [q(F.max_pool2d(dq(image), 2)).contiguous() for image in images]

    compiled = torch.compile(model, backend=backend)
    for _ in range(3):
        images = codes(1, 1, 6, 6, device=device), codes(1, 1, 6, 12, device=device)[..., :6]
        assert all(map(torch.equal, compiled(*images), model(*images)))
    assert "qops::pool2d" in _called_ops(compiled, *images)


def test_a_size_that_is_an_argument_is_followed(device):
    def model(x, like):
        return q(F.interpolate(dq(x), like.shape))

    compiled, x = (
        torch.compile(model, backend=backend, dynamic=True),
        codes(1, 2, 3, 5, device=device),
    )
    for like in (torch.empty(7, 9), torch.empty(6, 4)) * 3:
        assert torch.equal(compiled(x, like), model(x, like))
    assert "qops::upsample" in _called_ops(compiled, x, like)


@pytest.mark.native
@pytest.mark.long
def test_describing_a_residual_net_does_not_double_with_each_block(monkeypatch):
    """PyTorch 2.11 describes the input of every op that is new to it, as this `sin` does."""
    lengths, lower = [], lowering.lowerings[torch.ops.aten.sin.default]
    monkeypatch.setitem(
        lowering.lowerings,
        torch.ops.aten.sin.default,
        lambda x: lengths.append(len(str(x))) or lower(x),
    )

    def model(x, weight):
        for _ in range(8):
            x = q(F.conv2d(dq(x), dq_weight(weight)) + dq(x))
        return F.conv2d(dq(x), dq_weight(weight)).sin()

    inputs = codes(1, 4, 3, 3), codes(4, 4, 1, 1)
    done = run(model, *inputs, inductor=True)
    assert done.fused == {"conv2d": 9}
    torch.testing.assert_close(done.result, model(*inputs), rtol=0, atol=0.1)
    assert 0 < max(lengths) < 10_000


def test_calls_from_several_threads(device):
    net = Net().to(device)
    compiled = torch.compile(net, backend=backend)
    inputs = torch.randn(16, 1, 8, 24, 24, device=device).unbind()
    expected = [compiled(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(compiled, inputs), expected))
    _check(compiled, net, inputs[0])


@pytest.mark.native
@pytest.mark.parametrize("settings", [{}, {"dynamic": True}])
def test_repeated_calls_are_right_and_show_in_a_profile(settings):
    net = Net()
    compiled = torch.compile(net, backend=backend, **settings)
    for _ in range(3):
        _check(compiled, net, torch.randn(1, 8, 6, 6))
    assert "qops::conv2d" in _called_ops(compiled, torch.randn(1, 8, 6, 6))


def test_calls_that_differ_in_one_number_share_no_plan(device):
    def model(x):
        return [F.pixel_shuffle(dq(x, scale, zero), 2) for scale in (0.1, 0.2) for zero in (0, 1)]

    compiled = torch.compile(model, backend=backend)
    for _ in range(3):
        x = codes(1, 4, 3, 5, device=device)
        assert all(map(torch.equal, compiled(x), model(x)))
    assert "qops::pixel_shuffle" in _called_ops(compiled, x)


def _generated_code(function, x, backend):
    torch.compiler.reset()
    with config.patch(force_disable_caches=False, fx_graph_cache=False):
        _, sources = run_and_get_code(torch.compile(function, backend=backend), x)
    return [re.sub(r"#.*", "", source) for source in sources]


@pytest.mark.parametrize("quantized", [False, True])
def test_what_is_not_matched_compiles_as_under_inductor(quantized):
    def model(x):
        x = dq(q(x)) if quantized else x
        return F.pixel_shuffle(F.softmax(x, 1).relu_(), 2)

    x = torch.randn(1, 4, 3, 5)
    stock = _generated_code(model, x, "inductor")
    assert stock
    assert _generated_code(model, x, backend) == stock


class _DoubledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def test_training_keeps_its_gradients():
    def loss(x, weight, bias):
        frozen = F.pixel_shuffle(dq(x), 2)
        return _DoubledGradient.apply(F.conv2d(frozen, dq_weight(weight), bias)).relu_().sum()

    inputs = codes(1, 8, 3, 5), codes(3, 2, 1, 1), torch.randn(3, requires_grad=True)
    compiled = torch.compile(loss, backend=backend)
    (gradient,) = torch.autograd.grad(compiled(*inputs), inputs[2])
    torch.testing.assert_close(gradient, torch.autograd.grad(loss(*inputs), inputs[2])[0])
    assert "qops::pixel_shuffle" in _called_ops(compiled, *inputs)
    check_declined(loss, *inputs, op="conv2d", reason="torch.no_grad()")


def test_an_earlier_pass_still_runs_and_no_setting_changes():
    seen, net, x = [], Net(), torch.randn(1, 8, 4, 4)
    with config.patch(pre_grad_custom_pass=lambda graph: seen.append(graph)):
        before = config.get_config_copy()
        compiled = torch.compile(net, backend=backend, options={"size_asserts": False})
        _check(compiled, net, x)
        assert config.get_config_copy() == before
    assert seen
    assert "qops::conv2d" in _called_ops(compiled, x)


def test_unknown_option_is_an_error():
    with pytest.raises(Exception, match="no_such_option"):
        torch.compile(Net(), backend=backend, options={"no_such_option": 1})(torch.ones(1, 8, 4, 4))


_PROGRAM = """
import torch, inductor_patterns
from torch._dynamo.utils import counters
ops = torch.ops.quantized_decomposed
def model(x):
    return torch.pixel_shuffle(ops.dequantize_per_tensor(x, 0.5, 0, -128, 127, torch.int8), 2)
x = torch.ones(1, 4, 1, 1, dtype=torch.int8)
result = torch.compile(model, backend=inductor_patterns.backend)(x)
print(counters["inductor"]["fxgraph_cache_hit"], result.max().item())
"""


@pytest.mark.native
@pytest.mark.slow
@pytest.mark.long
def test_caches_hit_in_a_new_process_and_never_go_stale(tmp_path):
    for package in (inductor_patterns, qops):
        source = Path(package.__file__).parent
        shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("csrc"))
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    def hits_and_result():
        # The import hook of an editable install would find the checkout before this copy.
        unhooked = "sys.meta_path[:] = [f for f in sys.meta_path if 'ScikitBuild' not in repr(f)]"
        command = [sys.executable, "-c", f"import sys; {unhooked}\n{_PROGRAM}"]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert hits_and_result() == ["0", "0.5"]
    assert hits_and_result() == ["1", "0.5"]
    helper = tmp_path / "inductor_patterns" / "operands.py"
    doubled = helper.read_text().replace('_parameter(scale, "scale")', "2 * scale")
    helper.write_text(doubled)
    assert hits_and_result() == ["0", "1.0"]
    # This leaves the rewritten graph as it was, so only the key can tell.
    with (tmp_path / "inductor_patterns" / "codegen.py").open("a") as codegen:
        codegen.write("# Another release.\n")
    assert hits_and_result() == ["0", "1.0"]
