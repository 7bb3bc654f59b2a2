"""What the partitioner takes and leaves, and the graphs around its ops."""

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge

import inductor_patterns
from partition import (
    Conv2dConfig,
    Declined,
    GemmConfig,
    PixelShuffleConfig,
    QopsPartitioner,
    UpsampleConfig,
)
from qops import FLOAT
from tests import contract
from tests.inductor_patterns.harness import OUT, codes, decomposed, dq, q
from tests.partition.cases import conv, floats, linear, weight
from tests.partition.harness import export, lower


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

    def function(x, seven, scale, zero_point):
        run_time = decomposed.dequantize_per_tensor(x, scale, zero_point, -128, 127, torch.int8)
        return (
            q(general(dq(x))),
            F.conv2d(dq(x), filters),
            F.interpolate(run_time, scale_factor=2),
            F.pixel_shuffle(dq(seven), 2),
            F.max_pool2d(dq(x), 2),
        )

    inputs = (
        codes(1, 8, 4, 6),
        codes(1, 1, 1, 2, 4, 2, 3),
        floats(1).double() + 1,
        torch.tensor([3]),
    )
    pte, report = lower(export(function, *inputs))
    assert not pte.ops
    assert_reasons(
        report,
        ("convolution", "general convolutions are left to XNNPACK"),
        ("convolution", "its weight is not quantized"),
        ("upsample_nearest2d", "computed at run time"),
        ("pixel_shuffle", "more than 6 dimensions"),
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


def test_bad_lists_of_configs():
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
    assert len(QopsPartitioner().partition(program).partition_tags) == 2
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

    pte, report = lower(export(function, codes(1, 8, 2, 130)), "decomposed")
    assert not pte.ops
    assert_reasons(report, ("upsample", "changes layout inside the chain"))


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


def test_branches_of_control_flow_still_run():
    def function(x, flag):
        return torch.cond(flag, shuffle, lambda x: q(-F.pixel_shuffle(dq(x), 2)), (shuffle(x),))

    x = codes(1, 16, 2, 3)
    pte, _ = lower(export(function, x, torch.tensor(True)))
    assert pte.ops == {"pixel_shuffle": 1}
    assert_all_exact(pte(x, torch.tensor(True)), [shuffle(shuffle(x))])
    assert_all_exact(pte(x, torch.tensor(False)), [q(-F.pixel_shuffle(dq(shuffle(x)), 2))])
