"""One layer of an LSTM: a GEMM over the whole input, then one launch for all the time steps.

Sequences are independent, so each program takes a few of them from start to end, and never waits
for another program.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qops.spec.kernels import Direction
from qops.spec.values import NO_EPILOGUE, Epilogue, QParams, QTensor
from qops.triton.codes import (
    Input,
    PerChannel,
    Weight,
    input_of,
    per_channel,
    per_channel_of,
    weight_of,
)
from qops.triton.epilogue import EpilogueArgs, _activate, epilogue_args_of
from qops.triton.gemm import gemm_of_bytes
from qops.triton.launch import launch
from qops.triton.products import centre_weights, loads_of, sum_products
from qops.triton.tiles import Tile
from qops.triton.views import Factors, View, address, divide, view_of, with_unit

# Every view in this file has the axes (time step, feature, sequence or weight row, unused).
_SEQUENCES, _ROWS = (0, 2, 1, None), (None, 1, 0, None)
_UNSCALED = QParams(1.0)
_WORDS_TILE = Tile(16, 256, depth=128, warps=8, stages=3, registers=255)
_BYTES_TILE = Tile(16, 128, depth=32, warps=8, x_loads="bytes", weight_loads="bytes")
_ROUNDED_COLUMNS = tl.constexpr(128)
_INFINITY = tl.constexpr(float("inf"))


class _Inputs(NamedTuple):
    """The input's contribution to the gates: `products * scales + bias`, with a scale per row."""

    products: View
    scales: View
    bias: PerChannel


class _State(NamedTuple):
    """The recurrent state, and the scratch memory that each time step uses."""

    h: View
    c: View
    unprojected: View  # The hidden state before its projection. With no projection, it is `h`.
    codes: Input  # The quantized `h` or `unprojected`, whichever is being multiplied.
    cells: Factors
    outputs: Factors


@triton.jit
def _round_rows(
    source: View, rows: tl.tuple, target: View, row: tl.tensor, has_row: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Quantizes rows of `source` symmetrically into `row` of `target`, and returns their scales.

    `rows` holds the time step and the sequence of each row.
    """
    within = tl.arange(0, _ROUNDED_COLUMNS)[None, :]
    reach = tl.full((row.shape[0], _ROUNDED_COLUMNS), 2.0**-100, tl.float32)
    for first in range(0, width, _ROUNDED_COLUMNS):
        column = first + within
        places = address(source, (rows[0], column, rows[1], 0))
        values = tl.load(places, has_row & (column < width), other=0.0)
        reach = tl.maximum(reach, tl.where(values == values, tl.abs(values), _INFINITY))
    largest = tl.max(reach, 1)[:, None]
    largest = tl.where(largest < _INFINITY, largest, float("nan"))
    most = tl.full(largest.shape, 127.0, tl.float32)
    inverse = tl.div_rn(most, largest)
    for first in range(0, width, _ROUNDED_COLUMNS):
        column = first + within
        mask = has_row & (column < width)
        values = tl.load(address(source, (rows[0], column, rows[1], 0)), mask)
        # Adding 1.5 × 2**23 rounds half to even and leaves the integer in the low bits.
        codes = (values * inverse + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(address(target, (0, column, row, 0)), codes, mask)
    return tl.div_rn(largest, most)


@triton.jit(do_not_specialize=["count", "batch"])
def _input_kernel(
    x: View,
    codes: View,
    scales: tl.tensor,
    count: tl.tensor,
    batch: tl.tensor,
    width: tl.tuple,
    tile: tl.constexpr,
) -> None:
    """Quantizes each of the `count` rows of `x` [T, B, I] to int8, and stores its scale."""
    row = tl.program_id(0).to(tl.int64) * tile.rows + tl.arange(0, tile.rows)[:, None]
    scale = _round_rows(x, divide(row, batch), codes, row, row < count, width[0] * width[1])
    tl.store(scales + row, scale, row < count)


@triton.jit
def _multiply(
    codes: Input,
    rows: tl.tuple,
    weight: Weight,
    channel: tl.tensor,
    has_channel: tl.tensor,
    terms: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """`codes @ weight.T` for the weight rows `channel`, as floats with only the weight's scale."""
    starts = (address(codes.view, (0, 0, rows[0], 0)), rows[1])
    columns = (address(weight.view, (0, 0, channel[:, None], 0)), has_channel[:, None])
    sums = sum_products(codes.view, starts, weight.view, columns, (0, terms), terms, tile)
    sums = centre_weights(sums, codes, starts, weight, channel, has_channel, terms)
    return sums.to(tl.float32) * per_channel(weight.scale, channel[None, :], has_channel[None, :])


@triton.jit(do_not_specialize=["length", "batch", "backwards"])
def _steps_kernel(
    inputs: _Inputs,
    weight: Weight,
    bias: tl.tuple,
    projection: Weight,
    state: _State,
    out: View,
    sigmoid: EpilogueArgs,
    tanh: EpilogueArgs,
    length: tl.tensor,
    batch: tl.tensor,
    backwards: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Runs one direction of a layer over `length` time steps, `tile.rows` sequences per program.

    Each step computes the gates `i, f, g, o = inputs[t] + h @ weight.T + bias`, and then
    `c = sigmoid(f) * c + sigmoid(i) * tanh(g)` and `h = sigmoid(o) * tanh(c)`. It projects h if
    there is a `projection`, and stores it in `out` [T, B, P].

    A tile's columns hold the four gates of each of its cells in turn. The state passes from step to
    step through global memory, where barriers order its writes and reads.
    """
    cells, outputs = state.cells[0] * state.cells[1], state.outputs[0] * state.outputs[1]
    row = tl.program_id(0) * tile.rows + tl.arange(0, tile.rows)[:, None]
    has_row, column = row < batch, tl.arange(0, tile.columns)
    for step in range(length):
        t = tl.where(backwards != 0, length - 1 - step, step)
        input_scale = tl.load(address(inputs.scales, (t, 0, row, 0)), has_row)
        scale = _round_rows(state.h, (0, row), state.codes.view, row, has_row, outputs)
        tl.debug_barrier()
        for first in range(0, cells, tile.columns // 4):
            channel, exists = column % 4 * cells + first + column // 4, first + column // 4 < cells
            gates = _multiply(state.codes, (row, has_row), weight, channel, exists, outputs, tile)
            channel, exists = channel[None, :], exists[None, :]
            products = tl.load(address(inputs.products, (t, channel, row, 0)), has_row & exists)
            gates = tl.fma(gates, scale, per_channel(bias, channel, exists))
            gates += tl.fma(products, input_scale, per_channel(inputs.bias, channel, exists))
            i_and_g, f_and_o = tl.split(gates.reshape(tile.rows, tile.columns // 4, 2, 2))
            i, g = tl.split(i_and_g)
            f, o = tl.split(f_and_o)
            cell = first + tl.arange(0, tile.columns // 4)[None, :]
            index, mask = (t, cell, row, 0), has_row & (cell < cells)
            c = tl.load(address(state.c, index), mask) * _activate(f, sigmoid, 0.0)
            c += _activate(i, sigmoid, 0.0) * _activate(g, tanh, 0.0)
            h = _activate(o, sigmoid, 0.0) * _activate(c, tanh, 0.0)
            # Several warps may hold one cell, and each must read it before any writes.
            tl.debug_barrier()
            tl.store(address(state.c, index), c, mask)
            tl.store(address(state.unprojected, index), h, mask)
            if projection is None:
                tl.store(address(out, index), h, mask)
        tl.debug_barrier()
        if projection is not None:
            scale = _round_rows(state.unprojected, (0, row), state.codes.view, row, has_row, cells)
            tl.debug_barrier()
            for first in range(0, outputs, tile.columns):
                output = first + column
                projected = scale * _multiply(
                    state.codes, (row, has_row), projection, output, output < outputs, cells, tile
                )
                place, inside = (t, output[None, :], row, 0), has_row & (output < outputs)[None, :]
                tl.store(address(state.h, place), projected, inside)
                tl.store(address(out, place), projected, inside)
            tl.debug_barrier()


def _run_steps(products: Tensor, scales: Tensor, direction: Direction, backwards: bool) -> None:
    h, c, projection = direction.h, direction.c, direction.projection
    (length, batch, outputs), cells = direction.out.shape, c.shape[1]
    codes = input_of(QTensor(torch.empty_like(c, dtype=torch.int8), _UNSCALED), _ROWS)
    unprojected = h if projection is None else torch.empty_like(c)
    floats = view_of(h, _ROWS), view_of(c, _ROWS), view_of(unprojected, _ROWS)
    weight = weight_of(direction.state_weight, None, _ROWS)
    projecting = projection and weight_of(projection, None, _ROWS)
    runs = [(codes.view, outputs), (weight.view, outputs)]
    runs += [(projecting.view, cells)] if projecting else []
    words = all(loads_of(*run) == "words" for run in runs)
    tile = _WORDS_TILE if words else _BYTES_TILE
    biases = direction.input_bias, direction.state_bias
    input_bias, state_bias = (per_channel_of(0.0 if each is None else each) for each in biases)
    launch(
        _steps_kernel,
        tile.programs(batch, 1),
        tile,
        h.device,
        _Inputs(view_of(products, _SEQUENCES), view_of(scales, _SEQUENCES), input_bias),
        *(weight, state_bias, projecting),
        _State(*floats, codes, with_unit(cells), with_unit(outputs)),
        view_of(direction.out, _SEQUENCES),
        *(epilogue_args_of(Epilogue("sigmoid")), epilogue_args_of(Epilogue("tanh"))),
        *(length, batch, int(backwards)),
    )


def lstm_layer(x: Tensor, directions: Sequence[Direction]) -> None:
    length, batch, width = x.shape
    count, channels = length * batch, directions[0].input_weight.data.shape[0]
    codes = x.new_empty(1, count, width, dtype=torch.int8)
    scales, products = x.new_empty(length, batch, 1), x.new_empty(length, batch, channels)
    views, tile = (view_of(x, _SEQUENCES), view_of(codes, _SEQUENCES)), Tile(16, 1)
    arguments = *views, scales, count, batch, with_unit(width)
    launch(_input_kernel, tile.programs(count, 1), tile, x.device, *arguments)
    for backwards, direction in enumerate(directions):
        weight = direction.input_weight.with_data(direction.input_weight.data[None])
        result = QTensor(products.view(1, count, channels))
        gemm_of_bytes(QTensor(codes, _UNSCALED), weight, None, NO_EPILOGUE, result)
        _run_steps(products, scales, direction, bool(backwards))
