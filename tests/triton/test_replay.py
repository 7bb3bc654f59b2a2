"""A repeated call skips the launchers' Python, and must still launch what they would."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

import qops
import qops.triton as kernels
from qops import FLOAT, Epilogue, QParams, QTensor
from qops.ops import replay
from qops.spec.kernels import Window
from qops.spec.tuning import autotuning
from qops.spec.values import NO_EPILOGUE
from qops.triton import tuning
from qops.triton.launch import INTERPRETED
from tests.triton.calls import HWOI, INT8, NHWC, RESULT, Tensors

pytestmark = pytest.mark.oldest


def conv(t):
    x, weight = t.operand(INT8, (1, 16, 3, 4), NHWC), t.weight(8, (8, 16, 1, 2), HWOI)
    bias, epilogue = t.tensor(torch.float32, [8]), t.epilogue((1, 8, 5, 5), NHWC, 8)
    return lambda: qops.conv2d(x, weight, bias, padding=1, epilogue=epilogue, out=RESULT)


def cat(t):
    parts = [t.operand(INT8, (2, 3, 5)), t.operand(RESULT, (2, 4, 5))]
    return lambda: qops.cat(parts, 1, out=RESULT)


def dynamic_gemm(t):
    x, weight = t.tensor(torch.float32, (3, 20)), t.weight(9, (9, 20))
    return lambda: qops.dynamic_gemm(x, weight, out=FLOAT)


def shuffle(t):
    x = t.operand(INT8, (1, 4, 3, 5))
    return lambda: qops.pixel_shuffle(x, 2, out=RESULT)


@pytest.mark.parametrize("make", [conv, cat, dynamic_gemm])
def test_a_replayed_call_reads_its_own_tensors(triton_device, make, launched):
    t = Tensors(triton_device)
    first, second = make(t), make(t)
    other = first()
    launched.clear()
    replayed = second()
    assert not launched
    replay.forget()
    expected = second()
    assert launched
    assert torch.equal(replayed, expected)
    assert replayed.stride() == expected.stride()
    assert not torch.equal(replayed, other)


def test_each_alignment_has_its_own_record(triton_device, launched):
    t = Tensors(triton_device)
    memory, weight = t.tensor(torch.int8, [100]), QTensor(t.tensor(torch.int8, (2, 16)), INT8)
    for start in (0, 1, 16, 17, 0):
        x = memory[start : start + 64].view(4, 16)
        result = qops.gemm(
            QTensor(x, QParams(1.0)), replace(weight, qparams=QParams(1.0)), out=FLOAT
        )
        assert torch.equal(result.double(), x.double() @ weight.data.double().T)
    assert len(launched) == 2


def test_arguments_that_shared_memory_once_are_told_apart(triton_device, launched):
    x, y = (Tensors(triton_device).tensor(torch.float32, [40]) * k for k in (1, 2))
    for residual in (x, y, x, y):
        result = qops.pointwise(
            QTensor(x), epilogue=Epilogue(residual=QTensor(residual)), out=FLOAT
        )
        assert torch.equal(result, x + residual)
    assert len(launched) == 2


def test_parts_of_one_buffer_share_a_record_if_they_lie_as_far_apart(triton_device, launched):
    rows = Tensors(triton_device).tensor(torch.float32, [3, 40])
    for i, j in ((0, 1), (1, 2), (2, 0), (1, 1)):
        result = qops.pointwise(QTensor(rows[i]), QTensor(rows[j]), out=FLOAT)
        assert torch.equal(result, rows[i] * rows[j])
    assert len(launched) == 3


def test_a_call_through_a_copy_is_not_replayed(triton_device):
    t = Tensors(triton_device)
    for _ in range(2):
        x = t.operand(INT8, (2, 3, 4, 2, 2), (1, 0, 2, 3, 4))
        assert torch.equal(qops.pixel_shuffle(x, 2, out=INT8), torch.pixel_shuffle(x.data, 2))


def test_a_record_keeps_no_tensor_alive(triton_device):
    x = Tensors(triton_device).operand(INT8, (1, 4, 3, 5))
    result = qops.pixel_shuffle(x, 2, out=RESULT)
    memories = [weakref.ref(tensor.untyped_storage()) for tensor in (x.data, result)]
    del x, result
    gc.collect()
    assert replay._plans
    assert [memory() for memory in memories] == [None, None]


def test_a_search_follows_a_plain_call_and_is_not_replayed(triton_device, launched, monkeypatch):
    call, timed = shuffle(Tensors(triton_device)), []
    monkeypatch.setitem(tuning.TIMERS, triton_device, lambda _: timed.append(1) or -len(timed))
    expected = call()
    with autotuning():
        results = [call(), call()]
    assert timed
    assert len(launched) == 2
    assert all(torch.equal(result, expected) for result in results)


def test_threads_share_a_record(triton_device):
    t = Tensors(triton_device)
    calls = [shuffle(t) for _ in range(4)]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call(), calls * 2))
    assert all(map(torch.equal, results, expected * 2))


@pytest.mark.cuda
@pytest.mark.skipif(INTERPRETED or not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("make", [conv, dynamic_gemm])
def test_a_replay_runs_on_the_stream_that_a_cuda_graph_captures(make):
    call, graph = make(Tensors("cuda")), torch.cuda.CUDAGraph()
    expected = call()
    with torch.cuda.graph(graph):
        result = call()
    result.zero_()
    graph.replay()
    assert torch.equal(result, expected)


@pytest.fixture
def driver(monkeypatch):
    """In place of a GPU, notes the grid, the stream and the arguments that Triton launches with."""

    def launcher(*given):
        addresses = [v.data_ptr() if torch.is_tensor(v) else v for v in tree_leaves(given[9:])]
        stub.launches.append((given[:4], addresses))
        stub.hooks.append(given[7])

    stub = SimpleNamespace(
        launches=[],
        hooks=[],
        stream=0,
        get_current_device=lambda: "stub",
        get_current_stream=lambda _: stub.stream,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda *_: launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 2**17},
            load_binary=lambda *_: (None, 1, 0, 0, 1024),
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", stub)
    return stub


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
def test_a_compiled_kernel_is_given_what_its_launcher_would_give(driver):
    t = Tensors("cpu")

    def tensors():
        return [t.tensor(torch.int8, (1, 32, 3, 4), NHWC), t.tensor(torch.int8, (16, 16, 1, 1))]

    def convolve(image, weight, out):
        operands = QTensor(image[:, 16:], INT8), QTensor(weight, QParams(0.1)), None
        window = Window((1, 1), (1, 1), (0, 0), (1, 1))
        kernels.conv2d(*operands, window, 1, 1, NO_EPILOGUE, QTensor(out, RESULT))
        return out

    first, second = tensors(), tensors()
    _, repeat = kernels.record(
        lambda: convolve(*first, t.place((1, 16, 3, 4), NHWC, torch.int8)), first
    )
    driver.stream = 7
    convolve(*second, result := repeat(second))
    # Each call sums its weights first.
    _, (place, given), (expected_place, expected) = driver.launches[1::2]
    assert place == expected_place == (1, 1, 1, 7)
    addresses = second[0].data_ptr() + 16, second[1].data_ptr(), result.data_ptr()
    assert all(address in given for address in addresses)
    # Only the scratch may differ.
    assert sum(a != b for a, b in zip(given, expected, strict=True)) <= 2


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
def test_a_profilers_hook_is_told_of_a_repeated_launch(driver):
    t, hooks = Tensors("cpu"), triton.knobs.runtime.launch_enter_hook
    x = t.operand(INT8, (1, 4, 3, 5))

    def move():
        kernels.pixel_shuffle(x, 2, out := t.operand(RESULT, (1, 1, 6, 10)))
        return out.data

    _, repeat = kernels.record(move, [x.data])
    repeat([x.data])
    hooks.add(print)
    try:
        repeat([x.data])
    finally:
        hooks.remove(print)
    assert driver.hooks[1:] == [None, hooks]
