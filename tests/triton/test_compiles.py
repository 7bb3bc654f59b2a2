"""Every path compiles for a GPU. The compiler refuses much that the interpreter accepts."""

from dataclasses import replace

import pytest
import torch

import qops.triton as kernels
from qops.ops.values import ACTIVATIONS, Epilogue, QParams
from qops.triton.launch import INTERPRETED
from qops.triton.machine_code import compile_call
from tests.triton.calls import CALLS, SINGLE_ELEMENTS, Tensors

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

# What the smallest GPU since sm_80 gives a program.
SHARED_BYTES = 99 * 1024


def compiled(call, architecture):
    function, arguments = call(Tensors("meta"))
    launch = compile_call(lambda: function(*arguments), architecture)
    assert launch.programs >= 1
    assert launch.kernel.metadata.shared <= SHARED_BYTES
    return launch.kernel


@pytest.mark.parametrize("name", CALLS)
def test_with_64_bit_offsets(name, force_wide):
    force_wide()
    addresses = [
        line for line in compiled(CALLS[name], 90).asm["ttir"].splitlines() if "tt.addptr" in line
    ]
    assert any("xi64>" in line for line in addresses)


@pytest.mark.parametrize("name", SINGLE_ELEMENTS)
def test_with_sizes_of_one(name):
    assert "st.global" in compiled(SINGLE_ELEMENTS[name], 80).asm["ptx"]


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "prelu"])
def test_numbers_stay_float32(activation):
    def call(t):
        x = t.operand(QParams(0.1, 1), (1, 1, 1, 16))
        return kernels.pointwise, (x, None, Epilogue(activation, gain=2, alpha=0, beta=6), x)

    assert ".f64" not in compiled(call, 90).asm["ptx"]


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
