"""Runs a launch: schedules the threads of a few blocks at a time through the instructions."""

from collections.abc import Sequence

import numpy as np

# Importing these fills the table of instructions.
from tests.ptxsim import floats, integers, pairs, tensor_cores, transfers, warps  # noqa: F401
from tests.ptxsim.costs import Costs
from tests.ptxsim.errors import SimulationError, UnsupportedError
from tests.ptxsim.isa import look_up
from tests.ptxsim.memory import GlobalMemory
from tests.ptxsim.parse import Instruction, Kernel
from tests.ptxsim.threads import Array, Threads

_THREADS_AT_ONCE = 4096
_BRANCHES = ("bra", "bra.uni", "brx.idx", "ret")


def _guarded(t: Threads, i: Instruction, mask: Array | None) -> Array | None:
    if i.guard is None:
        return mask
    passes = t.each(i.guard, "pred") != i.negated
    return passes if mask is None else passes & mask


def _is_ready(t: Threads, i: Instruction, mask: Array | None) -> bool:
    """Whether every warp or block that has a thread at `i` has all its threads there."""
    if mask is None or i.opcode in _BRANCHES:
        return True
    sizes = {"thread": 1, "warp": 32, "warpgroup": 128, "block": t.block_size}
    groups = mask.reshape(-1, sizes[look_up(i.opcode).scope])
    return bool((groups == groups[:, :1]).all())


def _run_stretch(kernel: Kernel, t: Threads, at: int, waiting: dict[int, Array]) -> None:
    """Takes the threads that wait `at` an instruction up to a branch, or to others that wait."""

    def send(threads: Array, place: int) -> None:
        if threads.any():
            waiting[place] = threads | waiting.get(place, False)

    threads = waiting.pop(at)
    mask = None if threads.all() else threads
    while at not in waiting and _is_ready(t, i := kernel.instructions[at], mask):
        t.mask = _guarded(t, i, mask)
        at += 1
        if i.opcode in _BRANCHES:
            leaving = threads if t.mask is None else t.mask
            if i.opcode == "brx.idx":
                index, table = t.each(i.operands[0], "u32"), kernel.tables[i.operands[1]]
                if (leaving & (index >= len(table))).any():
                    raise SimulationError(f"{kernel.name}: no such target, in `{i.text}`")
                for each, label in enumerate(table):
                    send(leaving & (index == each), kernel.labels[label])
            elif i.opcode != "ret":
                send(leaving, kernel.labels[i.operands[0]])
            threads = threads & ~leaving
            break
        try:
            if i.guard and not _is_ready(t, i, t.mask):
                raise SimulationError("a predicate holds back some of the threads that it needs")
            if t.mask is None or t.mask.any():
                look_up(i.opcode).execute(t, i)
        except SimulationError as error:
            raise type(error)(f"{kernel.name}: {error}, in `{i.text}`") from None
    send(threads, at)


def _run_blocks(kernel: Kernel, t: Threads) -> None:
    """The earliest threads go first, so that those which a branch has parted meet again."""
    waiting = {0: np.ones(t.count, bool)}
    while waiting:
        ready = [at for at, who in waiting.items() if _is_ready(t, kernel.instructions[at], who)]
        if not ready:
            text = kernel.instructions[min(waiting)].text
            raise SimulationError(f"{kernel.name}: only some threads reach `{text}`")
        _run_stretch(kernel, t, min(ready), waiting)


def _require_known(kernel: Kernel) -> None:
    """Even an instruction that no thread reaches must be known."""
    if unknown := sorted(
        opcode
        for opcode in {each.opcode for each in kernel.instructions}
        if opcode not in _BRANCHES and look_up(opcode) is None
    ):
        raise UnsupportedError(f"{kernel.name}: unknown instructions {', '.join(unknown)}")


def run(
    kernel: Kernel,
    grid: Sequence[int],
    block_size: int,
    shared_bytes: int,
    parameters: dict[str, Array],
    memory: GlobalMemory,
    costs: Costs | None = None,
) -> None:
    _require_known(kernel)
    blocks, step = np.arange(np.prod(grid)), _THREADS_AT_ONCE // block_size
    with np.errstate(all="ignore"):
        for first in range(0, len(blocks), step):
            some = blocks[first : first + step]
            state = Threads(grid, some, block_size, shared_bytes, parameters, memory, costs)
            _run_blocks(kernel, state)
