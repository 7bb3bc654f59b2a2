"""dq or float → grid_sample → epilogue → optional q"""

from typing import Any

from inductor_patterns.chain import Chain
from inductor_patterns.declining import require
from inductor_patterns.epilogue import absorb_epilogue
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import is_fused
from qops.ops.grid_sample import GRID_PADDINGS, GRID_SAMPLE, GRID_SAMPLERS, SAMPLING_MODES
from qops.spec.values import NO_EPILOGUE


@pattern(Stage.MOVEMENT, GRID_SAMPLERS)
def grid_sample(chain: Chain, source: Any, grid: Any, mode: int, padding: int, align: bool) -> None:
    x, epilogue = chain.operand(source, "input"), absorb_epilogue(chain, NO_EPILOGUE)
    out = chain.absorb_quantize()
    is_beside_ours = any(map(is_fused, (source, *chain.last.users)))
    require(
        is_beside_ours or not (x.qparams.is_float and out.is_float),
        "neither its input nor its result is quantized",
    )
    chain.fuse(GRID_SAMPLE, x, grid, SAMPLING_MODES[mode], GRID_PADDINGS[padding], align, epilogue)
