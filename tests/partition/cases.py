"""Chains that the delegate runs as one op. Each reads an image [2, 8, H, W] or rows [M, 8]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.export import Dim

from qops import FLOAT, QParams
from tests import contract
from tests.inductor_patterns.harness import OUT, codes, dq, dq_weight

UNSIGNED = QParams(0.1, 120, torch.uint8)
NARROW = QParams(0.07, -5, qmin=-20, qmax=30)

# The even heights and widths, and the numbers of rows, that a dynamic program takes.
FREE_SIZES = (
    {2: 2 * Dim("height", min=2, max=64), 3: 2 * Dim("width", min=2, max=64)},
    {0: Dim("rows", max=4096)},
)

_generator = torch.Generator().manual_seed(0)


def inputs(height=6, width=10, rows=7, layout=torch.contiguous_format):
    return codes(2, 8, height, width).contiguous(memory_format=layout), codes(rows, 8)


def floats(*shape):
    return torch.rand(shape, generator=_generator) - 0.5


def weight(*shape, per_channel=True, axis=0):
    data = torch.randint(-127, 128, shape, dtype=torch.int8, generator=_generator)
    scales = 0.002 + 0.002 * floats(shape[axis]) if per_channel else None
    return lambda: dq_weight(data, scales, axis)


def conv(outputs, size=1, groups=1, **options):
    filters, bias = weight(outputs, 8 // groups, size, size), floats(outputs)
    return lambda x: F.conv2d(x, filters(), bias, groups=groups, **options)


def linear(outputs, inputs=8, per_channel=True):
    matrix, bias = weight(outputs, inputs, per_channel=per_channel), floats(outputs)
    return lambda x: F.linear(x, matrix(), bias)


def resize(**options):
    return lambda x: F.interpolate(dq(x), **options)


@dataclass(frozen=True)
class Case:
    op: str
    values: Callable
    out: QParams = OUT
    exact: bool = False

    def unrounded(self, image, rows):
        return self.values(rows if self.op == "gemm" else image)

    def __call__(self, *inputs):
        return contract.quantize(self.unrounded(*inputs), self.out)


def check(name, result, values, out, exact):
    try:
        (contract.assert_exact if exact else contract.assert_within_step)(result, values, out)
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from error


def check_all(cases, results, *inputs):
    for (name, case), result in zip(cases.items(), results, strict=True):
        check(name, result, case.unrounded(*inputs), case.out, case.exact)


def together(cases):
    """One function for all `cases`, since lowering has a high cost for each program."""
    return lambda *inputs: [case(*inputs) for case in cases.values()]


_slopes, _matrix = floats(8), weight(8, 5, axis=1)
_wide, _column, _tensorwise = linear(19), linear(1), linear(8, per_channel=False)
_pointwise, _subpixels, _depthwise = conv(8), conv(12, 3, padding=1), conv(8, 3, 8, padding=1)
_strided = conv(6, 3, 2, stride=(2, 1), padding=(2, 3), dilation=(1, 2))

_GAINS = torch.linspace(0.5, 2, 8).view(-1, 1, 1)
CASES = {
    "shuffle": Case("pixel_shuffle", lambda x: F.pixel_shuffle(dq(x), 2), UNSIGNED, True),
    "shuffle to floats": Case("pixel_shuffle", lambda x: F.pixel_shuffle(dq(x), 2), FLOAT, True),
    "shuffle through clones": Case(
        "pixel_shuffle",
        lambda x: F.pixel_shuffle(dq(x).clone(), 2).clone(memory_format=torch.channels_last),
        exact=True,
    ),
    "unshuffle": Case("pixel_unshuffle", lambda x: F.pixel_unshuffle(dq(x), 2), NARROW, True),
    "nearest": Case("upsample", resize(scale_factor=2), exact=True),
    "nearest by fractions": Case("upsample", resize(scale_factor=(1.1, 2.1)), exact=True),
    "nearest-exact": Case("upsample", resize(size=(7, 41), mode="nearest-exact"), FLOAT, True),
    "nearest-exact by factors": Case(
        "upsample", resize(scale_factor=(3, 2), mode="nearest-exact"), exact=True
    ),
    "bilinear": Case("upsample", resize(scale_factor=1.7, mode="bilinear")),
    "bilinear to a computed size": Case(
        "upsample",
        lambda x: F.interpolate(
            dq(x), (x.shape[2] + 3, 2 * x.shape[3]), mode="bilinear", align_corners=True
        ).relu(),
    ),
    "linear": Case("gemm", lambda x: _wide(dq(x)).relu()),
    "linear with a residual": Case("gemm", lambda x: _tensorwise(dq(x)) + dq(x), UNSIGNED),
    "one column": Case("gemm", lambda x: _column(dq(x)).sigmoid(), FLOAT),
    "matmul": Case("gemm", lambda x: dq(x) @ _matrix()),
    "1×1": Case("conv2d", lambda x: F.relu6(_pointwise(dq(x)))),
    "1×1 with a residual": Case("conv2d", lambda x: (0.5 * _pointwise(dq(x)) + dq(x)).tanh()),
    "1×1 with prelu": Case("conv2d", lambda x: F.prelu(_pointwise(dq(x)), _slopes)),
    "conv and shuffle": Case("conv2d", lambda x: F.pixel_shuffle(_subpixels(dq(x)), 2), FLOAT),
    "strided groups": Case("conv2d", lambda x: F.leaky_relu(_strided(dq(x)), 0.1)),
    "depthwise": Case("conv2d", lambda x: F.hardswish(_depthwise(dq(x)))),
    "depthwise with gains": Case("conv2d", lambda x: F.silu(_depthwise(dq(x))) * _GAINS),
    "add": Case("pointwise", lambda x: (dq(x) + dq(x, 0.02)).relu()),
    "activation to floats": Case("pointwise", lambda x: dq(x).sigmoid(), FLOAT),
    "cat": Case("cat", lambda x: torch.cat([dq(x), dq(x, 0.02)], 1), exact=True),
    "max pool": Case("pool2d", lambda x: F.max_pool2d(dq(x), 3, 2, 1), exact=True),
    "average pool": Case("pool2d", lambda x: F.avg_pool2d(dq(x), 2), FLOAT),
    "mean": Case("adaptive_avg_pool2d", lambda x: dq(x).mean((2, 3))),
}

_doubling, _line, _bias = weight(8, 3, 4, 4, axis=1), weight(5, 8, 3), floats(8, 1, 10)
_flow = 2.5 * torch.rand(2, 5, 7, 2, generator=torch.Generator().manual_seed(1)) - 1.25


def _attend(x, **options):
    tokens = dq(x, 0.02).mT
    return F.scaled_dot_product_attention(tokens, tokens, dq(x).mT, **options)


# These are whole only before decomposition.
MORE_CASES = {
    "transposed": Case(
        "conv2d", lambda x: F.conv_transpose2d(dq(x), _doubling(), stride=2, padding=1).relu()
    ),
    "one dimension": Case("conv2d", lambda x: F.conv1d(dq(x).flatten(2), _line(), padding=1)),
    "scaled residual": Case("conv2d", lambda x: _pointwise(dq(x)) + dq(x) * _GAINS),
    "bicubic": Case("upsample", resize(scale_factor=1.5, mode="bicubic")),
    "warp": Case("grid_sample", lambda x: F.grid_sample(dq(x), _flow, align_corners=True)),
    "layer norm": Case(
        "layer_norm", lambda x: F.layer_norm(dq(x).permute(0, 2, 3, 1), [8], _slopes).relu()
    ),
    "group norm": Case("group_norm", lambda x: F.group_norm(dq(x), 2, _slopes) + dq(x), FLOAT),
    "attention": Case("attention", lambda x: _attend(x, attn_mask=_bias)),
    "causal attention": Case("attention", lambda x: _attend(x, is_causal=True), FLOAT),
    "reflection": Case("pad", lambda x: F.pad(dq(x), (1, 2, 2, 0), "reflect"), exact=True),
    "constant pad": Case("pad", lambda x: F.pad(dq(x), (1, -2), value=1.0), UNSIGNED, True),
    "table": Case("lookup", lambda x: F.mish(dq(x)) - 0.5, exact=True),
}
