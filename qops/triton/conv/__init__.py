"""Convolution: repacks the operands for 32-bit loads where needed, and picks a kernel."""

from torch import Tensor

from qops.spec.kernels import Window
from qops.spec.values import Epilogue, Prepared, QTensor, whole_words
from qops.triton import devices, tiles
from qops.triton.codes import input_of, output_of, weight_of
from qops.triton.conv.implicit_gemm import implicit_gemm_kernel
from qops.triton.conv.pairs import pairs_kernel
from qops.triton.conv.pixels import Layer, Sizes, padding_slots
from qops.triton.depthwise import depthwise
from qops.triton.epilogue import epilogue_args_of, fold_clamp
from qops.triton.images import is_channels_last
from qops.triton.launch import launch
from qops.triton.products import is_centred, loads_of, middle_of, phases
from qops.triton.repack import pack_image, prepare_filters
from qops.triton.tiles import Extent, Tile
from qops.triton.tuning import run_tuned
from qops.triton.views import view_of


def _filters(weight: QTensor, needs_sums: bool) -> tuple[Tensor, Tensor | None]:
    """The filters as int8 with contiguous channels padded to 4, and their sums if `needs_sums`."""
    data = weight.data
    if isinstance(weight, Prepared):
        packed, sums = weight.packed, weight.sums if needs_sums else None
    else:
        fits = data.is_signed() and loads_of(view_of(data), data.shape[1]) == "words"
        packed, sums = prepare_filters(data, not fits, needs_sums)
    return data if packed is None else packed.permute(0, 3, 1, 2), sums


def conv2d_of_bytes(
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    shuffle: int,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    """`conv2d` for an 8-bit `x`. `qops.triton.wide` builds the int16 case on it."""
    epilogue, out = fold_clamp(epilogue, out)
    ending = output_of(out), epilogue_args_of(epilogue)
    outputs, inputs = weight.data.shape[0] // groups, weight.data.shape[1]
    if inputs == 1 and shuffle == 1 and outputs < 16:
        depthwise((input_of(x), weight_of(weight, bias, fixed=True), *ending), outputs, window)
        return
    if loads_of(view_of(x.data), inputs) != "words":
        x = x.with_data(pack_image(x.data, groups))
    batch, _, height, width = out.data.shape
    pitch, channels_last = whole_words(inputs), is_channels_last(out.data)
    source, target = (x.data.shape[2], x.data.shape[3]), (height // shuffle, width // shuffle)
    sizes = Sizes(batch, pitch * window.size[0] * window.size[1], source, target)
    centring = middle_of(weight.data.dtype), is_centred(weight)
    layer = Layer(window, groups, inputs, pitch, outputs, shuffle, channels_last, *centring)
    device, gpu = out.data.device, devices.describe(out.data.device)
    pixels = batch * sizes.target[0] * sizes.target[1]
    extent = Extent(groups, pixels, outputs, sizes.terms)
    pairs = batch * -(-sizes.target[1] // 2)

    def run(tile: Tile) -> None:
        codes, sums = _filters(weight, not (tile.in_pairs or is_centred(x)))
        filters = weight_of(weight, bias)._replace(view=view_of(codes, fixed=True))
        operands = input_of(x), filters, *ending, padding_slots(x.data), sizes, layer
        if tile.in_pairs:
            strips = tile.programs(pairs, outputs)
            band = tiles.band_of_pairs(gpu, tile, strips, sizes.target[0])
            programs = strips * -(-sizes.target[0] // band)
            launch(pairs_kernel, programs, tile, device, *operands, band)
            return
        for programs, *phase in phases(out.data, groups * tile.programs(pixels, outputs), tile):
            launch(implicit_gemm_kernel, programs, tile, device, *operands, sums, *phase)

    choices = tiles.tensor_core(gpu, extent, pitch, "words", "words")
    if groups == 1 and (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1)):
        choices = tiles.with_pairs(gpu, choices, pairs, sizes.target[0], pitch, outputs)
    run_tuned("conv", extent, choices, x.data.dtype, out.data, run)
