"""Which kernel takes a product, and that each is exact when it is forced."""

import pytest
import torch
import torch.nn.functional as F

import qops
from qops import FLOAT, QParams, QTensor
from qops.native import library
from tests.ops.cases import INT8, UINT8
from tests.programs import with_kernel

pytestmark = pytest.mark.native


def operands(inputs, outputs, size, side=20, groups=1):
    x = torch.randint(256, (1, inputs, side, side), dtype=UINT8)
    weight = torch.randint(-128, 128, (outputs, inputs // groups, size, size), dtype=INT8)
    return x.contiguous(memory_format=torch.channels_last), weight


def kernel_for(x, weight, zero_point=3, groups=1):
    """After checking that its sums are exact."""
    codes, filters = QTensor(x, QParams(1.0, zero_point, UINT8)), QTensor(weight, QParams(1.0))
    result, kernel = with_kernel(lambda: qops.conv2d(codes, filters, groups=groups, out=FLOAT))
    exact = F.conv2d(x.double() - zero_point, weight.double(), groups=groups)
    assert torch.equal(result, exact.float())
    return kernel


@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [("one_column", (16, 1, 1)), ("few_rows", (40, 24, 1, 1)), ("tiles", (3, 24, 5))],
)
def test_shapes_pick_their_kernels(provider, kernel, sizes):
    assert kernel_for(*operands(*sizes)) in (kernel, "matrix_unit" * (kernel == "tiles"))


@pytest.mark.parametrize("side", [7, 9, 13, 60])
@pytest.mark.parametrize("size", [3, 5, 7])
def test_depthwise(provider, size, side):
    assert kernel_for(*operands(43, 43, size, side, groups=43), groups=43) == "depthwise"


@pytest.mark.parametrize("sizes", [(16, 1, 1), (40, 24, 1, 1), (4, 2, 1), (64, 64, 3)])
def test_the_general_kernel_takes_any_shape(provider, force, sizes):
    force("tiles")
    assert kernel_for(*operands(*sizes)) == "tiles"


def test_short_rows(isa):
    if isa in ("portable", "neon_dot", "neon_i8mm"):
        pytest.skip("its vectors hold one row at most")
    assert kernel_for(*operands(3, 3, 1)) == "short_rows"


def test_the_matrix_unit(isa):
    found = kernel_for(*operands(64, 70, 1))
    assert (found == "matrix_unit") == (isa in ("amx", "neon_i8mm"))


def test_winograd_takes_wide_layers(isa):
    found = kernel_for(*operands(64, 64, 3, 34))
    assert (found == "winograd") == (isa != "amx" and not isa.startswith("neon"))


@pytest.mark.parametrize(("inputs", "fits"), [(115, True), (116, False)])
@pytest.mark.parametrize("zero_point", [0, 255])
def test_winograd_stops_where_its_sums_would_overflow(isa, force, inputs, fits, zero_point):
    force("winograd")
    x, weight = operands(inputs, 8, 3, 6)
    x[:], weight[0], weight[1] = 255 - zero_point, 127, -127
    found = kernel_for(x, weight, zero_point)
    assert (found == "winograd") == (fits and not isa.startswith("neon"))


@pytest.mark.parametrize("name", ["portable", "avx2", "avx512", "avx512_vnni", "amx", "neon_i8mm"])
def test_any_cap_runs_on_any_processor(monkeypatch, force, name):
    monkeypatch.setenv("QOPS_MAX_ISA", name)
    force("tiles")
    assert kernel_for(*operands(8, 8, 1)) == "tiles"


@pytest.mark.parametrize("variable", ["QOPS_KERNEL", "QOPS_MAX_ISA"])
def test_an_unknown_name_is_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "fastest")
    with pytest.raises(ValueError, match=f"{variable} must be one of .*'fastest'"):
        library.serve()
