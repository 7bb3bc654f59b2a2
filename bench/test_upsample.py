import pytest
import torch
import torch.nn.functional as F

import qops
from bench import peers
from bench.harness import CODES, LAYOUTS, ONNX_RUNTIME, RESCALED, shape_label
from bench.peers import dq, q

FEATURES = (1, 64, 270, 480)


def work(x, mode, factor, out):
    resize = qops.Resize(mode, scale_factors=(float(factor), float(factor)))
    return (
        lambda: qops.upsample(x, resize, out=out),
        lambda codes: q(F.interpolate(dq(codes, CODES), scale_factor=factor, mode=mode), out),
        [x.data],
    )


@pytest.mark.parametrize(
    ("shape", "factor", "layout", "requantize"),
    [
        (FEATURES, 2, "nchw", False),
        (FEATURES, 2, "nchw", True),
        (FEATURES, 2, "nhwc", False),
        (FEATURES, 2, "nhwc", True),
        ((1, 3, 270, 479), 4, "nhwc", False),
        ((1, 256, 45, 79), 3, "nchw", False),
    ],
)
def test_nearest(bench, shape, factor, layout, requantize):
    x = bench.operand(shape, layout=layout)
    bench.op(
        "Nearest",
        f"×{factor}, {shape_label(x.data)} {layout}" + (", requantized" if requantize else ""),
        *work(x, "nearest", factor, RESCALED if requantize else CODES),
        yardsticks={"copy of the output": bench.copy_of(x.data.numel() * factor**2)},
    )


@pytest.mark.parametrize(
    ("shape", "factor", "layout"),
    [
        (FEATURES, 2, "nchw"),
        (FEATURES, 2, "nhwc"),
        ((1, 64, 68, 120), 4, "nhwc"),
        ((1, 21, 64, 64), 8, "nchw"),
        ((1, 64, 136, 240), 1.5, "nhwc"),
    ],
)
def test_bilinear(bench, shape, factor, layout):
    x = bench.operand(shape, layout=layout)
    bench.op(
        "Bilinear",
        f"×{factor}, {shape_label(x.data)} {layout}",
        *work(x, "bilinear", factor, CODES),
        peers={} if bench.on_cuda else {ONNX_RUNTIME: peers.onnx_bilinear(x.data, factor)},
    )


@pytest.mark.parametrize(
    ("shape", "layout"), [((1, 64, 135, 240), "nhwc"), ((1, 3, 540, 960), "nchw")]
)
def test_grid_sample(bench, shape, layout):
    """A warp by a smooth flow, as in frame interpolation."""
    x = bench.operand(shape, layout=layout)
    turn = torch.tensor([[0.99, 0.02, 0.01], [-0.02, 0.99, 0.0]], device=bench.device)
    grid = F.affine_grid(turn.expand(len(x.data), 2, 3), x.data.shape, align_corners=False)
    bench.op(
        "Grid sample",
        f"{shape_label(x.data)} {layout}",
        lambda: qops.grid_sample(x, grid, out=CODES, memory_format=LAYOUTS[layout]),
        lambda codes, grid: q(F.grid_sample(dq(codes, CODES), grid, align_corners=False), CODES),
        [x.data, grid],
    )
