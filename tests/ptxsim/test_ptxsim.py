"""The simulator against PyTorch and NumPy on plain kernels, and against faults planted in them."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.ptxsim.driver import simulating
from tests.ptxsim.errors import (
    AlignmentError,
    BoundsError,
    RaceError,
    SimulationError,
    UnsupportedError,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter compiles nothing"),
]


@pytest.fixture(params=[80, 90])
def driver(request):
    torch.manual_seed(0)
    with simulating(request.param) as active:
        yield active


def planting(pattern, replacement):
    def edit(ptx):
        edited, count = re.subn(pattern, replacement, ptx)
        assert count, f"the kernel has no {pattern}"
        return edited

    return edit


@triton.jit
def _add(x, y, out, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def _reduce(x, sums, largest, n):
    i = tl.arange(0, 1024)
    values = tl.load(x + tl.program_id(0) * n + i, i < n, other=0)
    tl.store(sums + tl.program_id(0), tl.sum(values))
    tl.store(largest + tl.program_id(0), tl.max(values))


@triton.jit
def _matmul(a, b, out, k, am, ak, bk, bn, size: tl.constexpr, depth: tl.constexpr):
    rows = tl.program_id(0) * size + tl.arange(0, size)[:, None]
    columns, terms = tl.arange(0, size)[None, :], tl.arange(0, depth)
    sums = tl.zeros((size, size), out.dtype.element_ty)
    for start in range(0, k, depth):
        left = tl.load(a + rows * am + (start + terms)[None, :] * ak)
        right = tl.load(b + (start + terms)[:, None] * bk + columns * bn)
        sums = tl.dot(left, right, sums, out_dtype=sums.dtype)
    tl.store(out + rows * size + columns, sums)


@triton.jit
def _transpose(x, out):
    i, j = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    tl.store(out + j * 64 + i, tl.load(x + i * 64 + j))


@triton.jit
def _reverse(x, scratch, out, barrier: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(scratch + i, tl.load(x + i))
    if barrier:
        tl.debug_barrier()
    tl.store(out + i, tl.load(scratch + tl.num_programs(0) * 128 - 1 - i))


@triton.jit
def _apply(x, y, out, name: tl.constexpr):
    i = tl.arange(0, 1024)
    a, b = tl.load(x + i), tl.load(y + i)
    if name == "divide":
        result = a // b * 3 + a % b
    elif name == "erf":
        result = tl.erf(a) + tl.exp(b)
    elif name == "fma":
        result = tl.fma(a, a, b)
    elif name == "arithmetic":
        result = (a + b) * a - b
    else:
        result = a
    tl.store(out + i, result)


@triton.jit
def _copy(x, out, start, n, other, unmasked: tl.constexpr, hint: tl.constexpr):
    i = tl.arange(0, 2048)
    values = tl.load(x + tl.multiple_of(start + i, hint), (i < n) | (unmasked == "load"), other)
    tl.store(out + i, values, (i < n) | (unmasked == "store"))


@triton.jit
def _assemble(x, y, out, text: tl.constexpr):
    i = tl.arange(0, 1024)
    words = tl.load(x + i), tl.load(y + i)
    tl.store(out + i, tl.inline_asm_elementwise(text, "=r,r,r", words, tl.int32, True, 1))


def add(n, claimed=None):
    x, y, out = torch.randn(n), torch.randn(n), torch.zeros(n)
    _add[(triton.cdiv(n, 1024),)](x, y, out, claimed or n)
    return np.array_equal(out.numpy(), x.numpy() + y.numpy())


def matmul(dtype, size=64, depth=64, planar=False, warps=4):
    a, b = (torch.randint(-128, 128, (m, 320)).to(dtype) for m in (2 * size, size))
    a, b = (a.T.contiguous().T, b.T.contiguous()) if planar else (a, b.T)
    out = torch.zeros(2 * size, size, dtype=torch.int32 if dtype == torch.int8 else torch.float32)
    _matmul[(2,)](a, b, out, 256, *a.stride(), *b.stride(), size, depth, num_warps=warps)
    return np.array_equal(out.numpy(), a[:, :256].double().numpy() @ b[:256].double().numpy())


def transpose():
    x = torch.randint(256, (64, 64), dtype=torch.uint8)
    _transpose[(1,)](x, out := torch.zeros_like(x))
    return np.array_equal(out.numpy(), x.numpy().T)


def reverse(programs, barrier):
    x = torch.randn(128 * programs)
    _reverse[(programs,)](x, torch.zeros_like(x), out := torch.zeros_like(x), barrier)
    return torch.equal(out, x.flip(0))


def apply(name, x, y, dtype=None):
    _apply[(1,)](x, y, out := torch.zeros_like(x, dtype=dtype), name, enable_fp_fusion=False)
    return out


def copy(x, out, start=0, unmasked="", hint=1):
    _copy[(1,)](x, out, start, len(x) - start, -7, unmasked, hint)
    return out


def dot_of_codes(text):
    """Whether `text` gives the dot product of four int8 and four uint8 codes."""
    x, y = torch.randint(256, (2, 1024, 4), dtype=torch.uint8)
    out = torch.zeros(1024, dtype=torch.int32)
    _assemble[(1,)](x.view(torch.int32), y.view(torch.int32), out, text)
    return torch.equal(out, (x.view(torch.int8).int() * y).sum(1).int())


@pytest.mark.parametrize("n", [5, 4096, 40001])
def test_add(driver, n):
    assert add(n)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
def test_reduction(driver, dtype):
    x = torch.randint(-999, 999, (5, 777)).to(dtype)
    sums, largest = torch.zeros(2, 5, dtype=dtype)
    _reduce[(5,)](x, sums, largest, 777)
    assert np.array_equal(sums.numpy(), x.numpy().sum(1))
    assert np.array_equal(largest.numpy(), x.numpy().max(1))


@pytest.mark.parametrize("dtype", [torch.int8, torch.half, torch.bfloat16, torch.float], ids=str)
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(("size", "depth", "warps"), [(16, 32, 4), (64, 32, 4), (128, 64, 8)])
@pytest.mark.long(but=["*-64-32-4-False-torch.int8"])
def test_matmul(driver, dtype, planar, size, depth, warps):
    assert matmul(dtype, size, depth, planar, warps)


@pytest.mark.parametrize("dtype", [torch.int8, torch.half, torch.float], ids=str)
@pytest.mark.parametrize(("start", "n"), [(0, 1008), (3, 1001)])
def test_masked_load(driver, dtype, start, n):
    x = torch.randint(100, [start + n]).to(dtype)
    out = copy(x, torch.zeros(2048, dtype=dtype), start, unmasked="store")
    assert torch.equal(out, torch.cat([x[start:], x.new_full([2048 - n], -7)]))


@pytest.mark.parametrize("dtype", [torch.int16, torch.half, torch.bfloat16], ids=str)
def test_arithmetic_in_16_bits(driver, dtype):
    x, y = (torch.randn(2, 1024) * 30).to(dtype)
    assert torch.equal(apply("arithmetic", x, y), (x + y) * x - y)


def test_transpose_and_barrier(driver):
    assert transpose()
    assert reverse(1, True)


def test_division_truncates_in_threads_that_branch_apart(driver):
    x = torch.randint(-(2**40), 2**40, [1024]) >> torch.randint(30, [1024])
    y = torch.randint(1, 999, [1024]) * (1 - 2 * torch.randint(2, [1024]))
    assert torch.equal(apply("divide", x, y), x.div(y, rounding_mode="trunc") * 3 + x.fmod(y))


@triton.jit
def _switch(x, out):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    for case in tl.static_range(8):
        if tl.program_id(0) == case:
            tl.store(out + i, tl.load(x + i) // (2 * case + 3))


def test_a_table_of_branches(driver):
    x, out = torch.randint(999, [9, 128], dtype=torch.int32), torch.zeros(9, 128, dtype=torch.int32)
    driver.edit = planting(r"brx\.idx", "brx.idx")  # This changes nothing, but insists on one.
    _switch[(9,)](x, out)
    assert torch.equal(out[:8], x[:8] // torch.arange(3, 19, 2)[:, None])
    assert not out[8].any()


def test_library_functions(driver):
    x, y = torch.randn(2, 1024)
    torch.testing.assert_close(apply("erf", x, y), x.erf() + y.exp(), rtol=1e-6, atol=1e-6)


def test_fma_rounds_once(driver):
    # The square is a tie in float32, and float64 would lose the addend that breaks it.
    x, y = torch.full([1024], 1 + 2.0**-12), torch.full([1024], 2.0**-80)
    assert (apply("fma", x, y) == 1 + 2.0**-11 + 2.0**-23).all()


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.int32], ids=str)
def test_conversion(driver, dtype):
    x = torch.arange(-512, 512) * 16.125
    assert torch.equal(apply("convert", x, x, dtype), x.to(dtype))


def test_a_load_past_the_end_is_caught(driver):
    with pytest.raises(BoundsError, match=r"ld\.global"):
        add(1001, claimed=1002)


def test_a_missing_mask_is_caught(driver):
    # The storage goes on, so nothing but the tensor's own extent is left.
    x, out = torch.randn(2048)[:2047], torch.zeros(2048)[:2047]
    assert torch.equal(copy(x, out), x)
    with pytest.raises(BoundsError, match=r"ld\.global.*test_ptxsim\.py:\d+"):
        copy(x, out, unmasked="load")
    with pytest.raises(BoundsError, match=r"st\.global"):
        copy(x, out, unmasked="store")


def test_an_access_outside_shared_memory_is_caught(driver):
    driver.edit = planting(r"global_smem;", "1040;")
    with pytest.raises(BoundsError, match="shared memory"):
        transpose()


def test_a_false_alignment_hint_is_caught(driver):
    x, out = torch.randn(2048 + 3), torch.zeros(2048)
    assert torch.equal(copy(x, out, start=3), x[3:])
    with pytest.raises(AlignmentError, match=r"ld\.global\.v4"):
        copy(x, out, start=3, hint=16)


def test_wrong_inline_assembly_changes_the_result(driver):
    assert dot_of_codes("dp4a.s32.u32 $0, $1, $2, 0;")
    assert not dot_of_codes("dp4a.s32.s32 $0, $1, $2, 0;")
    assert not dot_of_codes("dp4a.s32.u32 $0, $2, $1, 0;")
    assert not dot_of_codes("{ .reg .b32 unset; dp4a.s32.u32 $0, $1, $2, unset; }")


def test_a_binary_is_held_to_what_it_was_compiled_for(driver):
    x, out = torch.randn(2, 1028)
    start = _add[(1,)](x, x, out, 1024)[1, 1, 1]
    start(x.data_ptr() + 16, x.data_ptr(), out.data_ptr(), 1024)
    assert torch.equal(out[:1024], x[4:] + x[:1024])
    for error, arguments in [
        (AlignmentError, (x.data_ptr() + 4, x, out, 1024)),
        (AlignmentError, (x, x, out, 1001)),
        (BoundsError, (16, x, out, 1024)),
        (SimulationError, (x, x, out, 2**32)),
    ]:
        with pytest.raises(error):
            start(*arguments)


def test_a_misaligned_load_is_caught(driver):
    driver.edit = planting(r"(ld\.global\.v4[^;]*\+ )0", r"\g<1>4")
    with pytest.raises(AlignmentError):
        add(4096)


def test_a_missing_barrier_is_caught(driver):
    with pytest.raises(RaceError, match="warp"):
        reverse(1, False)
    with pytest.raises(RaceError, match="block 1"):
        reverse(2, True)
    driver.edit = planting(r"bar\.sync\s+0;", "")
    for kernel in (transpose, lambda: matmul(torch.int8)):
        with pytest.raises(RaceError):
            kernel()


def test_a_wait_that_is_too_short_is_caught(driver):
    driver.edit = planting(r"(cp\.async\.wait_group\s+)(\d+)", lambda m: f"{m[1]}{int(m[2]) + 1}")
    with pytest.raises(RaceError, match="no wait"):
        matmul(torch.int8)


def test_a_wrong_selector_changes_the_result(driver):
    driver.edit = planting(r"(prmt[^;]*)0x5410", r"\g<1>0x4510")
    assert not transpose()


def test_an_unknown_modifier_is_an_error(driver):
    driver.edit = planting(r"add(\.rn)?\.f32", "add.rz.f32")
    with pytest.raises(UnsupportedError, match=r"add\.rz"):
        add(5)


def test_an_unknown_instruction_is_an_error_even_if_it_is_not_reached(driver):
    driver.edit = planting(r"ret;", "ret; trap;")
    with pytest.raises(UnsupportedError, match="trap"):
        add(5)


def test_costs(driver):
    driver.counts_costs = True
    assert add(4096)
    assert matmul(torch.int8)
    sums, product = (each.costs for each in driver.launches)
    assert (sums.loaded_sectors, sums.stored_sectors) == (2 * 4096 // 8, 4096 // 8)
    assert product.multiply_adds == 128 * 64 * 256
    assert product.shared_passes == product.least_shared_passes
