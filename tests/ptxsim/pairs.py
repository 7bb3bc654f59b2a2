"""Instructions on two 16-bit values in one register, as the plain instruction on each half."""

import numpy as np

from tests.ptxsim.isa import implements, look_up
from tests.ptxsim.parse import Instruction, Register
from tests.ptxsim.threads import Threads


@implements(r"(add|min|max)\.[su]16x2|(min|max)(\.NaN)?\.b?f16x2")
@implements(r"(add|sub|mul)(\.rn)?\.b?f16x2|(neg|abs|fma\.rn)\.b?f16x2")
def _on_each_half(t: Threads, i: Instruction) -> None:
    opcode, words, halves = i.opcode.removesuffix("x2"), t.sources(i), []
    spare = [Register(f"half {n}", 16) for n in range(len(i.operands))]
    plain = i._replace(opcode=opcode, parts=opcode.split("."), types=[i.types[0][:-2]])
    for shift in (0, 16):
        for register, word in zip(spare[1:], words, strict=True):
            t.put(register, word >> shift)
        look_up(opcode).execute(t, plain._replace(operands=spare))
        halves.append(t.get(spare[0], "b16").astype(np.uint32) << shift)
    t.put(i.operands[0], halves[0] | halves[1])
