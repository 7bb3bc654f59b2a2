"""What the partitioner takes and leaves, and the graphs around its ops."""

import platform

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge
from torch import nn

import inductor_patterns
import partition
import qops
from partition import (
    Conv2dConfig,
    Declined,
    GemmConfig,
    PixelShuffleConfig,
    QopsPartitioner,
    UpsampleConfig,
    default_configs,
    neighbours,
)
from qops import FLOAT
from tests import contract
from tests.inductor_patterns.harness import OUT, codes, decomposed, dq, q
from tests.inductor_patterns.test_regions import Net
from tests.partition.cases import conv, floats, linear, weight
from tests.partition.harness import ROUTES, export, lower

pytestmark = pytest.mark.slow

NCHW, NHWC = torch.contiguous_format, torch.channels_last


def shuffle(x):
    return q(F.pixel_shuffle(dq(x), 2))


def assert_all_exact(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        contract.assert_exact(result, wanted, FLOAT)


def assert_reasons(report, *expected):
    assert [entry.op for entry in report.skipped] == [op for op, _ in expected], report
    for entry, (_, reason) in zip(report.skipped, expected, strict=True):
        assert reason in entry.reason


def test_what_is_refused_has_a_reason_and_still_runs():
    general, filters = conv(8, 3), floats(4, 8, 1, 1)

    def function(x, scale, zero_point):
        run_time = decomposed.dequantize_per_tensor(x, scale, zero_point, -128, 127, torch.int8)
        return (
            q(general(dq(x))),
            F.conv2d(dq(x), filters),
            F.interpolate(run_time, scale_factor=2),
            F.max_pool2d(dq(x), 2),
        )

    inputs = codes(1, 8, 4, 6), floats(1).double() + 1, torch.tensor([3])
    pte, report = lower(export(function, *inputs), configs=[Conv2dConfig(), UpsampleConfig()])
    assert not pte.ops
    assert_reasons(
        report,
        ("convolution", "general convolutions are left to XNNPACK"),
        ("convolution", "its weight is not quantized"),
        ("upsample_nearest2d", "computed at run time"),
        ("max_pool2d_with_indices", "no config takes it"),
    )
    first, *rest = pte(*inputs)
    contract.assert_within_step(first, general(dq(inputs[0])), OUT)
    torch.testing.assert_close(rest, list(function(*inputs)[1:]))


class NearestOnly(UpsampleConfig):
    def check(self, **arguments):
        if arguments["resize"].mode != "nearest":
            raise Declined("only nearest is wanted")


@pytest.mark.parametrize("route", ["alone", "decomposed"])
@pytest.mark.long(but=["alone"])
def test_a_user_s_configs_decide(route):
    general = conv(8, 3)

    def function(x):
        resized = (F.interpolate(dq(x), scale_factor=2, mode=m) for m in ("nearest", "bilinear"))
        return q(general(dq(x))), *resized, shuffle(x)

    x = codes(1, 8, 4, 6)
    pte, report = lower(export(function, x), route, [NearestOnly(), Conv2dConfig(general=True)])
    assert pte.ops == {"upsample": 1, "conv2d": 1}
    assert_reasons(
        report, ("upsample_bilinear2d", "only nearest is wanted"), ("pixel_shuffle", "no config")
    )
    first, *rest = pte(x)
    contract.assert_within_step(first, general(dq(x)), OUT)
    torch.testing.assert_close(rest, list(function(x)[1:]))


@pytest.mark.parametrize(
    ("target", "ops", "backends"),
    [
        ("x86_64", {"pointwise": 1, "conv2d": 2, "upsample": 1, "gemm": 1}, {"QopsBackend": 1}),
        # The check of the input is a delegate call of its own.
        ("arm64", {"upsample": 1}, {"QopsBackend": 2, "XnnpackBackend": 2}),
    ],
)
@pytest.mark.long
@torch.no_grad()
def test_the_target_decides(target, ops, backends):
    layers = nn.Conv2d(3, 8, 3), nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 1), nn.Linear(8, 4)
    model, x = nn.Sequential(*layers).eval(), torch.rand(1, 3, 6, 6)
    program = torch.export.export(qops.quantize(model, [x]), (x,))
    pte, report = lower(program, "before xnnpack", target=target)
    assert pte.ops == ops
    assert pte.backends == backends
    assert all("for this target" in entry.reason for entry in report.skipped)
    assert bool(report.skipped) == (target == "arm64")
    assert "checked" not in str(report)
    assert partition.check(pte.data, model, x) > 30


@pytest.mark.parametrize(("machine", "target"), [("AMD64", "x86_64"), ("riscv64", "arm64")])
def test_the_default_target_is_this_machine(monkeypatch, machine, target):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert list(map(type, default_configs())) == list(map(type, default_configs(target)))


@torch.no_grad()
class NoShuffles(partition.Conv2dConfig):
    def check(self, **arguments):
        if arguments["shuffle"] > 1:
            raise partition.Declined("it is transposed")


@pytest.mark.long
def test_a_layer_that_is_left_keeps_its_quantize():
    layers = nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 8, 2, 2), nn.ReLU(), nn.Conv2d(8, 4, 3)
    model, x = nn.Sequential(*layers).eval(), torch.rand(1, 3, 8, 8)
    program = torch.export.export(qops.quantize(model, [x]), (x,))
    configs = [partition.PointwiseConfig(), NoShuffles(general=True)]
    pte, report = lower(program, "before xnnpack", configs)
    assert pte.backends == {"QopsBackend": 2, "XnnpackBackend": 1}
    assert [entry.replaces for entry in report.fused].count(("quantize_per_tensor",)) == 1
    assert partition.check(pte.data, model, x) > 30


@pytest.mark.parametrize(
    ("route", "layout"),
    [("before xnnpack", NCHW), ("before xnnpack", NHWC), ("decomposed", NCHW)],
    ids=str,
)
@pytest.mark.long(but=["decomposed-*"])
def test_views_stay_inside_a_region(route, layout):
    net, x = Net(), codes(2, 8, 21, 18).contiguous(memory_format=layout)
    program = torch.export.export(net, (x,))
    pte, report = lower(program, route)
    assert not report.skipped
    assert pte.backends == {"QopsBackend": 1}
    assert not pte.kernels
    torch.testing.assert_close(
        pte(x), list(inductor_patterns.fuse(program).module()(x)), rtol=0, atol=0
    )


def test_the_other_partitioners_are_found_or_it_says_so(monkeypatch):
    class Watcher(QopsPartitioner):
        def transform_for_pre_decomposition(self, program):
            seen.append(neighbours.partitioners_being_asked())
            return super().transform_for_pre_decomposition(program)

    seen, program = [], export(shuffle, codes(1, 8, 4, 6))
    ROUTES["before xnnpack"](program, Watcher())
    assert [type(each).__name__ for each in seen[0]] == ["Watcher", "XnnpackPartitioner"]
    for name in ("_FUNCTION", "_VARIABLE"):
        with monkeypatch.context() as patch:
            patch.setattr(neighbours, name, "renamed")
            with pytest.raises(RuntimeError, match="does not support this ExecuTorch"):
                lower(program)


def test_bad_lists_of_configs():
    with pytest.raises(ValueError, match="target must be 'x86_64' or 'arm64', got 'phone'"):
        QopsPartitioner(target="phone")
    with pytest.raises(ValueError, match="one or the other"):
        QopsPartitioner([GemmConfig()], target="arm64")
    with pytest.raises(RuntimeError, match=r"same target_name: upsample\.default"):
        QopsPartitioner([UpsampleConfig(), NearestOnly()])
    with pytest.raises(TypeError, match="instances of qops's configs"):
        QopsPartitioner([GemmConfig])


def test_a_node_is_never_tagged_twice():
    class Greedy(PixelShuffleConfig):
        def get_partition(self, node, ep):
            return [node, *(user for user in node.users if user.op == "call_function")]

    fused = inductor_patterns.fuse(export(lambda x: shuffle(shuffle(x)), codes(1, 16, 2, 3)))
    program = to_edge(fused).exported_program()
    with pytest.raises(RuntimeError, match=r"pixel_shuffle.* is claimed by two partitions"):
        QopsPartitioner([Greedy()]).partition(program)
    assert len(QopsPartitioner().partition(program).partition_tags) == 1
    with pytest.raises(RuntimeError, match=r"pixel_shuffle.* is claimed by two partitions"):
        QopsPartitioner().partition(program)


def test_xnnpack_still_gets_its_ops_whole():
    matrix, slopes = floats(5, 12), floats(2)

    def function(x):
        return F.prelu(F.linear(dq(shuffle(x)), matrix), slopes)

    x = codes(1, 8, 4, 6)
    pte, _ = lower(export(function, x), "before xnnpack")
    assert pte.backends == {"QopsBackend": 1, "XnnpackBackend": 1}
    assert pte.kernels <= {"dequantize_per_tensor"}
    torch.testing.assert_close(pte(x), [function(x)], rtol=1e-4, atol=1e-4)


def test_each_reader_keeps_its_layout_and_its_values():
    def function(x):
        both, written = shuffle(x), shuffle(x)
        copy = written.clone(memory_format=torch.contiguous_format).add_(1)
        changed = both.clone(memory_format=torch.channels_last)
        return both, changed, copy, q(F.pixel_unshuffle(dq(written), 2))

    x = codes(1, 8, 4, 6) // 2
    pte, _ = lower(export(function, x))
    assert pte.ops == {"pixel_shuffle": 2, "pixel_unshuffle": 1}
    assert_all_exact(pte(x), function(x))


@pytest.mark.parametrize("route", ["alone", "decomposed"])
def test_second_readers(route):
    def function(x):
        values = dq(x)
        shuffled = F.pixel_shuffle(dq(x), 2)
        return q(F.pixel_shuffle(values, 2)), values, q(shuffled), shuffled

    x = codes(1, 8, 4, 6)
    pte, report = lower(export(function, x), route)
    # `to_backend` may not change the graph, so it cannot give each reader a dq of its own.
    refused = [("pixel_shuffle", "has another reader")] if route == "decomposed" else []
    assert pte.ops == {"pixel_shuffle": 2 - len(refused)}
    assert_reasons(report, *refused)
    assert_all_exact(pte(x), function(x))


def test_a_copy_that_decides_which_pixels_are_read_is_not_dropped():
    def function(x):
        wide = dq(x).clone(memory_format=torch.channels_last)
        return F.interpolate(wide, scale_factor=(1.4, 1))

    x = codes(1, 8, 2, 130)
    pte, _ = lower(export(function, x), "decomposed")
    assert pte.ops == {"pointwise": 1, "upsample": 1}
    assert_all_exact(pte(x), [function(x)])


def test_look_alikes_are_left_alone():
    order = torch.tensor([0, 0, 1, 2, 2, 3, 3, 3])

    def function(x):
        swapped = dq(x).view(1, 2, 2, 2, 4, 4).permute(0, 1, 4, 3, 5, 2).reshape(1, 2, 8, 8)
        blurred = F.interpolate(dq(x), scale_factor=2, mode="bilinear", antialias=True)
        return q(swapped), q(dq(x)[:, :, order[:, None], order]), blurred

    x = codes(1, 8, 4, 4)
    pte, _ = lower(export(function, x), "decomposed")
    assert not pte.ops
    torch.testing.assert_close(pte(x), list(function(x)), rtol=0, atol=1e-4)


def test_operands_that_are_shared_passed_in_or_of_other_ranks():
    shared, constant, matrix = linear(8), codes(3, 8), weight(5, 8)

    def values(rows, batch, other, bias):
        return (
            shared(dq(rows)),
            shared(dq(batch)),
            shared(dq(rows[0])),
            shared(dq(constant)),
            dq(batch, 0.01) @ dq(other, 0.01),
            F.linear(dq(rows), matrix(), bias),
            F.pixel_shuffle(dq(batch), 2),
        )

    inputs = codes(7, 8), codes(2, 3, 4, 5, 8), codes(3, 1, 8, 6), floats(5)
    pte, report = lower(export(lambda *each: [q(v) for v in values(*each)], *inputs))
    assert pte.ops == {"gemm": 6, "pixel_shuffle": 1}, report
    for result, expected in zip(pte(*inputs), values(*inputs), strict=True):
        contract.assert_within_step(result, expected, OUT)


def test_a_buffer_that_changes_is_not_frozen_into_the_blob():
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bias", torch.zeros(5))
            self.matrix = weight(5, 8)

        def forward(self, x):
            result = F.linear(dq(x), self.matrix(), self.bias)
            self.bias.add_(1)
            return result

    model, x = Stateful(), codes(3, 8)
    pte, _ = lower(torch.export.export(model, (x,)))
    assert pte.ops == {"gemm": 1}
    # ExecuTorch does not store a changing buffer's first value, so only the step is known.
    (first,), (second,) = pte(x), pte(x)
    torch.testing.assert_close(second - first, torch.ones(3, 5), rtol=0, atol=1e-4)


@pytest.mark.long
def test_branches_of_control_flow_still_run():
    def function(x, flag):
        return torch.cond(flag, shuffle, lambda x: q(-F.pixel_shuffle(dq(x), 2)), (shuffle(x),))

    x = codes(1, 16, 2, 3)
    pte, _ = lower(export(function, x, torch.tensor(True)))
    assert pte.ops == {"pixel_shuffle": 1}
    assert_all_exact(pte(x, torch.tensor(True)), [shuffle(shuffle(x))])
    assert_all_exact(pte(x, torch.tensor(False)), [q(-F.pixel_shuffle(dq(shuffle(x)), 2))])


def test_a_convolution_of_wide_codes_is_not_left_to_xnnpack():
    layer, x = conv(4, 3), codes(1, 8, 4, 6, dtype=torch.int16)
    program = export(lambda x: q(layer(dq(x, 2e-4))), x)
    pte, _ = lower(program, configs=[Conv2dConfig()])
    assert pte.ops == {"conv2d": 1}
    contract.assert_within_step(pte(x)[0], layer(dq(x, 2e-4)), OUT)
