"""Instructions on two values in one register, as the plain instruction on each half."""

from tests.ptxsim.isa import implements, look_up
from tests.ptxsim.parse import Instruction, Register
from tests.ptxsim.threads import Threads


@implements(r"(add|min|max)\.[su]16x2|(min|max)(\.NaN)?\.b?f16x2")
@implements(r"(add|sub|mul)(\.rn)?\.b?f16x2|(neg|abs|fma\.rn)\.b?f16x2")
@implements(r"((add|sub|mul)(\.rn)?|fma\.rn)\.f32x2")
def _on_each_half(t: Threads, i: Instruction) -> None:
    opcode, bits, halves = i.opcode.removesuffix("x2"), int(i.types[0][-4:-2]), []
    words = [t.get(each, f"b{2 * bits}") for each in i.operands[1:]]
    spare = [Register(f"half {n} of {bits}", bits) for n in range(len(i.operands))]
    plain = i._replace(opcode=opcode, parts=opcode.split("."), types=[i.types[0][:-2]])
    for shift in (0, bits):
        for register, word in zip(spare[1:], words, strict=True):
            t.put(register, word >> shift)
        look_up(opcode).execute(t, plain._replace(operands=spare))
        halves.append(t.get(spare[0], f"b{bits}").astype(f"u{bits // 4}") << shift)
    t.put(i.operands[0], halves[0] | halves[1])
