import torch.nn.functional as F

import qops
from bench.harness import BETWEEN_LAYERS, CODES, RESCALED, shape_label
from bench.peers import dq, q


def test_max_pool(bench):
    x = bench.operand((4, 64, 112, 112), layout="nhwc")
    bench.op(
        BETWEEN_LAYERS,
        f"3×3 max pool, stride 2, {shape_label(x.data)} nhwc",
        lambda: qops.pool2d(x, "max", 3, 2, 1, out=CODES),
        lambda codes: q(F.max_pool2d(dq(codes, CODES), 3, 2, 1), CODES),
        [x.data],
    )


def test_global_average(bench):
    x = bench.operand((1, 960, 32, 32), layout="nhwc")
    bench.op(
        BETWEEN_LAYERS,
        f"global average, {shape_label(x.data)} nhwc",
        lambda: qops.adaptive_avg_pool2d(x, 1, out=RESCALED),
        lambda codes: q(F.adaptive_avg_pool2d(dq(codes, CODES), 1), RESCALED),
        [x.data],
    )
