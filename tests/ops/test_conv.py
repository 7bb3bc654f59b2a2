from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import qops
from qops import FLOAT, Epilogue, QParams, QTensor
from qops.ops import schema
from qops.ops.conv import CONV2D
from tests.contract import activate, apply_epilogue, assert_within_step, dequantize
from tests.ops import cases
from tests.ops.cases import (
    DENSE,
    EPILOGUES,
    FORMATS,
    INT8,
    LAYOUTS,
    QUANTIZATIONS,
    UINT8,
    WEIGHTS,
    Operands,
    grid,
    sweep,
)

pytestmark = pytest.mark.oldest

Q = QParams(0.1, 3)

# Input channels, output channels, kernel size and options, one for each kind of kernel.
LAYERS = {
    "aligned": (32, 32, (3, 3), {"padding": 1}),
    "odd": (5, 7, (3, 2), {"padding": (1, 2)}),
    "stem": (3, 16, (3, 3), {"stride": 2, "padding": 1}),
    "depthwise": (16, 16, (3, 3), {"padding": 1, "groups": 16}),
    "grouped": (12, 18, (3, 3), {"padding": 1, "groups": 3}),
    "one_by_one": (24, 20, (1, 1), {}),
    "shuffled": (8, 12, (3, 3), {"padding": 1, "shuffle": 2}),
}


def eager(x, weight, bias=None, padding=0, **options):
    if not isinstance(padding, int | str) and len(padding) == 4:
        top, left, bottom, right = padding
        x, padding = F.pad(x, (left, right, top, bottom)), 0
    return F.conv2d(x, weight, bias, padding=padding, **options)


def check(
    device,
    layer,
    size=(5, 7),
    batch=1,
    layout="channels_last",
    weight_layout="contiguous",
    quantization="rescaled",
    weight="per_channel",
    bias=True,
    epilogue="none",
    form=None,
):
    inputs, outputs, kernel, options = LAYERS[layer] if isinstance(layer, str) else layer
    make, options = Operands(device), dict(options)
    shuffle = options.pop("shuffle", 1)
    q, out = make.quantization(quantization)
    x = make.operand((batch, inputs, *size), q, layout)
    shape = (outputs, inputs // options.get("groups", 1), *kernel)
    weight = make.weight(shape, weight, lambda w: eager(dequantize(x), w, **options), weight_layout)
    bias = make.floats(outputs) if bias else None
    sums = eager(dequantize(x), dequantize(weight), bias, **options)
    shuffled = F.pixel_shuffle(sums, shuffle) if shuffle > 1 else sums
    epilogue = make.epilogue(epilogue, shuffled, outputs)
    result = qops.conv2d(
        x, weight, bias, **options, shuffle=shuffle, epilogue=epilogue, out=out, memory_format=form
    )
    if epilogue.slope is not None:
        # The slope belongs to the convolution's channels, so it is shuffled with them.
        slopes = F.pixel_shuffle(epilogue.slope.view(-1, 1, 1).expand(sums.shape), shuffle)
        values = apply_epilogue(shuffled, Epilogue(residual=epilogue.residual, gain=epilogue.gain))
        values = activate(values, replace(epilogue, slope=slopes))
    else:
        values = apply_epilogue(shuffled, epilogue)
    assert_within_step(result, values, out, form)


@sweep(layer=LAYERS, quantization=QUANTIZATIONS, weight=WEIGHTS, bias=[True, False])
def test_matches_eager(provider, case):
    check(provider, **case)


@grid(layer=LAYERS, weight=["per_tensor", "uint8_per_channel"], quantization=["to_int8"])
def test_weight_zero_points(provider, case):
    check(provider, **case)


@sweep(layer=LAYERS, layout=LAYOUTS, weight_layout=[*DENSE, "strided"], form=FORMATS, batch=[1, 2])
def test_layouts(provider, case):
    check(provider, **case)


@sweep(epilogue=EPILOGUES, layer=LAYERS, quantization=["rescaled", "float"], layout=DENSE)
def test_epilogues(provider, case):
    check(provider, **case)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@sweep(
    window=[
        ((1, 1), {"stride": 2}),
        ((1, 1), {"padding": 1}),
        ((2, 2), {"stride": 2}),
        ((3, 3), {"padding": "valid"}),
        ((3, 3), {"stride": (2, 3), "padding": (0, 1)}),
        ((3, 3), {"dilation": 2, "padding": 2}),
        ((3, 3), {"dilation": (1, 12), "padding": (1, 12)}),
        ((3, 3), {"padding": 4}),
        ((3, 3), {"stride": 2, "padding": (0, 1, 2, 0)}),
        ((2, 4), {"padding": "same"}),
        ((2, 3), {"padding": "same", "dilation": 3}),
        ((1, 7), {"padding": (0, 3)}),
        ((5, 1), {"padding": (2, 0)}),
        ((5, 5), {"stride": 2, "padding": 2}),
        ((7, 7), {"stride": 2, "padding": 3}),
    ],
    channels=[(3, 8, 1), (16, 16, 1), (8, 8, 8), (4, 8, 4)],
    quantization=["rescaled", "highest_zero"],
    weight=["per_channel", "asymmetric"],
)
def test_windows(provider, case):
    (kernel, options), (inputs, outputs, groups), quantization, weight = case.values()
    layer = inputs, outputs, kernel, {**options, "groups": groups}
    check(provider, layer, (7, 9), quantization=quantization, weight=weight)


@sweep(
    inputs=[1, 2, 3, 4, 15, 17, 31, 33, 64, 65],
    outputs=[1, 3, 8, 15, 17, 31, 33, 48, 64, 65],
    size=[(1, 1), (2, 2), (1, 15), (4, 16), (3, 17), (2, 33), (13, 5), (1, 129)],
)
def test_tile_edges(provider, case):
    check(provider, (case["inputs"], case["outputs"], (3, 3), {"padding": 1}), case["size"])


@sweep(channels=[1, 3, 15, 17, 31, 32, 33, 64, 72], kernel=[3, 5], stride=[1, 2], layout=DENSE)
def test_depthwise(provider, case):
    channels, kernel, stride, layout = case.values()
    options = {"stride": stride, "padding": kernel // 2, "groups": channels}
    check(provider, (channels, channels, (kernel, kernel), options), (4, 19), 2, layout)


@sweep(
    shuffle=[2, 3, 4],
    channels=[1, 3, 16, 17],
    groups=["one", "per_pixel"],
    epilogue=["none", "prelu", "add", "gain_add_float", "add_broadcast_prelu", "add_strided"],
    quantization=["rescaled", "float"],
    form=FORMATS,
)
def test_shuffled(provider, case):
    options = dict(case)
    shuffle, channels = options.pop("shuffle"), options.pop("channels")
    groups = 1 if options.pop("groups") == "one" else shuffle
    layer = 12, channels * shuffle**2, (3, 3), {"padding": 1, "shuffle": shuffle, "groups": groups}
    check(provider, layer, (3, 5), 2, **options)


@sweep(
    layer=[(3, 4, (1, 1), {}), (16, 8, (1, 1), {}), (40, 1, (1, 1), {}), (64, 48, (1, 1), {})],
    layout=LAYOUTS,
    size=[(1, 1), (4, 16), (5, 1)],
    epilogue=["none", "add_relu", "add_broadcast_prelu"],
    form=FORMATS,
)
def test_one_by_one(provider, case):
    check(provider, batch=2, **case)


def test_one_by_one_is_a_gemm_on_the_same_memory(triton_device, monkeypatch):
    kernels, calls = schema.triton_kernels(), []
    gemm = kernels.gemm
    monkeypatch.setattr(kernels, "gemm", lambda *values: (calls.append(values), gemm(*values)))
    make = Operands(triton_device)
    x = make.operand((2, 24, 3, 5), Q, "channels_last")
    result = qops.conv2d(x, make.operand((20, 24, 1, 1), Q), out=Q)
    ((rows, *_, out),) = calls
    assert (rows.data.data_ptr(), out.data.data_ptr()) == (x.data.data_ptr(), result.data_ptr())


@grid(layer=LAYERS, codes=["extreme", "random"])
def test_sums_are_exact(provider, case):
    """16-bit intermediates would saturate, and padding is the zero point rather than code 0."""
    inputs, outputs, kernel, options = LAYERS[case["layer"]]
    make, options = Operands(provider), {**options, "shuffle": 1}
    x = make.operand((1, inputs, 4, 6), QParams(1.0, 9, UINT8), "channels_last")
    shape = (outputs, inputs // options.get("groups", 1), *kernel)
    weight = make.operand(shape, QParams(1.0, 0, INT8))
    if case["codes"] == "extreme":
        x.data.fill_(255)
        weight.data.fill_(127)
    result = qops.conv2d(x, weight, **options, out=FLOAT)
    del options["shuffle"]
    exact = eager(dequantize(x).double().cpu(), dequantize(weight).double().cpu(), **options)
    assert torch.equal(result.double().cpu(), exact)


@grid(layer=["aligned", "depthwise", "one_by_one"])
def test_a_reused_weight_follows_its_codes_and_parameters(provider, case):
    inputs, outputs, kernel, options = LAYERS[case["layer"]]
    make = Operands(provider)
    codes = make.codes((1, inputs, 4, 6), INT8)
    shape = (outputs, inputs // options.get("groups", 1), *kernel)
    data, scale = make.codes(shape, INT8), torch.full((outputs,), 0.001, device=provider)

    def compare(x_zero_point, zero_point):
        x = QTensor(codes, QParams(0.02, x_zero_point))
        weight = QTensor(data, QParams(scale, zero_point))
        values = eager(dequantize(x), dequantize(weight), **options)
        assert_within_step(qops.conv2d(x, weight, **options, out=FLOAT), values, FLOAT)

    compare(0, 0)
    compare(40, 0)
    compare(40, -9)
    scale.mul_(2)
    data.copy_(make.codes(shape, INT8))
    compare(40, -9)


def test_empty(provider):
    make = Operands(provider)
    x, weight = make.operand((0, 3, 5, 5), Q), make.operand((4, 3, 3, 3), Q)
    assert qops.conv2d(x, weight, shuffle=2, out=Q).shape == (0, 1, 6, 6)


@pytest.mark.native
@pytest.mark.usefixtures("three_threads")
@grid(layer=LAYERS, layout=DENSE)
def test_threaded(provider, case):
    check(provider, size=(61, 67), batch=2, epilogue="add_relu", **case)


@pytest.mark.huge
@grid(groups=[1, 16])
def test_more_than_2_31_elements(provider, case):
    make, options = Operands(provider), {"padding": (0, 1), **case}
    x = make.huge((129, 16, 1024, 1024), Q, "channels_last")
    weight = make.operand((16, 16 // case["groups"], 1, 3), QParams(0.002))
    result = qops.conv2d(x, weight, **options, out=Q)
    assert result.numel() > 2**31
    for image in (slice(0, 1), slice(127, 129)):
        values = eager(dequantize(x.with_data(x.data[image])), dequantize(weight), **options)
        assert_within_step(result[image], values, Q)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def layers_and_sizes(draw):
    groups, shuffle = draw(st.sampled_from([1, 1, 2, 5])), draw(st.sampled_from([1, 1, 1, 2]))
    inputs, outputs = draw(st.just((1, 1)) | pairs(1, 20 // groups))
    kernel, dilation, spare = draw(pairs(1, 4)), draw(pairs(1, 2)), draw(pairs(1, 9))
    options = {"stride": draw(pairs(1, 3)), "padding": draw(pairs(0, 3)), "dilation": dilation}
    options.update(groups=groups, shuffle=shuffle)
    size = [(k - 1) * gap + more for k, gap, more in zip(kernel, dilation, spare, strict=True)]
    return (inputs * groups, outputs * groups * shuffle**2, kernel, options), size


@given(
    layer_and_size=layers_and_sizes(),
    options=st.fixed_dictionaries(
        {
            "batch": st.integers(1, 2),
            "layout": cases.layouts,
            "weight_layout": cases.layouts,
            "quantization": cases.quantizations,
            "weight": cases.weights,
            "bias": st.booleans(),
            "epilogue": cases.epilogues,
            "form": cases.formats,
        }
    ),
)
@pytest.mark.sampled
def test_any_case(provider, layer_and_size, options):
    check(provider, *layer_and_size, **options)


@grid(shuffle=[1, 2])
@pytest.mark.compiled
def test_opcheck(device, case):
    make = Operands(device)
    q, out = make.quantization("tensors")
    x = make.operand((2, 6, 7, 9), q, "channels_last")
    weight = make.weight((8, 3, 3, 3), "asymmetric_per_channel", torch.abs)
    window = [2, 1], [1, 0, 1, 2], [1, 2]
    epilogue = Epilogue("prelu", slope=make.floats(8))
    cases.opcheck(
        CONV2D, x, weight, make.floats(8), *window, 2, case["shuffle"], epilogue, out, None
    )


@pytest.mark.parametrize(
    ("x", "weight", "options", "message"),
    [
        ((4, 5, 5), (6, 4, 3, 3), {}, "x must have 4"),
        ((1, 4, 5, 5), (6, 4, 3), {}, "weight must have 4"),
        ((1, 4, 5, 5), (6, 3, 3, 3), {}, "weight of shape"),
        ((1, 4, 5, 5), (5, 2, 3, 3), {"groups": 2}, "groups=2"),
        ((1, 4, 2, 5), (6, 4, 3, 3), {}, "x of shape .* smaller"),
        ((1, 4096, 3, 3), (1, 4096, 3, 3), {}, "weight sums"),
        *(
            ((1, 4, 5, 5), (6, 4, 3, 3), options, next(iter(options)))
            for options in (
                {"groups": 0},
                {"stride": 0},
                {"stride": (1, 1, 1)},
                {"stride": 2**40},
                {"dilation": 0},
                {"padding": -1},
                {"padding": (1, 1, 1)},
                {"padding": "full"},
                {"padding": "same", "stride": 2},
                {"shuffle": 2},
                {"shuffle": 0},
                {"bias": torch.ones(1)},
            )
        ),
    ],
)
def test_errors(x, weight, options, message):
    make = Operands("cpu")
    with pytest.raises(ValueError, match=message):
        qops.conv2d(make.operand(x, Q), make.operand(weight, Q), **options, out=Q)


@sweep(
    weight=WEIGHTS,
    quantization=["rescaled", "to_int8", "narrow", "float", "tensors"],
    stride=[(1, 1), (2, 2), (1, 3), (2, 1)],
    padding=[1, 0, (3, 0, 1, 2)],
    epilogue=["none", "relu6", "add_broadcast_prelu"],
)
def test_depthwise_3x3_on_runs_of_channels(provider, case):
    case = dict(case)
    options = {"stride": case.pop("stride"), "padding": case.pop("padding"), "dilation": (1, 2)}
    check(provider, (20, 20, (3, 3), options | {"groups": 20}), (11, 6), 2, **case)
