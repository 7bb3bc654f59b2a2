"""The argument checks that all ops share."""

import numpy as np
import pytest
import torch

import qops
from qops import Epilogue, QParams, QTensor, Resize

pytestmark = pytest.mark.oldest

Q = QParams(0.1, 3)
CODES = torch.ones(4, 4, 4, 4, dtype=torch.int8)
X = QTensor(CODES, Q)

# Every op, called with a result of four channels.
WITH_EPILOGUE = {
    "conv2d": lambda x, **options: qops.conv2d(x, X, **options),
    "gemm": lambda x, **options: qops.gemm(x, X, **options),
    "pointwise": qops.pointwise,
    "upsample": lambda x, **options: qops.upsample(x, Resize("nearest", (4, 4)), **options),
}
CALLS = {
    **WITH_EPILOGUE,
    "adaptive_avg_pool2d": lambda x, **options: qops.adaptive_avg_pool2d(x, 1, **options),
    "cat": lambda x, **options: qops.cat([x], **options),
    "pixel_shuffle": lambda x, **options: qops.pixel_shuffle(x, 1, **options),
    "pixel_unshuffle": lambda x, **options: qops.pixel_unshuffle(x, 1, **options),
    "pool2d": lambda x, **options: qops.pool2d(x, "max", 2, **options),
}
BAD_QPARAMS = [
    *((QParams(scale), "scale") for scale in (0.0, -1.0, torch.inf, torch.nan, 1e-45, 1e39)),
    (QParams(torch.ones(3)), "scale"),
    (QParams(torch.ones(0)), "scale"),
    (QParams(torch.ones(1, dtype=torch.half)), "scale"),
    (QParams(0.1, 128), "zero.point"),
    (QParams(0.1, -129), "zero.point"),
    (QParams(0.1, torch.ones(1)), "zero.point"),
    (QParams(0.1, torch.ones(3, dtype=torch.int32)), "zero.point"),
]


def refused(message):
    return pytest.raises((TypeError, ValueError), match=message)


@pytest.mark.parametrize("op", CALLS)
def test_bad_input_parameters(op):
    for qparams, field in BAD_QPARAMS:
        with refused(rf"^(x|parts).*{field}"):
            CALLS[op](QTensor(CODES, qparams), out=Q)


@pytest.mark.parametrize("op", ["conv2d", "gemm"])
def test_bad_weights(op):
    for qparams, field in BAD_QPARAMS:
        with refused(f"^weight's {field}"):
            getattr(qops, op)(X, QTensor(CODES, qparams), out=Q)
    with refused("^weight must be int8 or uint8"):
        getattr(qops, op)(X, QTensor(CODES.float()), out=Q)


@pytest.mark.parametrize("op", CALLS)
def test_bad_result_parameters(op):
    for qparams, field in [
        *BAD_QPARAMS,
        (QParams(0.1, 0, torch.int8, 5, 4), "qmin"),
        (QParams(0.1, 0, torch.uint8, -1, 4), "qmin"),
        (QParams(0.1, 0, torch.int8, 0, 128), "qmax"),
        (QParams(0.1, 0, torch.int32), "int8, uint8, int16 or float32"),
        (QParams(0.1, 0, torch.float32), "no scale"),
        (0.1, "QParams"),
    ]:
        with refused(f"^out.*{field}"):
            CALLS[op](X, out=qparams)


@pytest.mark.parametrize("op", CALLS)
def test_a_plain_tensor_is_no_operand(op):
    with refused("^(x|parts): "):
        CALLS[op](CODES, out=Q)


@pytest.mark.parametrize("op", WITH_EPILOGUE)
def test_bad_epilogues(op):
    for epilogue, message in [
        (Epilogue("swish"), "activation"),
        (Epilogue(gain=torch.inf), "gain"),
        (Epilogue("hardtanh", alpha=1.0, beta=0.0), "alpha"),
        (Epilogue("prelu"), "slope"),
        (Epilogue("relu", slope=torch.ones(4)), "slope"),
        (Epilogue("prelu", slope=torch.ones(3)), "slope"),
        (Epilogue("prelu", slope=torch.ones(4).double()), "slope"),
        (Epilogue(residual=QTensor(torch.ones(3))), "residual"),
        (Epilogue(residual=QTensor(CODES[0, 0, 0, :1], QParams(-1.0))), "residual's scale"),
        ("relu", "epilogue"),
    ]:
        with refused(message):
            WITH_EPILOGUE[op](X, epilogue=epilogue, out=Q)


def test_memory_format_must_fit_the_rank():
    with refused("^memory_format"):
        qops.pointwise(X.with_data(CODES[0]), out=Q, memory_format=torch.channels_last)


def test_data_must_have_the_dtype_of_its_parameters():
    with refused("qparams.dtype"):
        QTensor(CODES, QParams(0.1, 0, torch.uint8))


def test_operands_must_share_a_device():
    elsewhere = X.with_data(CODES.to("meta"))
    with refused("^weight must be on cpu"):
        qops.gemm(X, elsewhere, out=Q)
    with refused("^out's scale must be on cpu"):
        qops.pointwise(X, out=QParams(torch.ones(1, device="meta")))


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (QParams(None), "out: its scale"),
        (QParams("0.5"), "out: its scale"),
        (QParams(np.ones(1)), "out: its scale"),
        (QParams(0.5, 1.5), "out: its zero point"),
    ],
)
def test_parameters_of_another_type_are_named(out, message):
    with pytest.raises(TypeError, match=message):
        qops.pointwise(QTensor(torch.ones(3)), out=out)
    with pytest.raises(TypeError, match=message.replace("out", "parts")):
        qops.cat([QTensor(torch.ones(3, dtype=torch.int8), out)], out=QParams(1.0))


def test_numpy_scalars_are_numbers(device):
    out = QParams(np.float32(0.5), np.int8(3))
    codes = qops.pointwise(QTensor(torch.ones(3, device=device)), out=out)
    assert qops.cat([QTensor(codes, out)], out=out).tolist() == [5, 5, 5]
