"""A quick slice of the kernels as compiled PTX, against PyTorch. `make ptx` runs the rest."""

import pytest
import torch

import qops
from qops import FLOAT, QParams, QTensor
from qops.triton import devices
from qops.triton.tools.cases import kernel_names
from tests import contract
from tests.inductor_patterns import test_freezing as freezing
from tests.inductor_patterns import test_walks as walks
from tests.ops import test_attention as attention
from tests.ops import test_conv as conv
from tests.ops import test_dynamic as dynamic
from tests.ops import test_gemm as gemm
from tests.ops import test_grid_sample as grid_sample
from tests.ops import test_lookup as lookup
from tests.ops import test_lstm as lstm
from tests.ops import test_norm as norm
from tests.ops import test_pad as pad
from tests.ops import test_pointwise as pointwise
from tests.ops import test_pool as pool
from tests.ops import test_shuffle as shuffle
from tests.ops import test_upsample as upsample
from tests.ops import test_windows as windows
from tests.ops.cases import Operands
from tests.simulator import TARGETS, USUAL

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

NHWC, PADDED = "channels_last", {"padding": 1}


def dynamic_gemm(device):
    x, weight = Operands(device).floats(5, 37), dynamic.random_weight(3, 37, device)
    expected = dynamic.rounded(x) @ contract.dequantize(weight).T
    contract.assert_within_step(qops.dynamic_gemm(x, weight, out=FLOAT), expected, FLOAT)


def tokens(device):
    dynamic.test_rows_with_bias_and_epilogue(device, (5, 37), 20, FLOAT)


# The kernels that each check is there for, and its arguments.
SLICE = {
    "transpose": (shuffle.check, "pixel_shuffle", (1, 16, 2, 16), 2, NHWC, "rescaled"),
    "gather": (shuffle.check, "pixel_unshuffle", (2, 3, 3, 7), 3),
    "doubling": (upsample.check, (1, 3, 4, 16), "nearest"),
    "nearest": (upsample.check, (1, 16, 3, 5), "nearest", (7, 9), NHWC, "rescaled"),
    "bilinear": (upsample.check, (1, 16, 3, 5), "bilinear", (2.0, 2.0), NHWC, "rescaled"),
    "enlarging": (upsample.check, (2, 3, 19, 16), "bilinear", (2.0, 2.0), "contiguous", "to_int8"),
    "pointwise": (pointwise.check, (2, 16, 3, 5), NHWC, "rescaled", "add_relu"),
    "pool": (pool.check, "max", (1, 16, 5, 7), pool.OVERLAP, NHWC),
    "maxima": (pool.check_adaptive_maximum, (2, 16, 7, 9), (2, 4), NHWC),
    "adaptive": (pool.check_adaptive, (2, 16, 7, 7), 1, NHWC),
    "bicubic": (upsample.check, (1, 16, 3, 5), "bicubic", (2.0, 2.0), NHWC, "rescaled"),
    "grid_sample": (grid_sample.check, ((2, 16, 5, 7), (4, 9))),
    "pad": (pad.check, ((2, 16, 5, 7), (1, 2, 2, 1)), "reflect"),
    "layer_norm": (norm.check_rows, (3, 9, 40), "gains", "float"),
    "moments statistics group_norm": (norm.check_groups, ((2, 16, 9, 31), 4)),
    "attention": (attention.check, (2, 2, 1, 49, 70, 30, 30), "windows"),
    "small_nk": (gemm.check, ((38, 16), (8, 16))),
    "one_column": (gemm.check, ((3, 37, 40), (3, 1, 40)), "to_int8"),
    "gemm": (gemm.check, ((130, 272), (112, 272)), "to_int8", "asymmetric_per_channel"),
    "range parameters": (dynamic_gemm,),
    "round_tokens finish_tokens": (tokens,),
    "input steps": (lambda device: lstm.Case(device, 2, 3, 8, 12).check(),),
    "implicit_gemm repack": (conv.check, "stem", (9, 11), 2, "contiguous"),
    "repack_many": (freezing.test_one_launch_prepares_weights_of_any_kind,),
    "pairs": (conv.check, (64, 64, (3, 3), PADDED), (7, 67), 2, NHWC, NHWC),
    "walk": (walks.check_a_gate,),
    "three_by_three": (conv.check, (64, 64, (3, 3), PADDED | {"groups": 64}), (11, 10)),
    "depthwise": (conv.check, (16, 16, (5, 5), {"padding": 2, "groups": 16})),
}


@pytest.mark.usefixtures("largest_tiles", "in_pairs")
@pytest.mark.parametrize("kernels", SLICE)
# The architectures differ in their tensor cores, so CI runs the other kernels on one.
@pytest.mark.long(but=["sm_90-*", "*gemm*", "*-walk", "*-attention", "*-input steps"])
def test_matches_eager(simulated, kernels):
    check, *arguments = SLICE[kernels]
    check(torch.device("cpu"), *arguments)
    launched = {launch.kernel.strip("_") for launch in simulated.launches}
    assert {f"{name}_kernel" for name in kernels.split()} <= launched


@pytest.mark.usefixtures("largest_tiles", "in_pairs")
@pytest.mark.parametrize("simulated", sorted({*TARGETS} - {*USUAL}), indirect=True)
@pytest.mark.parametrize(
    "kernels", ["gemm", "implicit_gemm repack", "walk", "attention", "input steps"]
)
@pytest.mark.long(but=["gemm-sm_1?0"])
def test_the_products_of_the_other_architectures(simulated, kernels):
    test_matches_eager(simulated, kernels)


@pytest.mark.long(but=["sm_90"])
def test_rows_in_windows(simulated):
    for op in (windows.norm, windows.attention):
        windows.test_rows_go_where_the_copies_would_put_them("cpu", op, [2, 2, 3, 5, 4, 7, 5, -3])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=str)
def test_a_table(simulated, dtype):
    lookup.check(torch.device("cpu"), (2, 16, 19, 21), source=dtype, dtype=dtype)


@pytest.mark.long
@pytest.mark.parametrize("head", [30, 128, 256])
def test_attention_of_16_bit_codes(simulated, head):
    shape = 1, 2, 1, 70, 70, head, head
    attention.check(torch.device("cpu"), shape, "bias", attention.WORDS, out=attention.WORDS)


def test_the_slice_holds_every_kernel():
    held = {f"{name}_kernel" for kernels in SLICE for name in kernels.split()}
    assert held == {name.strip("_") for name in kernel_names()}


def test_a_wrong_instruction_is_noticed(simulated):
    simulated.edit = lambda ptx: ptx.replace("max.s", "min.s")
    check, *arguments = SLICE["pool"]
    with pytest.raises(AssertionError, match="not equal"):
        check(torch.device("cpu"), *arguments)


@pytest.mark.parametrize(
    "test", [pool.test_padding_is_below_every_code, gemm.test_gaps_add_nothing]
)
def test_masked_bytes(simulated, test):
    test(torch.device("cpu"))


def costs_of(driver, inputs, outputs, size):
    """Of the last launch of a 3×3 convolution whose input has a zero point, and of its own work."""
    make, driver.counts_costs = Operands("cpu"), True
    x = make.operand((1, inputs, *size), QParams(0.1, -3), NHWC)
    zeros = torch.zeros(outputs, dtype=torch.int32)
    weight = QTensor(make.codes((outputs, inputs, 3, 3), torch.int8), QParams(1e-3, zeros))
    result = qops.conv2d(x, weight, padding=1, out=QParams(0.2, 5))
    return driver.launches[-1], result.numel() * inputs * 9


def test_a_main_loop_takes_only_the_layers_own_products(simulated):
    launch, own = costs_of(simulated, 64, 32, (8, 8))
    assert launch.kernel == "implicit_gemm_kernel"
    assert launch.costs.multiply_adds == own


@pytest.mark.parametrize("simulated", ["sm_90"], indirect=True)
def test_pairs_read_at_most_four_bytes_for_each_that_they_write(simulated):
    """On a smaller GPU, whose programs take five rows each as an H100's do of 270×480."""
    devices.describe.return_value = devices.H100._replace(processors=4)
    launch, own = costs_of(simulated, 64, 64, (10, 512))
    assert launch.kernel == "pairs_kernel"
    assert launch.costs.loaded_bytes <= 4 * 64 * 10 * 512
    # Each of the 8 programs sums its weights once, before its loop.
    assert launch.costs.multiply_adds == own + 8 * 64 * (9 * 64 * 64)
