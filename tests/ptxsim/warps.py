"""Barriers, and exchanges between the lanes of a warp."""

import numpy as np

from tests.ptxsim.errors import UnsupportedError
from tests.ptxsim.isa import implements
from tests.ptxsim.parse import Instruction
from tests.ptxsim.races import BARRIER
from tests.ptxsim.threads import Threads

_REDUCTIONS = {
    **{"add": np.add, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}


def _require_all_lanes(t: Threads, i: Instruction) -> None:
    if (t.each(i.operands[-1], "s32")[t.active] != -1).any():
        raise UnsupportedError("a mask that names only some lanes")


@implements(r"(bar|barrier)\.sync(\.aligned)?", "block")
def _barrier(t: Threads, i: Instruction) -> None:
    if len(i.operands) > 1:
        raise UnsupportedError("a barrier for only some warps")
    t.stamps[t.active] += BARRIER


@implements(r"bar\.warp\.sync", "warp")
def _warp_barrier(t: Threads, i: Instruction) -> None:
    _require_all_lanes(t, i)


@implements(r"shfl\.sync\.(bfly|idx|up|down)\.b32", "warp")
def _shuffle(t: Threads, i: Instruction) -> None:
    _require_all_lanes(t, i)
    lane, mode = t.tid % 32, i.parts[2]
    b, c = t.get(i.operands[2], "s32") & 31, t.get(i.operands[3], "s32")
    segment = c >> 8 & 31
    first = lane & segment
    bound = first | c & 31 & ~segment
    source = {"bfly": lane ^ b, "idx": first | b & ~segment, "up": lane - b, "down": lane + b}[mode]
    source = np.where(source >= bound if mode == "up" else source <= bound, source, lane)
    t.put(i.operands[0], t.each(i.operands[1], "b32")[t.everyone - lane + source])


@implements(r"redux\.sync\.((add|min|max)\.[su]32|(and|or|xor)\.b32)", "warp")
def _reduce(t: Threads, i: Instruction) -> None:
    _require_all_lanes(t, i)
    values = t.each(i.operands[1], i.types[0]).reshape(-1, 32)
    t.put(i.operands[0], _REDUCTIONS[i.parts[2]].reduce(values, 1, values.dtype).repeat(32))
