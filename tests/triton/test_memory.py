"""Kernels stay inside their tensors, wherever those lie. tests/ops checks the values themselves."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from qops.triton.launch import INTERPRETED
from tests.triton.calls import (
    CALLS,
    NHWC,
    SINGLE_ELEMENTS,
    Guarded,
    Tensors,
    dense_strides,
    guarded_result,
    pool,
    run,
)

pytestmark = pytest.mark.usefixtures("in_pairs")

ON_CODES = [name for name in CALLS if not name.startswith("float")]


class Spread(Tensors):
    """Codes whose `axis` reaches past 2**31 in steps that fit int32. Few pages are touched.

    An axis of two takes one step, which does not fit.
    """

    def __init__(self, device, axis):
        super().__init__(device)
        self.axis = axis

    def place(self, shape, order, dtype):
        strides = dense_strides(shape, order)
        if dtype.itemsize == 1 and len(shape) > max(1, self.axis):
            strides[self.axis] = (2**27 // (shape[self.axis] - 1 or 1) + 1024) * 16
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)


@pytest.fixture
def checked_addresses(monkeypatch):
    """In the interpreter, fails on any access outside the arguments, even one that goes unused."""
    spans = []
    convert = interpreter._implicit_cvt

    def record(argument):
        if isinstance(argument, torch.Tensor):
            last = sum((n - 1) * s for n, s in zip(argument.shape, argument.stride(), strict=True))
            start = argument.data_ptr()
            spans.append((start, start + (last + 1) * argument.element_size()))
        return convert(argument)

    def checking(access, mask_position):
        def checked(builder, pointers, *rest):
            first = pointers.data[rest[mask_position].data.astype(bool)]
            end = first + pointers.get_element_ty().primitive_bitwidth // 8
            assert np.any([(a <= first) & (end <= b) for a, b in spans], 0).all(), "out of bounds"
            return access(builder, pointers, *rest)

        return checked

    builder = interpreter.InterpreterBuilder
    monkeypatch.setattr(interpreter, "_implicit_cvt", record)
    monkeypatch.setattr(builder, "create_masked_load", checking(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", checking(builder.create_masked_store, 1))


def assert_same(actual, expected):
    if not INTERPRETED and actual.is_floating_point():
        # Alignment decides which thread holds which term, and so the order of a float sum.
        torch.testing.assert_close(actual, expected, atol=0, rtol=8 * torch.finfo(actual.dtype).eps)
    else:
        assert torch.equal(actual, expected)


def chooses_by_alignment(name):
    def launches(shift):
        with mock.patch.object(interpreter.InterpretedFunction, "run") as start:
            run((CALLS | SINGLE_ELEMENTS)[name], Guarded("cpu", 0, shift))
        arguments = tree_leaves([call.args for call in start.call_args_list])
        return [repr(value) for value in arguments if not torch.is_tensor(value)]

    return launches(0) != launches(1)


@pytest.mark.usefixtures("checked_addresses")
@pytest.mark.parametrize("name", CALLS | SINGLE_ELEMENTS)
def test_guard_bands_are_neither_written_nor_used(triton_device, name, force_wide):
    expected = guarded_result(name, triton_device)
    if INTERPRETED and not name.startswith("float") and not chooses_by_alignment(name):
        return  # Each address has been checked, and the next test runs codes with 64-bit offsets.
    # Other bands, another alignment and 64-bit offsets: none may change the result.
    force_wide()
    assert_same(guarded_result(name, triton_device, fill=0x5A, shift=1), expected)


@pytest.mark.usefixtures("checked_addresses")
@pytest.mark.parametrize(
    ("turn", "name"),
    # Each takes up to 9 GB of a GPU, so under `--dist loadgroup` at most three run at once.
    [
        pytest.param(turn, name, marks=pytest.mark.xdist_group(f"gigabytes{turn % 3}"))
        for turn, name in enumerate(ON_CODES)
    ],
)
def test_elements_more_than_2_to_the_31_apart(triton_device, turn, name):
    if triton_device == "cpu" and not INTERPRETED:
        pytest.skip("the simulator keeps 16 bytes for each that a tensor spans")
    spread = run(CALLS[name], Spread(triton_device, turn % 3))
    assert_same(spread, guarded_result(name, triton_device))
    # Other test processes need these gigabytes.
    del spread
    torch.cuda.empty_cache()


@pytest.mark.usefixtures("checked_addresses")
@pytest.mark.xdist_group("gigabytes0")
def test_a_stride_past_2_to_the_31_with_a_compiled_factor(triton_device):
    if triton_device == "cpu" and not INTERPRETED:
        pytest.skip("the simulator keeps 16 bytes for each that a tensor spans")
    call = pool("max", (2, 24, 5, 7), NHWC)
    assert_same(run(call, Spread(triton_device, 0)), run(call, Tensors(triton_device)))


@pytest.mark.cuda
@pytest.mark.skipif(INTERPRETED or not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CALLS)
def test_a_cuda_graph_sees_new_data_and_weights(name):
    function, arguments = CALLS[name](Tensors("cuda"))
    function(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(*arguments)
    for argument in arguments:
        if hasattr(argument, "qparams"):
            argument.data.copy_(argument.data.flip(0, -1))
    graph.replay()
    replayed = arguments[-1].data.clone()
    function(*arguments)
    assert torch.equal(replayed, arguments[-1].data)
