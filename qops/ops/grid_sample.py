"""Reads an image at positions that another tensor gives, as flow nets and DySample do."""

from typing import Protocol

import torch
from torch import Tensor
from torch.fx import Node

from qops.graphs.nodes import argument, shape_of
from qops.ops.checks import check_epilogue, check_image, check_operand
from qops.ops.layout import expand_epilogue, new_result
from qops.ops.schema import EPILOGUE, OPERAND, Op, plain
from qops.spec.choices import check_choice, choices
from qops.spec.values import NO_EPILOGUE, Epilogue, QParams, QTensor

# In the order of the numbers that ATen's op takes for them.
SAMPLING_MODES = ("bilinear", "nearest")
GRID_PADDINGS = choices("grid_padding", ("zeros", "border", "reflection"))
_MAX_SIDE = 2**24  # Beyond it, float32 cannot tell neighbouring pixels apart.


class Kernels(Protocol):
    def grid_sample(
        self,
        x: QTensor,
        grid: Tensor,
        mode: str,
        padding_mode: str,
        align_corners: bool,
        epilogue: Epilogue,
        out: QTensor,
    ) -> None:
        """Samples codes or floats [N, C, H, W] at `grid` [N, H', W', 2], into [N, C, H', W'].

        A coordinate c reads the pixel `(c + 1) * size / 2 - 0.5`, as one fused multiply-add, or
        with `align_corners` the pixel `(c + 1) * (size - 1) / 2`. Nearest rounds half to even.
        """


def grid_sample(
    x: QTensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    epilogue: Epilogue = NO_EPILOGUE,
    out: QParams,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Samples images at the positions in a grid, as `F.grid_sample` does.

    Args:
        x: Codes or floats [N, C, H, W].
        grid: float32 [N, H', W', 2], with (x, y) positions where -1 to 1 spans the image.
        mode: "bilinear" or "nearest".
        padding_mode: "zeros", "border" or "reflection". With "bilinear" and "zeros", a position
            that is not finite gives NaN.
        align_corners: Whether -1 and 1 are the centres of the corner pixels, or their outer edges.
        epilogue: What to apply before the result is quantized.
        out: The quantization of the result, which is [N, C, H', W'].
        memory_format: The layout of the result, by default contiguous.
    """
    return GRID_SAMPLE(x, grid, mode, padding_mode, align_corners, epilogue, out, memory_format)


def _allocate(
    x: QTensor,
    grid: Tensor,
    mode: str,
    padding_mode: str,
    align_corners: bool,
    epilogue: Epilogue,
    out: QParams,
    memory_format: torch.memory_format | None,
) -> Tensor:
    device = x.data.device
    check_operand("x", x, device)
    check_image("x", x.data)
    check_choice("mode", mode, SAMPLING_MODES)
    check_choice("padding_mode", padding_mode, GRID_PADDINGS)
    batch, channels, *sides = x.data.shape
    # A symbolic size is checked when the kernel is called, so that tracing leaves it free.
    if any(isinstance(side, int) and side > _MAX_SIDE for side in sides):
        raise ValueError(f"x must be at most {_MAX_SIDE} pixels high and wide, got {sides}")
    if grid.dtype != torch.float32:
        raise TypeError(f"grid must be float32, got {grid.dtype}")
    if grid.device != device:
        raise ValueError(f"grid must be on {device}, got {grid.device}")
    if grid.dim() != 4 or grid.shape[0] != batch or grid.shape[3] != 2:
        raise ValueError(f"grid must have shape [{batch}, H, W, 2], got {list(grid.shape)}")
    shape = batch, channels, *grid.shape[1:3]
    check_epilogue(epilogue, device, shape, channels)
    return new_result(x.data, shape, out, memory_format or torch.contiguous_format)


def _compute(
    kernels: Kernels,
    x: QTensor,
    grid: Tensor,
    mode: str,
    padding_mode: str,
    align_corners: bool,
    epilogue: Epilogue,
    out: QTensor,
) -> None:
    epilogue = expand_epilogue(epilogue, out.data.shape, out.data.shape[1])
    kernels.grid_sample(x, grid, mode, padding_mode, align_corners, epilogue, out)


GRID_SAMPLE = Op(
    "grid_sample",
    {
        "x": OPERAND,
        "grid": plain("Tensor"),
        "mode": plain("str"),
        "padding_mode": plain("str"),
        "align_corners": plain("bool"),
        "epilogue": EPILOGUE,
    },
    _allocate,
    _compute,
)


def _obstacle(node: Node) -> str | None:
    if len(shape_of(node.args[0])) != 4:
        return "its input is not [N, C, H, W]"
    return None if argument(node, 2) < len(SAMPLING_MODES) else "it samples bicubically"


GRID_SAMPLERS = GRID_SAMPLE.replaces(
    "grid_sampler grid_sampler_2d", role="if read", obstacle=_obstacle, coordinates=(1,)
)
