import torch
import torch.nn.functional as F

import qops
from bench.harness import BETWEEN_LAYERS, CODES, RESCALED, shape_label
from bench.peers import dq, q


def test_upsample_into_cat(bench):
    side = 4 if bench.is_rehearsal else 128
    skip = bench.operand((1, 32, 2 * side, 2 * side), layout="nhwc")
    x = bench.operand((1, 64, side, side), layout="nhwc")
    resizes = [None, qops.Resize("bilinear", scale_factors=(2.0, 2.0))]

    def unfused(skip_codes, codes):
        large = F.interpolate(dq(codes, CODES), scale_factor=2, mode="bilinear")
        return q(torch.cat([dq(skip_codes, CODES), large], 1), RESCALED)

    bench.op(
        BETWEEN_LAYERS,
        f"bilinear ×2 of {shape_label(x.data)} nhwc, joined to 32 channels",
        lambda: qops.cat([skip, x], 1, resizes=resizes, out=RESCALED),
        unfused,
        [skip.data, x.data],
    )
