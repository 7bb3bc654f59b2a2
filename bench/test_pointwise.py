import torch

import qops
from bench.harness import BETWEEN_LAYERS, CODES, RESCALED, shape_label
from bench.peers import dq, q


def test_quantize_to_channels_last(bench):
    image = dq(bench.operand((1, 3, 1080, 1920)).data, CODES)
    form = torch.channels_last
    bench.op(
        BETWEEN_LAYERS,
        f"quantize, {shape_label(image)} nchw to nhwc",
        lambda: qops.pointwise(qops.QTensor(image), out=RESCALED, memory_format=form),
        lambda values: q(values, RESCALED).contiguous(memory_format=form),
        [image],
    )


def test_add_relu(bench):
    x, other = (bench.operand((1, 64, 135, 240), layout="nhwc") for _ in range(2))
    epilogue = qops.Epilogue("relu", other)
    bench.op(
        BETWEEN_LAYERS,
        f"add and relu, {shape_label(x.data)} nhwc",
        lambda: qops.pointwise(x, epilogue=epilogue, out=RESCALED),
        lambda a, b: q((dq(a, CODES) + dq(b, CODES)).relu(), RESCALED),
        [x.data, other.data],
    )
