"""A repeated call finds its program again, and must still depend on everything that it is given."""

import re
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import qops
from qops import FLOAT, Epilogue, QParams, QTensor
from qops.native import library
from qops.ops import direct
from qops.ops.shuffle import PIXEL_SHUFFLE
from tests import contract

pytestmark = [pytest.mark.native, pytest.mark.oldest]

OUT = QParams(0.2, 1)


def _codes(*shape, scale=0.05, dtype=torch.int8):
    return QTensor(torch.randint(0, 128, shape, dtype=dtype), QParams(scale, 3, dtype))


def _check_conv():
    x, residual, bias = _codes(1, 4, 9, 9), _codes(1, 6, 7, 7), torch.randn(6)
    weight = _codes(6, 4, 3, 3, scale=torch.rand(6) / 1000)
    epilogue = Epilogue("prelu", residual, slope=torch.rand(6))
    result = qops.conv2d(x, weight, bias, epilogue=epilogue, out=OUT)
    values = F.conv2d(contract.dequantize(x), contract.dequantize(weight), bias)
    contract.assert_within_step(result, contract.apply_epilogue(values, epilogue), OUT)


def _check_cat():
    parts = [_codes(2, 3, 5), _codes(2, 4, 5)]
    expected = torch.cat([contract.dequantize(part) for part in parts], 1)
    contract.assert_exact(qops.cat(parts, 1, out=OUT), expected, OUT)


@pytest.mark.parametrize("check", [_check_conv, _check_cat])
def test_repeated_call_reads_its_own_tensors(check):
    for _ in range(3):
        check()


def test_calls_that_differ_in_one_thing_share_no_plan():
    base = _codes(2, 4, 6, 6)
    variants = [
        base,
        _codes(2, 4, 6, 6, scale=0.07),
        _codes(2, 4, 6, 6, dtype=torch.uint8),
        base.with_data(base.data.transpose(2, 3)),
        base.with_data(base.data[:1]),
        base.with_data(base.data[1:]),
    ]
    for x in variants * 2:
        result = qops.pixel_shuffle(x, 2, out=OUT)
        contract.assert_exact(result, F.pixel_shuffle(contract.dequantize(x), 2), OUT)


def test_arguments_that_overlapped_once_are_told_apart():
    x, y = _codes(40), _codes(40)
    for residual in (x, y, x):
        result = qops.pointwise(x, epilogue=Epilogue(residual=residual), out=FLOAT)
        expected = contract.dequantize(x) + contract.dequantize(residual)
        contract.assert_within_step(result, expected, FLOAT)


def test_call_through_a_temporary():
    for _ in range(3):
        x = _codes(3, 2, 4, 5, 5)
        x = x.with_data(x.data.transpose(0, 1))
        result = qops.pixel_shuffle(x, 2, out=OUT)
        contract.assert_exact(result, F.pixel_shuffle(contract.dequantize(x), 2), OUT)


def _shuffle(data):
    return qops.pixel_shuffle(QTensor(data, QParams(0.05, 3)), 2, out=OUT)


def _warm_shuffle():
    x = _codes(1, 4, 3, 3)
    for _ in range(2):
        expected = qops.pixel_shuffle(x, 2, out=OUT)
    return x, expected


def test_repeated_call_runs_no_python():
    x, expected = _warm_shuffle()
    arguments, called = PIXEL_SHUFFLE.pack([x, 2, OUT, None]), []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    result = PIXEL_SHUFFLE.overload(*arguments)
    sys.setprofile(None)
    assert called == ["__call__"]
    assert torch.equal(result, expected)


def test_only_a_call_that_repeats_goes_by_its_blob(monkeypatch):
    x, blobs, run = _codes(1, 4, 3, 3), [], direct.CALL
    monkeypatch.setattr(direct, "CALL", lambda *given: blobs.append(given[0]) or run(*given))
    for scale in (*(0.123 + i / 1000 for i in range(600)), *[0.0987] * 5):
        out = QParams(scale)
        result = qops.pixel_shuffle(x, 2, out=out)
        contract.assert_exact(result, F.pixel_shuffle(contract.dequantize(x), 2), out)
    assert len(blobs) == 3


def test_the_op_itself_names_a_bad_argument():
    x, _ = _warm_shuffle()
    for values, message in [
        ([x, 3, OUT, None], "^factor"),
        ([x, 2, QParams(-1.0), None], "^out has a bad scale"),
        ([QTensor(x.data.half(), QParams(1.0, 0, torch.half)), 2, OUT, None], "^x has an unsup"),
        ([x, 2, OUT, torch.channels_last_3d], "^memory_format"),
    ]:
        with pytest.raises(ValueError, match=message):
            PIXEL_SHUFFLE.overload(*PIXEL_SHUFFLE.pack(values))


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_modes_see_every_call(base):
    x, expected = _warm_shuffle()
    seen = []

    def note(_, function, __, arguments=(), keywords=None):
        seen.append(function)
        return function(*arguments, **keywords or {})

    hook = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
    with type("Mode", (base,), {hook: note})():
        results = [qops.pixel_shuffle(x, 2, out=OUT) for _ in range(3)]
    assert seen.count(PIXEL_SHUFFLE.overload) == 3
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize(
    "trace",
    [
        lambda function, x: torch.jit.trace(function, x).graph,
        lambda function, x: make_fx(function)(x).graph,
        lambda function, x: make_fx(function, tracing_mode="symbolic")(x).graph,
    ],
    ids=["jit", "make_fx", "symbolic"],
)
def test_tracers_see_a_repeated_call(trace):
    x, _ = _warm_shuffle()
    assert re.search(r"qops\W+pixel_shuffle", str(trace(_shuffle, x.data)))


def test_dynamo_traces_a_repeated_call():
    x, expected = _warm_shuffle()
    # In PyTorch 2.11 it cannot trace one frozen dataclass inside another, and breaks the graph.
    compiled = torch.compile(_shuffle, backend="eager", fullgraph=torch.__version__ >= "2.14")
    for _ in range(2):
        assert torch.equal(compiled(x.data), expected)


def test_profiler_sees_a_repeated_call():
    x, _ = _warm_shuffle()
    with torch.profiler.profile() as profile:
        qops.pixel_shuffle(x, 2, out=OUT)
    assert "qops::pixel_shuffle" in [event.name for event in profile.events()]


@pytest.mark.parametrize("factor", [2.0, [2], None])
def test_bad_argument_is_an_error_after_good_ones(factor):
    x, _ = _warm_shuffle()
    with pytest.raises(RuntimeError, match="factor"):
        qops.pixel_shuffle(x, factor, out=OUT)


def test_number_in_a_tensor_is_read_on_every_call():
    x, factor = _codes(1, 16, 3, 3), torch.tensor(2)
    assert qops.pixel_shuffle(x, factor, out=OUT).shape == (1, 4, 6, 6)
    assert qops.pixel_shuffle(x, factor.fill_(4), out=OUT).shape == (1, 1, 12, 12)


def test_negated_view_shares_no_plan():
    values = torch.randn(5)
    for x in (values, torch._neg_view(values)) * 2:
        assert torch.equal(qops.pointwise(QTensor(x), out=FLOAT), x)


def test_timings_may_nest():
    x = QTensor(torch.zeros(1, 4, 2, 2, dtype=torch.int8), QParams(1.0))
    with library.timing(), library.timing() as layers:
        qops.pixel_shuffle(x, 2, out=x.qparams)
    assert [op for op, *_ in layers] == ["pixel_shuffle"]
