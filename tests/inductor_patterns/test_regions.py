"""Which ops share a native program, and what such a program sees of its weights."""

import contextlib
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_patterns
import qops
from inductor_patterns import backend, fuse
from qops.native import library
from tests.inductor_patterns.harness import codes, dq, dq_weight, export, fused_ops, q, run, scales
from tests.programs import layers_run

pytestmark = [pytest.mark.native, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


class Conv(nn.Module):
    def __init__(self, inputs=8, outputs=8, size=3, stride=1):
        super().__init__()
        self.weight = nn.Parameter(codes(outputs, inputs, size, size), requires_grad=False)
        self.scale = nn.Parameter(scales(outputs) / size, requires_grad=False)
        self.options = {"stride": stride, "padding": size // 2}

    def forward(self, x):
        return q(F.conv2d(values(x), dq_weight(self.weight, self.scale), **self.options))


def values(x):
    """With `q`'s parameters, so that a cat changes no code."""
    return dq(x, 0.07, -5)


class Net(nn.Module):
    """Chunks, a cat, a size that depends on a layer's result, a crop and a flatten."""

    def __init__(self):
        super().__init__()
        self.stem, self.branch, self.down = Conv(stride=2), Conv(4, 4), Conv(12, 8, 1, 2)
        self.head = nn.Parameter(codes(5, 4), requires_grad=False)

    def forward(self, x):
        left, right = self.stem(x).chunk(2, 1)
        joined = q(torch.cat([values(left), values(right), values(self.branch(right))], 1))
        large = q(F.interpolate(values(self.down(joined)), joined.shape[2:]))
        pooled = q(F.adaptive_avg_pool2d(values(large[:, 2:6]), 1))
        return F.linear(values(pooled.flatten(1)), dq_weight(self.head)), large


LAYERS = ["conv2d"] * 3 + ["upsample", "adaptive_avg_pool2d", "gemm"]


def programs_run(function, *inputs):
    with torch.profiler.profile() as profile:
        function(*inputs)
    return [event.name for event in profile.events()].count("qops::program")


def assert_as_its_layers(results, model, *inputs):
    """Other tests hold the layers, called one by one, to the contract."""
    torch.testing.assert_close(
        results, run(model, *inputs).result, rtol=0, atol=0, check_stride=True
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.long(but=["False"])
def test_a_network_is_one_program_whose_views_and_cats_cost_nothing(dynamic):
    net, images = Net(), [codes(2, 8, 21, 18), codes(3, 8, 12, 33)]
    compiled = torch.compile(net, backend=backend, dynamic=dynamic, fullgraph=True)
    results = [compiled(x) for x in images]
    assert programs_run(compiled, images[0]) == 1
    assert layers_run(lambda: compiled(images[0])) == LAYERS
    for x, result in zip(images, results, strict=True):
        assert_as_its_layers(result, net, x)
        torch.testing.assert_close(result[0], net(x)[0], rtol=0, atol=0.05)


FIRST, SECOND = Conv(), Conv()


def _side_exit(x):
    early = FIRST(x)
    return early.flip(2), SECOND(early)


def _leaves_and_returns(x):
    return SECOND(FIRST(x).flip(2))


def _view_that_also_leaves(x):
    view = FIRST(x).transpose(2, 3)
    return view, SECOND(view)


def _write_between(x):
    early = FIRST(x)
    x.neg_()
    return early, SECOND(x)


def _branches(x):
    return torch.cond(
        x[0, 0, 0, 0] > 0, lambda y: SECOND(FIRST(y)), lambda y: FIRST(SECOND(y)), (x,)
    )


@pytest.mark.parametrize(
    ("model", "compiled_programs", "frozen_programs"),
    [
        (_side_exit, 1, 1),
        (_leaves_and_returns, 2, 2),
        (_view_that_also_leaves, 1, 1),
        (_write_between, 1, 2),  # Inductor writes to its inputs last.
        (_branches, 0, 0),
    ],
)
@pytest.mark.oldest
def test_where_a_region_ends(model, compiled_programs, frozen_programs):
    x = codes(1, 8, 6, 7)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    frozen = fuse(export(model, x.clone()), freeze=True).module()
    expected = fuse(export(model, x.clone())).module()(x.clone())
    torch.testing.assert_close(expected, model(x.clone()), rtol=0, atol=2)
    for each, count in ((compiled, compiled_programs), (frozen, frozen_programs)):
        torch.testing.assert_close(each(x.clone()), expected, rtol=0, atol=0)
        assert programs_run(each, x.clone()) == count


@pytest.mark.slow
@pytest.mark.long
def test_the_cpp_wrapper_gives_the_same():
    x, options = codes(1, 8, 6, 7), {"cpp_wrapper": True}
    wrapped = torch.compile(lambda y: SECOND(FIRST(y)), backend=backend, options=options)
    plain = torch.compile(lambda y: SECOND(FIRST(y)), backend=backend)
    assert torch.equal(wrapped(x), plain(x))
    assert programs_run(wrapped, x) == (torch.__version__ >= "2.14")


def test_a_nested_region_runs_as_single_ops():
    x, block = codes(1, 8, 6, 7), torch.compiler.nested_compile_region(lambda y: SECOND(FIRST(y)))
    compiled = torch.compile(lambda y: block(block(y)), backend=backend, fullgraph=True)
    flat = torch.compile(lambda y: SECOND(FIRST(SECOND(FIRST(y)))), backend=backend)
    assert torch.equal(compiled(x), flat(x))
    assert (programs_run(compiled, x), programs_run(flat, x)) == (0, 1)


@pytest.mark.parametrize("size", [1, 3])
def test_weights_are_checked_unless_frozen_and_freezing_again_sees_them(size):
    net, x = nn.Sequential(Conv(8, 32, size), Conv(32, 8, size)), codes(1, 8, 24, 24)

    def frozen():
        torch.compiler.reset()
        with torch._inductor.config.patch(freezing=True):
            return torch.compile(net, backend=backend)(x)

    before = frozen()
    compiled = torch.compile(net, backend=backend)
    torch.compiler.reset()
    assert torch.equal(compiled(x), before)
    net[1].weight.data[3].neg_()
    after = compiled(x)
    assert not torch.equal(after, before)
    assert torch.equal(frozen(), after)
    assert_as_its_layers(after, net, x)


def test_frozen_weights_are_not_read_again():
    net, x = Conv(), codes(1, 8, 24, 24)
    compiled = torch.compile(net, backend=backend)
    with torch._inductor.config.patch(freezing=True):
        before = compiled(x)
    net.weight.data.zero_()
    assert torch.equal(compiled(x), before)


def test_models_that_share_compiled_code_keep_their_own_weights():
    nets, x = [Conv() for _ in range(3)], codes(1, 8, 24, 24)
    compiled = [torch.compile(net, backend=backend) for net in nets]
    results = [each(x) for each in compiled * 2]
    for net, result in zip(nets * 2, results, strict=True):
        assert_as_its_layers(result, net, x)


@pytest.mark.usefixtures("three_threads")
def test_concurrent_calls_of_many_sizes_on_one_frozen_program():
    images = [codes(2, 8, 40 + i % 12, 64) for i in range(60)]
    free = {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}
    program = torch.export.export(Net(), (images[0],), dynamic_shapes=(free,))
    frozen, layers = fuse(program, freeze=True).module(), fuse(program).module()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(frozen, images, timeout=120))
    torch.testing.assert_close(results, list(map(layers, images)), rtol=0, atol=0)


def test_a_frozen_export_drops_the_tensors_that_were_folded():
    x, model = torch.rand(2, 3, 8, 8), nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    quantized = qops.quantize(model, [x], dynamic_shapes=False)
    frozen = fuse(torch.export.export(quantized, (x,)), freeze=True)
    assert [*frozen.state_dict, *frozen.constants] == ["qops_program"]
    assert torch.equal(frozen.module()(x), quantized(x))


def test_a_frozen_export_holds_each_weight_once_and_frees_its_program(monkeypatch):
    net, x = Net(), codes(2, 8, 20, 18)
    free = {2: 2 * torch.export.Dim("half", min=8, max=99), 3: torch.export.Dim.AUTO}
    frozen = fuse(torch.export.export(net, (x,), dynamic_shapes=(free,)), freeze=True)
    assert fused_ops(frozen.graph) == {"program": 1}
    assert not frozen.state_dict
    torch.export.save(frozen, file := io.BytesIO())
    file.seek(0)
    loaded, other = torch.export.load(file), codes(2, 8, 32, 25)
    assert_as_its_layers(loaded.module()(other), net, other)

    (address,) = [blob.data_ptr() for blob in loaded.constants.values()]
    forgotten, forget = [], library.load().qops_torch_forget
    monkeypatch.setattr(
        library.load(), "qops_torch_forget", lambda p: (forget(p), forgotten.append(p.value))
    )
    del loaded
    gc.collect()
    assert address in forgotten


def test_a_profile_names_each_layer_by_its_module():
    net, x = nn.Sequential(Net()), codes(2, 8, 21, 18)
    compiled = torch.compile(net, backend=backend)
    names = [("0.stem", "conv2d"), ("0.branch", "conv2d"), ("0.down", "conv2d"), ("0", "upsample")]
    for model in (compiled, fuse(torch.export.export(net, (x,)), freeze=True).module()):
        profile = inductor_patterns.profile(model, x)
        assert [(layer.module, layer.op) for layer in profile.layers[:4]] == names
        assert 0 < sum(layer.seconds for layer in profile.layers) < profile.seconds
        assert str(profile).splitlines()[1].split()[:2] == ["0.branch", "qops.conv2d"]
        with torch.profiler.profile() as events:
            model(x)
        nested = {(e.cpu_parent.name, e.name) for e in events.events() if e.cpu_parent}
        assert {(module, f"qops::{op}") for module, op in names} <= nested
    assert "No layer ran" in str(inductor_patterns.profile(net, x))


def test_a_profile_names_the_kernel_that_took_a_layer_longest(monkeypatch):
    bands = [("short_sums", 3.0), ("winograd", 2.0), ("", 9.0), ("winograd", 2.0), ("tiles", 1.0)]
    timed = [("conv2d", "body", *band) for band in bands]
    monkeypatch.setattr(library, "timing", lambda: contextlib.nullcontext(timed))
    (layer,) = inductor_patterns.profile(lambda: None).layers
    assert (layer.kernel, layer.seconds) == ("winograd", 17.0)
