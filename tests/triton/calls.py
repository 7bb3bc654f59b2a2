"""A call down every path of every kernel, on tensors that the test places."""

import functools
import importlib

import torch

import qops.triton as kernels
from qops.spec.kernels import Direction, Norm, Resampling, Rounding, Scoring, Window
from qops.spec.values import FLOAT, NO_EPILOGUE, Epilogue, QParams, QTensor
from qops.triton.pointwise import pointwise_4d

NCHW, NHWC, HWOI = (0, 1, 2, 3), (0, 2, 3, 1), (2, 3, 0, 1)
INT8, UINT8, RESULT = QParams(0.1, -3), QParams(0.05, 140, torch.uint8), QParams(0.15, 5)
BAND = 1 << 16


def dense_strides(shape, order):
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return strides


class Tensors:
    """Makes seeded operands. Subclasses choose their memory."""

    def __init__(self, device):
        self.device = device
        self.random = torch.Generator().manual_seed(0)

    def place(self, shape, order, dtype):
        strides = dense_strides(shape, order)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def tensor(self, dtype, shape, order=None):
        if dtype.is_floating_point:
            values = torch.rand(shape, generator=self.random) / 100 + 0.001
        else:
            values = torch.randint(256, shape, generator=self.random)
        return self.place(shape, order or range(len(shape)), dtype).copy_(values.to(dtype))

    def operand(self, qparams, shape, order=None):
        return QTensor(self.tensor(qparams.dtype, shape, order), qparams)

    def weight(self, channels, shape, order=None, dtype=torch.int8):
        affine = self.tensor(torch.float32, [channels]), self.tensor(dtype, [channels])
        return self.operand(QParams(*affine, dtype), shape, order)

    def epilogue(self, shape, order, channels):
        slope = self.tensor(torch.float32, [channels])
        return Epilogue("prelu", self.operand(UINT8, shape, order), 0.5, slope=slope)


class Guarded(Tensors):
    """Tensors between two bands of the byte `fill`, starting `shift` elements off alignment."""

    def __init__(self, device, fill, shift):
        super().__init__(device)
        self.fill, self.shift, self.bands = fill, shift, []

    def place(self, shape, order, dtype):
        start = BAND + self.shift * dtype.itemsize
        stop = start + torch.Size(shape).numel() * dtype.itemsize
        memory = torch.full([stop + BAND], self.fill, dtype=torch.uint8, device=self.device)
        self.bands += [memory[:start], memory[stop:]]
        return memory[start:stop].view(dtype).as_strided(shape, dense_strides(shape, order))


def grid_sample(mode, padding, order):
    def call(t):
        shape, grid = (2, 5, 3, 7), 400 * t.tensor(torch.float32, (2, 3, 7, 2)) - 2
        given = t.operand(INT8, (2, 5, 4, 3), order), grid, mode, padding, False
        return kernels.grid_sample, (
            *given,
            t.epilogue(shape, order, 5),
            t.operand(RESULT, shape, order),
        )

    return call


def shuffle(r, n, c, h, w, deep_order, large_order, inverse=False):
    def call(t):
        deep = t.operand(INT8, (n, c * r * r, h, w), deep_order)
        large = t.operand(RESULT, (n, c, h * r, w * r), large_order)
        if inverse:
            return kernels.pixel_unshuffle, (large, r, deep)
        return kernels.pixel_shuffle, (deep, r, large)

    return call


def upsample(mode, shape, size, order, adds=True):
    def call(t):
        large = (*shape[:2], *size)
        resampling = Resampling(mode, False, (shape[2] / size[0], shape[3] / size[1]))
        epilogue = t.epilogue(large, order, shape[1]) if adds else NO_EPILOGUE
        x, out = t.operand(INT8, shape, order), t.operand(RESULT, large, order)
        return kernels.upsample, (x, resampling, epilogue, out)

    return call


def gemm(b, m, n, k, x=INT8, w=torch.int8, order=None):
    def call(t):
        operands = t.operand(x, (b, m, k), order), t.weight(n, (b, n, k), order, w)
        epilogue, out = t.epilogue((b, m, n), None, n), t.operand(RESULT, (b, m, n))
        return kernels.gemm, (*operands, t.tensor(torch.float32, [n]), epilogue, out)

    return call


def float_gemm(b, m, n, k, dtype, order=None):
    def call(t):
        def floats(*shape, order=None):
            return t.operand(QParams(1.0, 0, dtype), shape, order)

        x, out = floats(b, m, k, order=order), floats(b, m, n, order=order)
        epilogue = Epilogue("prelu", floats(b, m, n), slope=t.tensor(dtype, [n]))
        return kernels.gemm, (x, floats(b, n, k), t.tensor(dtype, [n]), epilogue, out)

    return call


def dynamic_gemm(m, n, k, symmetric=False):
    def call(t):
        _, (x, *rest) = gemm(1, m, n, k, FLOAT)(t)
        rounding = Rounding(torch.int8, -128, 127, 1e-7, symmetric)
        return kernels.dynamic_gemm, (x.data, rounding, *rest)

    return call


def lstm(length, batch, width, cells, outputs):
    def call(t):
        def weight(rows, columns):
            return t.weight(rows, (rows, columns))

        def floats(*shape):
            return t.tensor(torch.float32, shape)

        def layer(x, h, c, out):
            # Each call overwrites its state.
            state[0].copy_(h.data), state[1].copy_(c.data)
            kernels.lstm_layer(x.data, [Direction(*weights, *biases, *state, out.data)])

        projection = None if outputs == cells else weight(outputs, cells)
        weights = weight(4 * cells, width), weight(4 * cells, outputs), projection
        biases = floats(4 * cells), floats(4 * cells)
        state = floats(batch, outputs), floats(batch, cells)
        shapes = (length, batch, width), *(s.shape for s in state), (length, batch, outputs)
        return layer, tuple(t.operand(FLOAT, shape) for shape in shapes)

    return call


def conv(shape, outputs, order, filters=HWOI, groups=1, r=1, x=INT8, out=RESULT, size=3, gap=2):
    def call(t):
        n, inputs, h, w = shape
        weight = t.weight(outputs, (outputs, inputs // groups, size, size), filters)
        window = Window((size, size), (1, 1), (size // 2 * gap, size // 2), (gap, 1))
        large = n, outputs // r**2, h * r, w * r
        operands = t.operand(x, shape, order), weight, t.tensor(torch.float32, [outputs])
        ending = t.epilogue(large, order, outputs), t.operand(out, large, order)
        return kernels.conv2d, (*operands, window, groups, r, *ending)

    return call


def pointwise(shape, order, x=INT8, computes=True):
    def call(t):
        factor, epilogue = None, NO_EPILOGUE
        if computes:
            factor, slope = t.operand(UINT8, shape), t.tensor(torch.float32, shape)
            epilogue = Epilogue("prelu", t.operand(FLOAT, shape), slope=slope)
        operands = t.operand(x, shape, order), factor, epilogue, t.operand(RESULT, shape)
        return pointwise_4d, operands

    return call


def pool(reduction, shape, order, dilation=1):
    def call(t):
        window = Window((3, 3), (1, 1), (dilation, dilation), (dilation, dilation))
        x, out = t.operand(INT8, shape, order), t.operand(RESULT, shape, order)
        return kernels.pool2d, (x, reduction, window, out)

    return call


def adaptive(shape, size, order):
    def call(t):
        out = t.operand(RESULT, (*shape[:2], *size), order)
        return kernels.adaptive_avg_pool2d, (t.operand(UINT8, shape, order), out)

    return call


def lookup(shape):
    def call(t):
        function = functools.partial(pointwise_4d, table=range(127, -129, -1))
        return function, (t.operand(UINT8, shape), None, NO_EPILOGUE, t.operand(RESULT, shape))

    return call


def pad(mode, shape, order, margin=2):
    def call(t):
        padded = (*shape[:3], shape[3] + 2 * margin, shape[4] + margin)
        x, out = t.operand(INT8, shape, order), t.operand(RESULT, padded, order)
        return kernels.pad, (x, [0, 0, margin, 0], mode, 0.5, out)

    return call


def norm(shape, groups=None, order=None):
    def call(t):
        channels = shape[1 if groups else 2]
        affine = Norm(*(t.tensor(torch.float32, [channels]).mul_(100) for _ in range(3)), 1e-5)
        terms = t.operand(INT8, shape, order), t.operand(FLOAT, shape)
        ending = t.epilogue(shape, order, channels), t.operand(RESULT, shape, order)
        if groups:
            return kernels.group_norm, (affine, groups, *terms, *ending)
        return kernels.layer_norm, (affine, False, [1, *shape[:2], 1, 1, -1, 1, 0], *terms, *ending)

    return call


def attention(b, h, length, keys, depth, is_causal=False):
    def call(t):
        operands = (t.operand(UINT8, (b, h, n, depth)) for n in (length, keys, keys))
        masks = (t.tensor(torch.float32, (n, h, length, keys)) for n in (1, b))
        scoring, gains = Scoring(0.01, *masks, is_causal), t.tensor(torch.float32, [h * depth])
        out = t.operand(FLOAT, (b, h, length, depth), (0, 2, 1, 3))
        return kernels.attention, (*operands, scoring, gains, [1, b, length, 1, 0, 1, -1, 0], out)

    return call


CALLS = {
    "shuffle": shuffle(2, 3, 3, 5, 7, NCHW, NCHW),
    "shuffle-mixed": shuffle(4, 3, 17, 3, 5, NHWC, NCHW),
    "shuffle-gathered": shuffle(3, 3, 5, 3, 7, NCHW, NCHW),
    "unshuffle": shuffle(2, 3, 24, 3, 5, NHWC, NHWC, inverse=True),
    "unshuffle-gathered": shuffle(3, 3, 5, 3, 4, NHWC, NHWC, inverse=True),
    "nearest-interleaved": upsample("nearest", (3, 5, 3, 7), (12, 28), NCHW, adds=False),
    "nearest": upsample("nearest-exact", (3, 24, 5, 7), (7, 9), NHWC),
    "nearest-gathered": upsample("nearest", (3, 3, 3, 5), (7, 4), NHWC, adds=False),
    "bilinear": upsample("bilinear", (3, 3, 3, 7), (7, 13), NCHW),
    "bilinear-runs": upsample("bilinear", (3, 20, 9, 3), (5, 7), NHWC, adds=False),
    "bilinear-enlarged": upsample("bilinear", (3, 3, 3, 12), (6, 24), NCHW),
    "small-nk": gemm(3, 38, 8, 16),
    "small-nk-bytes": gemm(3, 37, 5, 7, UINT8),
    "one-column": gemm(3, 37, 1, 40, UINT8, torch.uint8),
    "one-column-bytes": gemm(3, 5, 1, 37),
    "gemm": gemm(3, 37, 40, 48, UINT8),
    "gemm-split": gemm(3, 3, 9, 2064),
    "gemm-bytes": gemm(3, 17, 9, 35, INT8, torch.uint8, order=(0, 2, 1)),
    "float-small-nk": float_gemm(1, 37, 3, 7, torch.bfloat16),
    "float-one-column": float_gemm(3, 5, 1, 37, torch.float32),
    "float-planar": float_gemm(1, 17, 9, 35, torch.float16, order=(0, 2, 1)),
    "dynamic-gemm": dynamic_gemm(5, 9, 37),
    "lstm": lstm(2, 3, 5, 12, 12),
    "lstm-projected": lstm(2, 3, 5, 7, 5),
    "conv": conv((3, 32, 5, 7), 24, NHWC),
    "conv-pairs": conv((3, 32, 5, 7), 24, NHWC, gap=1),
    "conv-split": conv((3, 256, 3, 3), 8, NHWC),
    "conv-oihw": conv((3, 24, 4, 5), 20, NHWC, NCHW, groups=2, x=UINT8),
    "conv-stem": conv((3, 3, 5, 7), 20, NCHW),
    "conv-shuffled": conv((3, 9, 4, 5), 20, NHWC, r=2),
    "conv-shuffled-rows": conv((3, 4, 4, 5), 12, NCHW, r=2, out=FLOAT),
    "conv-shuffled-scattered": conv((3, 4, 3, 5), 27, NCHW, r=3),
    "depthwise": conv((3, 24, 5, 7), 24, NHWC, NCHW, groups=24),
    "depthwise-3x3": conv((3, 12, 5, 7), 12, NHWC, NCHW, groups=12, gap=1),
    "depthwise-planes": conv((3, 3, 5, 7), 6, NCHW, NCHW, groups=3, x=UINT8),
    "pointwise": pointwise((3, 3, 5, 37), NCHW),
    "transpose": pointwise((3, 3, 35, 3), (0, 1, 3, 2), FLOAT, computes=False),
    "max-pool": pool("max", (3, 24, 5, 7), NHWC, dilation=2),
    "average-pool": pool("avg", (3, 3, 5, 7), NCHW),
    "adaptive-pool": adaptive((3, 24, 7, 9), (3, 4), NHWC),
    "grid_sample": grid_sample("bilinear", "zeros", NHWC),
    "grid_sample-nearest": grid_sample("nearest", "reflection", NCHW),
    "bicubic": upsample("bicubic", (3, 3, 3, 7), (7, 13), NHWC),
    "lookup": lookup((3, 3, 5, 37)),
    "pad-constant": pad("constant", (3, 2, 3, 5, 7), None),
    "pad-reflect": pad("reflect", (3, 2, 20, 5, 7), (0, 1, 3, 4, 2)),
    "layer-norm": norm((3, 5, 37)),
    "group-norm": norm((3, 6, 37), 2, (0, 2, 1)),
    "attention": attention(3, 2, 17, 35, 12, is_causal=True),
    "global-pool": adaptive((3, 5, 7, 9), (1, 1), NCHW),
}

# Triton turns an argument of 1 into a constant, which the interpreter does not.
SINGLE_ELEMENTS = {
    "one-shuffle": shuffle(1, 1, 1, 1, 1, NCHW, NCHW),
    "one-unshuffle": shuffle(3, 1, 1, 1, 1, NCHW, NCHW, inverse=True),
    "one-nearest": upsample("nearest", (1, 1, 1, 1), (1, 1), NCHW),
    "one-nearest-interleaved": upsample("nearest", (1, 1, 1, 1), (8, 8), NCHW),
    "one-bilinear": upsample("bilinear", (1, 1, 1, 1), (1, 1), NCHW),
    "one-bilinear-run": upsample("bilinear", (1, 4, 1, 1), (1, 1), NHWC),
    "one-bilinear-enlarged": upsample("bilinear", (1, 1, 1, 2), (2, 4), NCHW),
    "one-small-nk": gemm(1, 1, 1, 1),
    "one-column-row": gemm(2, 1, 1, 1),
    "one-column-batch": gemm(1, 1, 1, 17),
    "one-gemm": gemm(1, 1, 9, 1),
    "one-float-gemm": float_gemm(1, 1, 9, 1, torch.float32),
    "one-dynamic-gemm": dynamic_gemm(1, 1, 1, symmetric=True),
    "one-lstm": lstm(1, 1, 1, 1, 1),
    "one-conv": conv((1, 1, 1, 1), 16, NCHW, size=1),
    "one-conv-channel": conv((1, 16, 1, 1), 1, NHWC),
    "one-conv-pairs": conv((1, 32, 1, 1), 1, NHWC, gap=1),
    "one-depthwise": conv((1, 1, 1, 1), 1, NCHW, size=1),
    "one-depthwise-3x3": conv((1, 4, 1, 1), 4, NHWC, groups=4, gap=1),
    "one-pointwise": pointwise((1, 1, 1, 1), NCHW),
    "one-pool": pool("avg_exclude_pad", (1, 1, 1, 1), NCHW),
    "one-bicubic": upsample("bicubic", (1, 1, 1, 1), (1, 1), NCHW),
    "one-lookup": lookup((1, 1, 1, 1)),
    "one-pad": pad("circular", (1, 1, 1, 1, 1), None, 0),
    "one-layer-norm": norm((1, 1, 1)),
    "one-group-norm": norm((1, 1, 1), 1),
    "one-attention": attention(1, 1, 1, 1, 1, is_causal=True),
    "one-adaptive": adaptive((1, 1, 1, 1), (1, 1), NCHW),
}


def replace_launch(monkeypatch, launch):
    """For the launches that have a choice of tiles."""
    for module in ("tuning", "gemm", "conv", "walk"):
        monkeypatch.setattr(importlib.import_module(f"qops.triton.{module}"), "launch", launch)


def run(call, tensors):
    function, arguments = call(tensors)
    function(*arguments)
    return arguments[-1].data


@functools.cache
def guarded_result(name, device, fill=0xFF, shift=0):
    tensors = Guarded(device, fill, shift)
    result = run((CALLS | SINGLE_ELEMENTS)[name], tensors)
    assert all((band == fill).all() for band in tensors.bands), "a guard band was written"
    return result
