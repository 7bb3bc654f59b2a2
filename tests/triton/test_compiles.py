"""Every path compiles for a GPU. The compiler refuses much that the interpreter accepts.

For time, they stop early. test_machine_code.py takes each kernel to the end.
"""

import re
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend
from triton.knobs import compilation

import qops.triton as kernels
from qops.spec.activations import ACTIVATION_NAMES
from qops.spec.kernels import Window
from qops.spec.values import NO_EPILOGUE, Epilogue, QParams
from qops.triton.codes import input_of, output_of, weight_of
from qops.triton.epilogue import epilogue_args_of
from qops.triton.images import tile_image
from qops.triton.launch import INTERPRETED
from qops.triton.pointwise import pointwise_4d
from qops.triton.tools.machine_code import compile_call
from tests.triton.calls import CALLS, INT8, NHWC, SINGLE_ELEMENTS, Tensors

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing"),
    pytest.mark.usefixtures("in_pairs"),
]

# The paths that no case of test_machine_code.py takes, so that only here are their layouts chosen.
WITHOUT_A_CASE = {
    *("unshuffle-gathered", "small-nk-bytes", "one-column-bytes", "gemm-bytes", "float-small-nk"),
    *("float-one-column", "float-planar", "conv-shuffled", "conv-shuffled-scattered"),
    *("depthwise-planes", "pointwise", "average-pool", "adaptive-pool", "global-pool"),
}


class Stopped(Exception):
    pass


def compiled(call, architecture):
    function, arguments = call(Tensors("meta"))
    return compile_call(lambda: function(*arguments), architecture).kernel


@pytest.fixture
def ir(monkeypatch):
    """A call's IR once layouts are chosen, or without `layouts`, once its types are checked."""

    def stop(backend, module, *_):
        raise Stopped(str(module))

    def lines(call, architecture, layouts=True):
        monkeypatch.setattr(CUDABackend, "make_llir" if layouts else "make_ttgir", stop)
        with compilation.scope(), pytest.raises(Stopped) as stopped:  # noqa: PT012
            compilation.always_compile = compilation.store_binary_only = True
            compiled(call, architecture)
        return str(stopped.value).splitlines()

    return lines


def negative_fills(lines):
    """The loads that fill gaps with a constant whose top bit Triton would spread over a word."""
    text = "\n".join(lines)
    constants = re.findall(r"(%\S+) = arith.constant dense<-\d+> : tensor<\S*xi(?:8|16)\b", text)
    return {*constants} & {*re.findall(r"tt.load %\S+, %\S+, (%\S+)", text)}


@pytest.mark.parametrize("name", CALLS)
def test_with_64_bit_offsets(name, force_wide, ir):
    force_wide()
    lines = ir(CALLS[name], 90, layouts=name in WITHOUT_A_CASE)
    assert any("tt.addptr" in line and "xi64" in line for line in lines)
    assert not negative_fills(lines)


@triton.jit
def _filling_kernel(x, fill: tl.constexpr):
    i = tl.arange(0, 16)
    tl.store(x + i, tl.load(x + i, i < 4, other=fill))


@pytest.mark.parametrize(("dtype", "fill"), [(torch.int8, -128), (torch.uint8, 128)])
def test_a_negative_fill_is_found(dtype, fill, ir):
    def call(t):
        return _filling_kernel[(1,)], (t.tensor(dtype, [16]), fill)

    assert negative_fills(ir(call, 90, layouts=False))


@triton.jit
def _constants_kernel(x, weight, out, epilogue_args, image):
    for i in range(image.pixels):
        tl.store(out.view.data + i, 0)
    tl.static_assert(x.view.wide and weight.view.wide and out.view.wide)
    tl.static_assert(
        epilogue_args.residual.view.wide and epilogue_args.slope[1] == 1 and weight.scale[1] == 1
    )
    tl.static_assert(image.channels[1] == 8 and x.view.steps[1] == 1)


def test_nested_constants_outlive_a_loop(force_wide, ir):
    def call(t):
        shape = 2, 24, 3, 5
        x, epilogue_args = (
            t.operand(INT8, shape, NHWC),
            epilogue_args_of(t.epilogue(shape, NHWC, 24)),
        )
        operands = input_of(x), weight_of(t.weight(2, shape), None), output_of(x), epilogue_args
        return _constants_kernel[(1,)], (*operands, tile_image(x.data, 4096, 64)[0])

    force_wide()
    assert any("scf.for" in line for line in ir(call, 90, layouts=False))


@pytest.mark.parametrize("name", SINGLE_ELEMENTS)
@pytest.mark.long
def test_with_sizes_of_one(name, ir):
    assert any("tt.store" in line for line in ir(SINGLE_ELEMENTS[name], 80))


@pytest.mark.parametrize("activation", [name for name in ACTIVATION_NAMES if name != "prelu"])
def test_numbers_stay_float32(activation, ir):
    def call(t):
        x = t.operand(QParams(0.1, 1), (1, 1, 1, 16))
        return pointwise_4d, (x, None, Epilogue(activation, gain=2, alpha=0, beta=6), x)

    assert not any("xf64" in line or ": f64" in line for line in ir(call, 90, layouts=False))


@pytest.mark.parametrize("scale_type", [torch.float32, torch.float64])
def test_requantizing_is_never_fused_and_loads_its_own_scales(scale_type):
    def call(t):
        affine = t.tensor(scale_type, []), t.tensor(torch.int64, [1])
        x = t.operand(QParams(*affine), (1, 4, 8, 16))
        out = replace(x, data=x.data.view(1, 1, 16, 32))
        return kernels.pixel_shuffle, (x, 2, out)

    # Reading a meta tensor on the host would have raised. ptxas fuses only unrounded products.
    ptx = compiled(call, 90).asm["ptx"]
    assert "mul.rn.f32" in ptx
    assert "fma." not in ptx
    assert "mul.f32" not in ptx


def test_a_new_image_size_and_new_scales_compile_nothing():
    def conv(height, width, qparams):
        def call(t):
            x, weight = t.operand(qparams, (2, 8, height, width)), t.weight(8, (8, 1, 1, 1))
            window = Window((1, 1), (1, 1), (0, 0), (1, 1))
            return kernels.conv2d, (x, weight, None, window, 8, 1, NO_EPILOGUE, x)

        return call

    assert compiled(conv(5, 7, INT8), 90) is compiled(conv(9, 11, QParams(1.0, 16)), 90)
