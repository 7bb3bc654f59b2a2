import pytest
import torch.nn.functional as F

import qops
from bench import peers
from bench.harness import CODES, RESCALED, shape_label
from bench.peers import dq, dq_weight, q

RELU = qops.Epilogue("relu")


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "stride", "groups"),
    [
        ((1, 256, 56, 56), 64, 1, 1, 1),
        ((1, 64, 135, 240), 64, 3, 1, 1),
        ((4, 256, 14, 14), 256, 3, 1, 1),
        ((1, 32, 540, 960), 3, 3, 1, 1),
        ((1, 3, 224, 224), 64, 7, 2, 1),
        ((1, 240, 64, 64), 240, 3, 1, 240),
    ],
)
def test_conv_relu(bench, shape, outputs, kernel, stride, groups):
    x = bench.operand(shape, layout="nhwc")
    weight, bias = bench.weight((outputs, shape[1] // groups, kernel, kernel))
    window = {"stride": stride, "padding": kernel // 2, "groups": groups}
    if bench.on_cuda:
        halves = dq(x.data, CODES).half(), dq_weight(weight.data, weight.qparams).half()
        # Bias and activation are left out, as they could be fused for nothing.
        others = {"yardsticks": {"fp16 cuDNN": lambda: F.conv2d(*halves, **window)}}
    else:
        onednn = peers.onednn_conv_relu(x, weight, bias, **window, out=RESCALED)
        others = {"peers": {"oneDNN": onednn}}

    def unfused(codes, weight_codes):
        sums = F.conv2d(dq(codes, CODES), dq_weight(weight_codes, weight.qparams), bias, **window)
        return q(sums.relu(), RESCALED)

    kind = (
        f"{kernel}×{kernel}"
        + (f" stride {stride}" if stride > 1 else "")
        + (" depthwise" if groups > 1 else "")
    )
    bench.op(
        "Convolution with bias and relu",
        f"{kind}, {shape_label(x.data)} nhwc to {outputs} channels",
        lambda: qops.conv2d(x, weight, bias, **window, epilogue=RELU, out=RESCALED),
        unfused,
        [x.data, weight.data],
        **others,
    )
