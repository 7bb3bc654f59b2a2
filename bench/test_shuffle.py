import pytest
import torch.nn.functional as F

import qops
from bench.harness import CODES, LAYOUTS, RESCALED, shape_label
from bench.peers import dq, q

FEATURES = (1, 64, 270, 480)


@pytest.mark.parametrize(
    ("op", "shape", "factor", "layout", "requantize"),
    [
        ("shuffle", FEATURES, 2, "nchw", False),
        ("shuffle", FEATURES, 2, "nchw", True),
        ("shuffle", FEATURES, 2, "nhwc", False),
        ("shuffle", FEATURES, 2, "nhwc", True),
        ("shuffle", (1, 27, 270, 479), 3, "nchw", False),
        ("shuffle", (1, 48, 270, 480), 4, "nhwc", False),
        ("shuffle", (1, 256, 135, 239), 2, "nhwc", True),
        ("unshuffle", FEATURES, 2, "nchw", False),
        ("unshuffle", (1, 3, 1080, 1916), 4, "nhwc", True),
    ],
)
def test_shuffle(bench, op, shape, factor, layout, requantize):
    x, out = bench.operand(shape, layout=layout), RESCALED if requantize else CODES
    ours, theirs = getattr(qops, f"pixel_{op}"), getattr(F, f"pixel_{op}")
    # On CUDA eager's result is contiguous, but a network keeps its layout.
    form = LAYOUTS[layout]
    bench.op(
        "Pixel shuffle",
        f"{op} ×{factor}, {shape_label(x.data)} {layout}" + (", requantized" if requantize else ""),
        lambda: ours(x, factor, out=out, memory_format=form),
        lambda codes: q(theirs(dq(codes, CODES), factor), out).contiguous(memory_format=form),
        [x.data],
    )
