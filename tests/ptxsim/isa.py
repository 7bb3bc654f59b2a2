"""The table from opcodes to the functions that execute them."""

import functools
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from tests.ptxsim.parse import Instruction
from tests.ptxsim.threads import Threads

Execute = Callable[[Threads, Instruction], None]
# Which threads must all have arrived before an instruction runs.
Scope = Literal["thread", "warp", "warpgroup", "block"]


class Entry(NamedTuple):
    execute: Execute
    scope: Scope


_TABLE: dict[str, Entry] = {}


def implements(pattern: str, scope: Scope = "thread") -> Callable[[Execute], Execute]:
    """`pattern` must match the whole opcode, so that no modifier is ignored by accident."""

    def register(execute: Execute) -> Execute:
        _TABLE[pattern] = Entry(execute, scope)
        return execute

    return register


@functools.cache
def look_up(opcode: str) -> Entry | None:
    return next((entry for pattern, entry in _TABLE.items() if re.fullmatch(pattern, opcode)), None)
