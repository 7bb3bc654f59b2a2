"""A repeated call skips the op's Python, and must still depend on everything that it is given."""

import pytest
import torch
import torch.nn.functional as F

import qops
from qops import FLOAT, Epilogue, QParams, QTensor
from qops.native import library, replay
from tests import contract

pytestmark = pytest.mark.native

OUT = QParams(0.2, 1)


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    replay.forget()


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
def test_replayed_call_reads_its_own_tensors(check, monkeypatch):
    check()
    monkeypatch.setattr(library, "call", lambda *_: pytest.fail("the call was not replayed"))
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


def test_call_through_a_temporary_is_not_replayed():
    for _ in range(3):
        x = _codes(3, 2, 4, 5, 5)
        x = x.with_data(x.data.transpose(0, 1))
        result = qops.pixel_shuffle(x, 2, out=OUT)
        contract.assert_exact(result, F.pixel_shuffle(contract.dequantize(x), 2), OUT)


def test_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(replay, "_MAX_PLANS", 8)
    for size in range(1, 30):
        qops.pointwise(_codes(size), out=OUT)
        assert 0 < len(replay._plans) <= 8
