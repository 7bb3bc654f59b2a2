"""Seeded operands in every layout and quantization, and ways to combine them into cases."""

import functools
import itertools
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from qops import FLOAT, Epilogue, QParams, QTensor, Resize
from qops.spec.activations import SCALABLE
from qops.spec.values import BLENDING_MODES, CODE_RANGES
from tests.contract import dequantize

INT8, UINT8, INT16 = torch.int8, torch.uint8, torch.int16
WIDE = QParams(8e-5, -1000, INT16)
FORMATS = (None, torch.contiguous_format, torch.channels_last)
DENSE = ("contiguous", "channels_last")
LAYOUTS = (*DENSE, "cropped", "cropped_channels_last", "strided", "transposed", "expanded")

# An input's and a result's parameters. Values stay within a few units, where activations bend.
QUANTIZATIONS = {
    "same": (QParams(0.02, 3), QParams(0.02, 3)),
    "same_uint8": (QParams(0.02, 131, UINT8), QParams(0.02, 131, UINT8)),
    "rescaled": (QParams(0.02, -7), QParams(0.031, 11)),
    "shifted": (QParams(0.02, 120, UINT8), QParams(0.02, 140, UINT8)),
    "to_uint8": (QParams(0.02, 0), QParams(0.02, 128, UINT8)),
    "to_int8": (QParams(0.015, 100, UINT8), QParams(0.03, -20)),
    "lowest_zero": (QParams(0.01, -128), QParams(0.013, -128)),
    "highest_zero": (QParams(0.01, 255, UINT8), QParams(0.013, 127)),
    "narrow": (QParams(0.02, 3), QParams(0.02, 3, INT8, -20, 45)),
    "same_wide": (WIDE, WIDE),
    "to_wide": (QParams(0.02, 3), QParams(7e-5, 701, INT16, -30000, 32767)),
    "from_wide": (QParams(6e-5, 20_255, INT16), QParams(0.02, 100, UINT8)),
    "float": (QParams(0.02, 77, UINT8), FLOAT),
    "tensors": (
        QParams(torch.tensor(0.02), torch.tensor(-5, dtype=torch.int32)),
        QParams(torch.tensor([0.027], dtype=torch.float64), torch.tensor([119]), UINT8),
    ),
}

# The dtype, whether the scale is per channel, and the zero point: a number or a kind of vector.
WEIGHTS = {
    "per_tensor": (INT8, False, 0),
    "per_channel": (INT8, True, 0),
    "per_channel_zeros": (INT8, True, "zeros"),
    "asymmetric": (INT8, False, -9),
    "asymmetric_per_channel": (INT8, True, "random"),
    "uint8": (UINT8, False, 255),
    "uint8_per_channel": (UINT8, True, "random"),
}

# A residual is named by its kind here, and a slope by whether the channels share it.
EPILOGUES = {
    "none": Epilogue(),
    "relu": Epilogue("relu"),
    "relu6": Epilogue("hardtanh", gain=3.0, alpha=0.0, beta=6.0),
    "hardtanh": Epilogue("hardtanh", alpha=-0.7, beta=1.1),
    "leaky_relu": Epilogue("leaky_relu", alpha=0.2),
    "prelu": Epilogue("prelu", slope="per_channel"),
    "shared_prelu": Epilogue("prelu", slope="shared"),
    **{name: Epilogue(name, gain=2.0) for name in ("sigmoid", "hardsigmoid", "hardswish")},
    **{name: Epilogue(name) for name in ("silu", "gelu", "gelu_tanh", "tanh")},
    **{f"sloped_{name}": Epilogue(name, beta=2.0, slope="per_channel") for name in SCALABLE},
    "add_sloped_hardswish": Epilogue("hardswish", residual="codes", slope="shared"),
    "gain": Epilogue(gain=-0.6),
    "add": Epilogue(residual="codes"),
    "add_relu": Epilogue("relu", residual="codes"),
    "gain_add_float": Epilogue(residual="float", gain=0.1),
    "add_broadcast_prelu": Epilogue("prelu", residual="broadcast", slope="per_channel"),
    "add_wide_relu": Epilogue("relu", residual="wide"),
    "add_strided": Epilogue(residual="strided"),
}


def lay_out(values, layout):
    """`values` in other strides. Outside four dimensions, channels-last moves dimension 1."""
    rank = values.dim()
    if layout == "contiguous" or rank == 0:
        return values
    if layout == "expanded":
        return values[..., :1].expand_as(values) if rank < 3 else values[:, :1].expand_as(values)
    order = list(range(rank))
    if layout.endswith("channels_last") and rank > 1:
        order.append(order.pop(1))
    elif layout == "transposed":
        order[-2:] = reversed(order[-2:])
    step = 3 if layout == "strided" else 1
    margin = 1 if layout.startswith(("cropped", "strided")) else 0
    inner = values.permute(order)
    steps = [1] * (rank - 1) + [step]
    sizes = [size * gap + 2 * margin for size, gap in zip(inner.shape, steps, strict=True)]
    window = tuple(slice(margin, n - margin, gap) for n, gap in zip(sizes, steps, strict=True))
    placed = values.new_full(sizes, 101)[window].copy_(inner)
    return placed.permute([order.index(dim) for dim in range(rank)])


class Operands:
    """Makes the same random operands on any device."""

    def __init__(self, device):
        self.device = device
        self._random = {"generator": torch.Generator().manual_seed(0)}

    def qparams(self, q):
        affine = {"scale": q.scale, "zero_point": q.zero_point}
        moved = {name: t.to(self.device) for name, t in affine.items() if torch.is_tensor(t)}
        return replace(q, **moved)

    def quantization(self, choice):
        """An input's and a result's parameters, by name or as a pair."""
        return map(self.qparams, QUANTIZATIONS[choice] if isinstance(choice, str) else choice)

    def floats(self, *shape):
        return torch.randn(shape, **self._random).to(self.device)

    def codes(self, shape, dtype):
        low, high = CODE_RANGES[dtype]
        return torch.randint(low, high + 1, shape, dtype=dtype, **self._random).to(self.device)

    def operand(self, shape, q, layout="contiguous"):
        data = self.floats(*shape) if q.is_float else self.codes(shape, q.dtype)
        return QTensor(lay_out(data, layout), self.qparams(q))

    def huge(self, shape, q, layout="contiguous"):
        """Codes that repeat with a prime period: quick to make, and a wrapped offset shows."""
        period, count = 1_000_003, torch.Size(shape).numel()
        data = self.codes((period,), q.dtype).repeat(count // period + 1)[:count]
        if layout == "channels_last":
            return QTensor(data.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1), q)
        return QTensor(data.view(shape), q)

    def every_code(self, shape, q, layout="contiguous"):
        codes = torch.arange(torch.Size(shape).numel(), device=self.device).to(q.dtype)
        return QTensor(lay_out(codes.view(shape), layout), q)

    def weight(self, shape, kind, product, layout="contiguous", axis=0):
        """A weight scaled so that `product(its values)` is neither lost in a step nor clamped."""
        dtype, per_channel, zero_point = WEIGHTS[kind]
        data, channels = lay_out(self.codes(shape, dtype), layout), shape[axis]
        scale = 0.5 + self.floats(channels).sigmoid() if per_channel else 1.0
        if zero_point == "zeros":
            zero_point = torch.zeros(channels, dtype=torch.int64, device=self.device)
        elif zero_point == "random":
            zero_point = self.codes((channels,), dtype).int()
        unscaled = product(dequantize(QTensor(data, QParams(scale, zero_point, dtype)), axis))
        spread = float(unscaled.square().mean().sqrt().nan_to_num())
        return QTensor(data, QParams(scale * 1.2 / max(spread, 100.0), zero_point, dtype))

    def epilogue(self, name, like, channels):
        """The named epilogue for a result with the shape and the layout of `like`."""
        epilogue, residual, slope = EPILOGUES[name], None, None
        codes = QParams(0.011, 140, UINT8)
        if q := {"codes": codes, "float": FLOAT, "wide": WIDE}.get(epilogue.residual):
            residual = self.operand(like.shape, q)
            dense = torch.empty_like(like, dtype=residual.data.dtype)
            residual = residual.with_data(dense.copy_(residual.data))
        elif epilogue.residual == "strided":
            residual = self.operand(like.shape, QUANTIZATIONS["tensors"][0], "strided")
        elif epilogue.residual == "broadcast":
            shape = [1 if dim % 2 else size for dim, size in enumerate(like.shape[1:])]
            residual = self.operand(shape, QParams(0.011, -4))
        if epilogue.slope is not None:
            slope = self.floats(channels if epilogue.slope == "per_channel" else 1)
        return replace(epilogue, residual=residual, slope=slope)


def interpolate(values, resize):
    align_corners = resize.align_corners if resize.mode in BLENDING_MODES else None
    return F.interpolate(values, resize.size, resize.scale_factors, resize.mode, align_corners)


def label(value):
    if isinstance(value, QParams):
        return label(value.dtype)
    if isinstance(value, Resize):
        return label((value.mode, value.size or value.scale_factors))
    if isinstance(value, tuple | list):
        return "x".join(map(label, value))
    if isinstance(value, dict):
        return ",".join(f"{key}={label(item)}" for key, item in value.items())
    return str(value).removeprefix("torch.")


def _case(values, axes):
    return pytest.param(dict(zip(axes, values, strict=True)), id="-".join(map(label, values)))


def grid(**axes):
    """Parametrizes `case`, a dict of one value from each axis, with every combination."""
    rows = itertools.product(*axes.values())
    return pytest.mark.parametrize("case", [_case(row, axes) for row in rows])


def _covering_rows(sizes):
    """Rows of indices that hold every value of every axis, and more that hold every pair."""

    def pairs(row):
        return set(itertools.combinations(enumerate(row), 2))

    rng = random.Random(0)
    orders = [rng.sample(range(size), size) for size in sizes]
    rows = [[order[i % len(order)] for order in orders] for i in range(max(sizes))]
    values = [(axis, i) for axis, size in enumerate(sizes) for i in range(size)]
    missing = {(a, b) for a, b in itertools.combinations(values, 2) if a[0] != b[0]}
    missing.difference_update(*map(pairs, rows))
    more = []
    while missing:
        fixed = dict(min(missing))
        tries = [[fixed.get(a, rng.randrange(n)) for a, n in enumerate(sizes)] for _ in range(20)]
        more.append(max(tries, key=lambda row: len(pairs(row) & missing)))
        missing -= pairs(more[-1])
    return rows, more


def sweep(**axes):
    """Like `grid`, but covers only each value on Triton, and each pair of values natively.

    The pairs share one test, since pytest spends longer on a test than a native kernel does.
    """
    columns = [list(axis) for axis in axes.values()]
    singles, pairs = (
        [_case([column[i] for column, i in zip(columns, row, strict=True)], axes) for row in rows]
        for rows in _covering_rows([len(column) for column in columns])
    )
    batches = [pytest.param([case], id=case.id) for case in singles]
    batches.append(pytest.param(pairs, id="pairs", marks=pytest.mark.native))

    def decorate(test):
        @functools.wraps(test)
        def run_batch(case, **fixtures):
            for each in case:
                print(each.id)  # After a failure, the last line of output names the case.
                test(case=each.values[0], **fixtures)

        return pytest.mark.parametrize("case", batches)(run_batch)

    return decorate


@st.composite
def qparams(draw, clamped=False):
    dtype = draw(st.sampled_from([INT8, UINT8, INT16]))
    code = st.integers(*CODE_RANGES[dtype])
    # Whole thousandths often have whole ratios, and those give ties.
    scale = draw(st.integers(4, 60).map(lambda n: n / 1000) | st.floats(0.004, 0.06))
    zero_point = draw(code)
    if dtype == INT16:
        scale = draw(st.sampled_from([scale / 256, torch.tensor(scale / 256)]))
    elif draw(st.integers(0, 3)) == 3:
        scale, zero_point = torch.tensor(scale), torch.tensor(zero_point)
    bounds = sorted(draw(st.tuples(code, code))) if clamped else ()
    return QParams(scale, zero_point, dtype, *bounds)


results = st.one_of(qparams(), qparams(clamped=True), st.just(FLOAT))
quantizations = st.one_of(st.tuples(qparams(), results), qparams().map(lambda q: (q, q)))
layouts = st.sampled_from(DENSE) | st.sampled_from(LAYOUTS)
formats = st.sampled_from(FORMATS)
epilogues = st.just("none") | st.sampled_from(list(EPILOGUES))
weights = st.sampled_from(list(WEIGHTS))


def opcheck(op, *values):
    """PyTorch's own checks of a schema and its shape function, with dynamic shapes too."""
    utilities = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    outcome = torch.library.opcheck(op.overload, op.pack(values), test_utils=utilities)
    assert outcome == dict.fromkeys(utilities, "SUCCESS")
