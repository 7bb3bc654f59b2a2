"""Instructions that move data between registers and memory."""

from typing import Any

import numpy as np

from tests.ptxsim.errors import UnsupportedError
from tests.ptxsim.isa import implements
from tests.ptxsim.parse import Address, Instruction
from tests.ptxsim.races import IN_FLIGHT
from tests.ptxsim.threads import Array, Threads, dtype_of

_DATA = r"(\.(ca|cg|cs|nc|wb|wt|L1::evict_\w+))*(\.v[24])?\.[bsuf](8|16|32|64)"


def _listed(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


def _shared_rows(t: Threads, who: Array, address: Address, size: int) -> Array:
    addresses = t.addresses(address, "shared")[who]
    if t.costs:
        t.costs.add_shared(who, addresses, size)
    return t.shared.rows(t.block[who], addresses, size)


def _load(t: Threads, who: Array, address: Address, space: str, size: int) -> Array:
    """A row of bytes for every thread. Those that are not among `who` get zeros."""
    values = np.zeros((t.count, size), np.uint8)
    if space == "shared":
        values[who] = t.shared.read(_shared_rows(t, who, address, size), size, t.stamps[who])
    elif len(who):
        addresses = t.addresses(address, space)[who]
        values[who] = t.memory.read(addresses, size, t.stamps[who])
        if t.costs:
            t.costs.add_global(who, addresses, size, stores=False)
    return values


@implements(r"ld\.param\.[bsuf](8|16|32|64)")
def _load_parameter(t: Threads, i: Instruction) -> None:
    target, (name, offset) = i.operands
    t.put(target, t.named[name].view(np.uint8)[offset:].view(dtype_of(i.types[0]))[:1])


@implements(rf"ld\.(global|shared){_DATA}")
def _load_registers(t: Threads, i: Instruction) -> None:
    targets, dtype = _listed(i.operands[0]), dtype_of(i.types[0])
    values = _load(t, t.active, i.operands[1], i.parts[1], len(targets) * dtype.itemsize)
    for target, column in zip(targets, values.view(dtype).T.copy(), strict=True):
        t.put(target, column)


@implements(rf"st\.(global|shared){_DATA}")
def _store_registers(t: Threads, i: Instruction) -> None:
    who, (address, sources) = t.active, i.operands
    values = np.stack([t.each(each, i.types[0])[who] for each in _listed(sources)], 1).view("u1")
    if i.parts[1] == "shared":
        t.shared.write(_shared_rows(t, who, address, values.shape[1]), values, t.stamps[who])
    else:
        addresses = t.addresses(address, "global")[who]
        t.memory.write(addresses, values, t.stamps[who])
        if t.costs:
            t.costs.add_global(who, addresses, values.shape[1], stores=True)


@implements(r"cp\.async\.c[ag]\.shared\.global")
def _start_copy(t: Threads, i: Instruction) -> None:
    """Touching the destination is a race until a wait covers the copy."""
    who, (target, source, size) = t.active, i.operands[:3]
    lengths = t.each(i.operands[-1], "u32")[who]
    if ((lengths != 0) & (lengths != size)).any():
        raise UnsupportedError("a copy that is partly filled with zeros")
    values = _load(t, who[lengths != 0], source, "global", size)[who]
    rows = _shared_rows(t, who, target, size)
    t.shared.write(rows, values, t.stamps[who])
    t.shared.shadow.set_writers(rows, size, np.array([IN_FLIGHT]))
    t.copies.add(who, rows, size)


@implements(r"prefetch\.global\.L2")
def _prefetch(t: Threads, i: Instruction) -> None:
    """No cache is modelled, but the address is checked as a load's would be."""
    if len(who := t.active):
        t.memory.read(t.addresses(i.operands[0], "global")[who], 1, t.stamps[who])


@implements(r"cp\.async\.commit_group")
def _commit_copies(t: Threads, i: Instruction) -> None:
    t.copies.commit(t.active)


@implements(r"cp\.async\.wait_group")
def _wait_for_copies(t: Threads, i: Instruction) -> None:
    for who, rows, size in t.copies.wait(t.active, i.operands[0]):
        t.shared.shadow.set_writers(rows, size, t.stamps[who])


def _row_holders(t: Threads, matrices: int) -> Array:
    """Lane 8m + r gives the address of row r of matrix m."""
    return t.active[t.active % 32 < 8 * matrices]


@implements(r"ldmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16", "warp")
def _load_matrices(t: Threads, i: Instruction) -> None:
    """A warp holds an 8×8 matrix in row order, two elements to a lane."""
    targets, address = i.operands
    rows = _load(t, _row_holders(t, len(targets)), address, "shared", 16)
    matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
    if "trans" in i.parts:
        matrices = matrices.swapaxes(2, 3)
    for m, target in enumerate(targets):
        t.put(target, matrices[:, m].flatten().view(np.uint32))


@implements(r"stmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16", "warp")
def _store_matrices(t: Threads, i: Instruction) -> None:
    address, sources = i.operands
    matrices = np.zeros((t.count // 32, 4, 8, 8), np.uint16)
    for m, source in enumerate(sources):
        matrices[:, m] = t.each(source, "b32").copy().view(np.uint16).reshape(-1, 8, 8)
    if "trans" in i.parts:
        matrices = matrices.swapaxes(2, 3)
    who = _row_holders(t, len(sources))
    values = matrices.reshape(-1, 8)[who].view(np.uint8)
    t.shared.write(_shared_rows(t, who, address, 16), values, t.stamps[who])
