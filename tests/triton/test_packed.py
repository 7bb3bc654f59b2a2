"""Each inline instruction on a GPU, and its stand-in in the interpreter, against PyTorch."""

import pytest
import torch
import triton
import triton.language as tl

from qops.triton import packed
from qops.triton.launch import launch
from qops.triton.tiles import Tile

pytestmark = pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
TILE = Tile(1, 2048)


@triton.jit
def _apply_kernel(x, out, name: tl.constexpr, tile: tl.constexpr):
    i = tl.arange(0, tile.columns)
    if name == "saturate":
        result = packed.saturate(tl.load(x + i), out.dtype.element_ty)
    elif name == "lifted":
        result = packed.lifted(tl.load(x + i), True) - packed.lift(0.0, x.dtype.element_ty)
    else:
        a, b, c, d = [tl.load(x + row * tile.columns + i) for row in (0, 1, 2, 3)]
        result = packed.side_by_side(a, b, c, d)
    tl.store(out + i, result)


def apply(name, x, dtype):
    out = x.new_empty(TILE.columns, dtype=dtype)
    launch(_apply_kernel, 1, TILE, out.device, x, out, name)
    return out


def test_saturate(triton_device, dtype):
    values = torch.arange(-1024, 1024, device=triton_device) / 2
    values[:5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e20, -1e20])
    limits = torch.iinfo(dtype)
    expected = values.nan_to_num().round().clamp(limits.min, limits.max).to(dtype)
    assert torch.equal(apply("saturate", values, dtype), expected)


def test_lifted(triton_device, dtype):
    codes = torch.arange(TILE.columns, device=triton_device).to(dtype)
    assert torch.equal(apply("lifted", codes, torch.float32), codes.float())


def test_side_by_side(triton_device, dtype):
    codes = (torch.arange(4 * TILE.columns, device=triton_device) % 251).to(dtype).view(4, -1)
    words = apply("side_by_side", codes, torch.int32)
    assert torch.equal(words.view(dtype).view(-1, 4), codes.T)
