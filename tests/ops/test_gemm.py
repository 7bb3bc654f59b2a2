import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qops
from qops import FLOAT, QParams, QTensor
from qops.ops.gemm import GEMM
from qops.spec.limits import MAX_REDUCTION
from tests.contract import apply_epilogue, assert_within_step, dequantize
from tests.ops import cases
from tests.ops.cases import EPILOGUES, INT8, QUANTIZATIONS, UINT8, WEIGHTS, Operands, grid, sweep

pytestmark = pytest.mark.oldest

LAYOUTS = ("contiguous", "cropped", "strided", "transposed", "expanded")
Q = QParams(0.1, 3)

# The shapes of x and the weight that reach each kernel, aligned and not.
KERNELS = [
    ((70, 16), (8, 16)),
    ((37, 5), (3, 5)),
    ((3, 33, 24), (3, 1, 24)),
    ((2, 9, 13), (2, 1, 13)),
    ((1, 64), (48, 64)),
    ((32, 64), (32, 64)),
    ((19, 45), (21, 45)),
]


def check(
    device,
    shapes,
    quantization="rescaled",
    weight="per_channel",
    bias=True,
    epilogue="none",
    layout="contiguous",
    weight_layout="contiguous",
):
    make, columns = Operands(device), shapes[1][-2]
    q, out = make.quantization(quantization)
    x = make.operand(shapes[0], q, layout)

    def product(weight_values):
        return dequantize(x) @ weight_values.mT

    weight = make.weight(shapes[1], weight, product, weight_layout, axis=-2)
    bias = make.floats(columns) if bias else None
    values = product(dequantize(weight, -2)) + (0 if bias is None else bias)
    epilogue = make.epilogue(epilogue, values, columns)
    result = qops.gemm(x, weight, bias, epilogue=epilogue, out=out)
    assert_within_step(result, apply_epilogue(values, epilogue, -1), out)


def matrices(m, k, n):
    return (m, k), (n, k)


def full(device, shape, code, dtype, zero_point=0):
    data = torch.full(shape, code, dtype=dtype, device=device)
    return QTensor(data, QParams(1.0, zero_point, dtype))


@sweep(shapes=KERNELS, quantization=QUANTIZATIONS, weight=WEIGHTS, bias=[True, False])
def test_matches_eager(provider, case):
    check(provider, **case)


@grid(shapes=KERNELS, weight=["per_tensor", "uint8_per_channel"], quantization=["to_int8"])
def test_weight_zero_points(provider, case):
    check(provider, **case)


@sweep(epilogue=EPILOGUES, shapes=KERNELS, quantization=["rescaled", "float"])
def test_epilogues(provider, case):
    check(provider, **case)


@sweep(shapes=KERNELS, layout=LAYOUTS, weight_layout=LAYOUTS, epilogue=["none", "add_strided"])
def test_layouts(provider, case):
    check(provider, **case)


@sweep(
    m=[1, 15, 16, 17, 63, 65, 255, 257, 1025],
    k=[1, 2, 3, 4, 7, 8, 9, 12, 15, 16],
    n=[1, 2, 3, 4, 5, 7, 8],
)
def test_small_nk(provider, case):
    check(provider, matrices(**case), epilogue="add_relu")


@sweep(batch=[1, 3], m=[1, 7, 16, 65], k=[*range(1, 17), 24, 29, 30, 32, 33, 63, 64, 65, 520])
def test_one_column(provider, case):
    batch, m, k = case.values()
    check(provider, ((batch, m, k), (batch, 1, k)), weight="asymmetric")


@sweep(
    m=[1, 2, 5, 6, 7, 16, 17, 63, 64, 65, 129],
    k=[3, 17, 31, 32, 33, 63, 64, 65, 127, 128, 257],
    n=[1, 9, 15, 16, 17, 31, 33, 63, 64, 65, 129],
)
def test_tile_edges(provider, case):
    check(provider, matrices(**case))


@grid(m=[1, 16, 17], k=[3], n=[1])
def test_tiny(provider, case):
    check(provider, matrices(**case))


@grid(
    shapes=[
        ((20,), (9, 20)),
        ((2, 3, 4, 6), (5, 6)),
        ((3, 5, 40), (3, 12, 40)),
        ((5, 40), (3, 12, 40)),
        ((3, 5, 6), (1, 4, 6)),
        ((2, 1, 5, 20), (3, 10, 20)),
        ((2, 3, 5, 8), (2, 3, 1, 8)),
    ],
    epilogue=["none", "add_broadcast_prelu"],
)
def test_ranks_and_batches(provider, case):
    check(provider, **case)


@grid(
    shapes=[((0, 4), (3, 4)), ((5, 4), (0, 4)), ((0, 5, 4), (0, 3, 4)), ((2, 5, 0), (3, 0))],
    bias=[True, False],
    epilogue=["add_broadcast_prelu"],
)
def test_empty(provider, case):
    check(provider, weight="per_tensor", **case)


@pytest.mark.parametrize(("m", "k", "n"), [(40, 2, 1), (40, 16, 8), (9, 64, 1), (9, 64, 40)])
@pytest.mark.parametrize("code", [127, -128])
def test_sums_do_not_saturate(provider, m, k, n, code):
    x, weight = full(provider, (m, k), 255, UINT8), full(provider, (n, k), code, INT8)
    assert qops.gemm(x, weight, out=FLOAT).unique().tolist() == [k * 255 * code]


@sweep(
    n=[1, 17], x=[(255, UINT8, 0), (-128, INT8, 127)], weight=[(127, INT8, -128), (0, UINT8, 255)]
)
@pytest.mark.compiled
def test_longest_reduction(provider, case):
    x = full(provider, (2, MAX_REDUCTION), *case["x"])
    weight = full(provider, (case["n"], MAX_REDUCTION), *case["weight"])
    term = (case["x"][0] - case["x"][2]) * (case["weight"][0] - case["weight"][2])
    assert qops.gemm(x, weight, out=FLOAT).unique().tolist() == [MAX_REDUCTION * term]


@pytest.mark.parametrize("shapes", KERNELS, ids=cases.label)
def test_sums_are_exact(provider, shapes):
    make = Operands(provider)
    x = make.operand(shapes[0], QParams(1.0, 201, UINT8))
    weight = make.operand(shapes[1], QParams(1.0, -77))
    exact = dequantize(x).double() @ dequantize(weight).double().mT
    assert torch.equal(qops.gemm(x, weight, out=FLOAT).double(), exact)


@pytest.mark.parametrize(("k", "n"), [(1, 1), (16, 8), (40, 20)])
@pytest.mark.parametrize(
    ("steps", "code"), [(127.6, 127), (-128.6, -128), (1e12, 127), (-1e12, -128)]
)
def test_ends_of_the_range_clamp(provider, k, n, steps, code):
    x, weight = full(provider, (3, k), 1, INT8), full(provider, (n, k), 1, INT8)
    bias = torch.full((n,), steps - k, device=provider)
    assert qops.gemm(x, weight, bias, out=QParams(1.0)).unique().tolist() == [code]


@pytest.mark.parametrize(("k", "n"), [(16, 8), (64, 40)])
def test_weights_changed_in_place_are_seen(provider, k, n):
    x, weight = full(provider, (40, k), 1, INT8), full(provider, (n, k), 2, INT8)
    assert qops.gemm(x, weight, out=FLOAT).unique().tolist() == [2 * k]
    weight.data.fill_(3)
    assert qops.gemm(x, weight, out=FLOAT).unique().tolist() == [3 * k]


@pytest.mark.native
@pytest.mark.usefixtures("three_threads")
@grid(
    shapes=[
        ((100_003, 16), (8, 16)),
        ((7, 4001, 64), (7, 1, 64)),
        ((1, 1031), (2051, 1031)),
        ((517, 259), (131, 259)),
        ((5, 131, 67), (5, 97, 67)),
    ]
)
def test_threaded(provider, case):
    check(provider, epilogue="add_relu", **case)


@pytest.mark.huge
@grid(m=[2**27 + 5], k=[16], n=[8, 17])
def test_more_than_2_31_elements(provider, case):
    make, (x_shape, weight_shape) = Operands(provider), matrices(**case)
    x, weight = make.huge(x_shape, Q), make.operand(weight_shape, QParams(0.0003))
    result = qops.gemm(x, weight, out=Q)
    for rows in (slice(1000), slice(-1000, None)):
        values = dequantize(x.with_data(x.data[rows])) @ dequantize(weight).T
        assert_within_step(result[rows], values, Q)


@given(
    batch=st.sampled_from([(), (2,)]),
    shared=st.booleans(),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(1, 8) | st.integers(9, 70)),
    quantization=cases.quantizations,
    weight=cases.weights,
    bias=st.booleans(),
    epilogue=cases.epilogues,
    layouts=st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS)),
)
@pytest.mark.sampled
def test_any_case(provider, batch, shared, sizes, quantization, weight, bias, epilogue, layouts):
    x_shape, weight_shape = matrices(*sizes)
    shapes = batch + x_shape, weight_shape if shared else batch + weight_shape
    check(provider, shapes, quantization, weight, bias, epilogue, *layouts)


@grid(weight=[(5, 6), (2, 5, 6)])
@pytest.mark.compiled
def test_opcheck(device, case):
    make = Operands(device)
    q, out = make.quantization("tensors")
    x = make.operand((2, 3, 6), q)
    weight = make.weight(case["weight"], "asymmetric_per_channel", torch.abs, axis=-2)
    epilogue = make.epilogue("add_broadcast_prelu", make.floats(2, 3, 5), 5)
    cases.opcheck(GEMM, x, weight, make.floats(5), epilogue, out, None)


@pytest.mark.parametrize(
    ("x", "weight", "bias", "message"),
    [
        ((2, 4), (3, 5), None, "weight of shape .* must agree"),
        ((2, 4), (4,), None, "weight of shape .* too few"),
        ((), (3, 1), None, "x of shape .* too few"),
        ((4,), (2, 3, 4), None, "x of shape .* too few"),
        ((2, 5, 4), (3, 3, 4), None, "batches of x"),
        ((1, MAX_REDUCTION + 1), (1, MAX_REDUCTION + 1), None, "weight sums"),
        ((2, 4), (3, 4), torch.ones(2), "bias must have shape"),
        ((2, 4), (3, 4), torch.ones(3).double(), "bias must be torch.float32"),
    ],
)
def test_errors(x, weight, bias, message):
    make = Operands("cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        qops.gemm(make.operand(x, Q), make.operand(weight, Q), bias, out=Q)


def test_gaps_add_nothing(provider):
    """Past the last term, unsigned weights must read as their middle."""
    codes = torch.full((9, 20), 128, dtype=torch.uint8, device=provider)
    weight = QTensor(codes, QParams(1.0, 128, torch.uint8))
    for dtype in (torch.int8, torch.uint8):
        x = Operands(provider).operand((5, 20), QParams(1.0, 1, dtype))
        assert not qops.gemm(x, weight, out=FLOAT).any()
