from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import qops
from qops import FLOAT, QParams, QTensor
from qops.ops.norm import GROUP_NORM, LAYER_NORM
from qops.spec.kernels import Norm
from qops.spec.values import NO_EPILOGUE
from tests.contract import apply_epilogue, assert_within_step, dequantize
from tests.ops.cases import FORMATS, LAYOUTS, WIDE, Operands, opcheck, sweep

pytestmark = [pytest.mark.oldest, pytest.mark.sanitized]

CODES, OUT = QParams(0.02, 3), QParams(0.031, 11)
INPUTS = {
    "int8": CODES,
    "uint8": QParams(0.3, 250, torch.uint8),
    "float": FLOAT,
    "gains": None,
    "int16": WIDE,
}
EPILOGUES = ["none", "relu", "add", "prelu", "sloped_gelu", "gain_add_float", "add_strided"]
RESULTS = {"codes": OUT, "uint8": QParams(0.02, 100, torch.uint8), "float": FLOAT, "wide": WIDE}


def terms(make, shape, dim, kind, addend, layout):
    q = INPUTS[kind] or QParams(0.02 + make.floats(shape[dim]).sigmoid() / 50, 5)
    x = make.operand(shape, q, layout)
    more = addend and make.operand(shape, INPUTS[addend], "contiguous")
    return x, more, (dequantize(x, dim) + (dequantize(more) if more else 0)).contiguous().double()


def check_rows(device, shape, kind="int8", addend=None, layout="contiguous", *rest):
    form, epilogue, out = rest or ("affine", "none", "codes")
    make, out = Operands(device), RESULTS[out]
    x, more, values = terms(make, shape, -1, kind, addend, layout)
    weight, bias = (make.floats(shape[-1]) if form == "affine" else None for _ in range(2))
    normal = (F.rms_norm if form == "rms" else F.layer_norm)(values, shape[-1:], eps=1e-3).float()
    normal = normal * weight + bias if form == "affine" else normal
    epilogue = make.epilogue(epilogue, normal, shape[-1])
    options = {"rms": form == "rms", "addend": more, "epilogue": epilogue, "out": out}
    result = qops.layer_norm(x, weight, bias, 1e-3, **options)
    assert_within_step(result, apply_epilogue(normal, epilogue, -1), out, torch.contiguous_format)


def check_groups(device, case, kind="int8", addend=None, layout="channels_last", *rest):
    (shape, groups), (epilogue, out, memory_format) = case, rest or ("relu", "codes", None)
    make, out = Operands(device), RESULTS[out]
    x, more, values = terms(make, shape, 1, kind, addend, layout)
    weight, bias = make.floats(shape[1]), make.floats(shape[1])
    normal = F.group_norm(values, groups, weight.double(), bias.double()).float()
    epilogue = make.epilogue(epilogue, normal, shape[1])
    memory_format = memory_format if len(shape) == 4 else None
    options = {"addend": more, "epilogue": epilogue, "out": out, "memory_format": memory_format}
    result = qops.group_norm(x, groups, weight, bias, **options)
    assert result.is_contiguous(memory_format=memory_format or torch.contiguous_format) or (
        memory_format is None
    )
    assert_within_step(result.contiguous(), apply_epilogue(normal, epilogue).contiguous(), out)


@pytest.mark.parametrize("kind", ["float", "int8"])
@pytest.mark.parametrize("size", [7, 768, 5001])
def test_flat_data_gives_zeros(provider, kind, size):
    """With a tiny eps, the least error in the mean would be blown up to the size of a deviation."""
    levels = torch.tensor([7.7, -101.3, 33.1], device=provider).view(3, 1, 1).repeat(1, 4, size)
    x = QTensor(levels) if kind == "float" else QTensor(levels.to(torch.int8), QParams(0.77, 3))
    assert not qops.layer_norm(x, None, None, 1e-12, out=FLOAT).any()
    assert not qops.group_norm(x, 2, None, None, 1e-12, out=FLOAT).any()


def test_a_row_that_is_nearly_flat(provider):
    x = 1000 + Operands(provider).floats(3, 768) / 1000
    expected = F.layer_norm(x.double(), [768], eps=1e-12).float()
    assert_within_step(qops.layer_norm(QTensor(x), None, None, 1e-12, out=OUT), expected, OUT)


@sweep(
    shape=[(7,), (5, 2), (3, 9, 40), (2, 3, 5, 96), (70, 200), (2, 3000)],
    kind=INPUTS,
    addend=[None, "int8", "float"],
    layout=LAYOUTS[:-1],
    form=["affine", "plain", "rms"],
    epilogue=EPILOGUES,
    out=RESULTS,
)
def test_rows(provider, case):
    check_rows(provider, *case.values())


@sweep(
    case=[
        *(((2, 6, 5, 7), 3), ((1, 40, 9, 31), 40), ((3, 8, 1, 1), 2), ((2, 4, 50), 1)),
        *(((2, 3, 3, 4, 5), 3), ((5, 12), 2), ((1, 1, 30, 45), 1), ((1, 600, 2, 3), 6)),
    ],
    kind=INPUTS,
    addend=[None, "uint8", "float"],
    layout=LAYOUTS,
    epilogue=EPILOGUES,
    out=RESULTS,
    memory_format=FORMATS,
)
def test_groups(provider, case):
    check_groups(provider, *case.values())


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_an_image_of_several_parts(provider, layout):
    check_groups(provider, ((1, 16, 101, 170), 2), "int8", None, layout)


@pytest.mark.native
@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_threads(provider, layout):
    check_groups(provider, ((2, 3, 401, 403), 3), "uint8", "float", layout)
    check_rows(provider, (3, 301, 100), "float", "int8", layout)


def test_a_large_mean_does_not_drown_the_variance(provider):
    x = Operands(provider).floats(2, 4, 20, 33) + 300
    rows = qops.layer_norm(QTensor(x), out=OUT)
    assert_within_step(rows, F.layer_norm(x.double(), [33]).float(), OUT)
    groups = qops.group_norm(QTensor(x), 2, out=OUT)
    assert_within_step(groups, F.group_norm(x.double(), 2).float(), OUT)


def test_nan_spoils_its_own_row_or_group_alone(provider):
    x = Operands(provider).floats(2, 4, 40)
    x[0, 1, 3] = torch.nan
    for result, exact in (
        (qops.layer_norm(QTensor(x), out=OUT), F.layer_norm(x, [40])),
        (qops.group_norm(QTensor(x), 2, out=OUT), F.group_norm(x, 2)),
    ):
        # NaN gives the code 0.
        assert_within_step(result, exact.nan_to_num(-OUT.zero_point * OUT.scale), OUT)


def test_empty_tensors(provider):
    x = Operands(provider).operand((0, 4, 3), CODES)
    assert qops.layer_norm(x, out=OUT).shape == qops.group_norm(x, 2, out=OUT).shape == (0, 4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: qops.layer_norm(x, torch.ones(4), out=OUT), "weight"),
        (lambda x: qops.layer_norm(x, None, torch.ones(3).double(), out=OUT), "bias"),
        (lambda x: qops.layer_norm(x, eps=-1.0, out=OUT), "eps"),
        (lambda x: qops.layer_norm(x, addend=x.with_data(x.data[:1]), out=OUT), "addend"),
        (lambda x: qops.layer_norm(x.with_data(x.data[0, 0, 0]), out=OUT), "x of shape"),
        (
            lambda x: qops.layer_norm(replace(x, qparams=QParams(torch.ones(4))), out=OUT),
            "x's scale",
        ),
        (lambda x: qops.group_norm(x, 3, out=OUT), "groups"),
        (lambda x: qops.group_norm(x, 0, out=OUT), "groups"),
        (lambda x: qops.group_norm(x.with_data(x.data[0, 0]), 1, out=OUT), "x of shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Operands("cpu").operand((2, 4, 3), CODES))


@pytest.mark.compiled
def test_opcheck(device):
    x, norm = Operands(device).operand((2, 4, 3, 4), CODES), Norm(None, None, None, 1e-5)
    opcheck(LAYER_NORM, x, x, norm, False, [1, 2, 2, 2, 1, 0, 0, 0], NO_EPILOGUE, OUT, None)
    opcheck(GROUP_NORM, x, None, norm, 2, NO_EPILOGUE, OUT, None)
