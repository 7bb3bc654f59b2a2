"""Finds two accesses to one byte, one of them a write, that no barrier orders.

A stamp says who made an access and when: the block, the barriers it had passed, and the warp.
"""

from collections.abc import Iterator

import numpy as np

from tests.ptxsim.errors import RaceError

Array = np.ndarray

SEVERAL_WARPS = 63
BARRIER = 64
_BLOCK_SHIFT = 32
_SEVERAL_BLOCKS, IN_FLIGHT = -1, -2


def first_stamps(block: Array, warp: Array) -> Array:
    return (block.astype(np.int64) + 1) << _BLOCK_SHIFT | warp


def _elsewhere(old: Array, new: Array) -> Array:
    return (old != 0) & ((old ^ new) >> _BLOCK_SHIFT != 0)


def _beside(old: Array, new: Array) -> Array:
    """Whether two stamps are of one block's different warps, between the same two barriers."""
    several = old & SEVERAL_WARPS == SEVERAL_WARPS
    return ((old ^ new).view(np.uint64) < BARRIER) & ((old != new) | several)


def _describe(stamp: int) -> str:
    if stamp < 0:
        return "a cp.async that no wait has covered" if stamp == IN_FLIGHT else "several blocks"
    warp = stamp & SEVERAL_WARPS
    who = "several warps" if warp == SEVERAL_WARPS else f"warp {warp}"
    return f"{who} of block {(stamp >> _BLOCK_SHIFT) - 1}"


def _refuse(clashes: Array, new: Array, verb: str, old: Array, old_verb: str) -> None:
    if clashes.any():
        row, byte = np.argwhere(clashes)[0]
        first, second = _describe(int(old[row, byte])), _describe(int(new[row, 0]))
        raise RaceError(f"{second} {verb} what {first} {old_verb}, with no barrier between")


class Shadow:
    """The last writer and the latest readers of each byte. An access is `size` bytes at `rows`."""

    def __init__(self, size: int) -> None:
        self._wrote, self._read = np.zeros(size, np.int64), np.zeros(size, np.int64)
        # Most tensors are only read, so reads wait here until there is a write.
        self._early_reads: list[tuple[Array, int, Array]] | None = []

    def read(self, rows: Array, size: int, stamps: Array) -> None:
        if self._early_reads is not None:
            self._early_reads.append((rows, size, stamps))
            return
        new, readers = stamps[:, None], self._read.reshape(-1, size)
        writers = self._wrote.reshape(-1, size).take(rows, 0)
        _refuse(_elsewhere(writers, new) | _beside(writers, new), new, "reads", writers, "wrote")
        old = readers.take(rows, 0)
        readers[rows] = new
        last = readers.take(rows, 0)  # Differs from `new` where threads share a byte.
        crowded = (_beside(old, new) | _beside(last, new)).nonzero()
        readers[rows[crowded[0]], crowded[1]] |= SEVERAL_WARPS
        spread = (_elsewhere(old, new) | _elsewhere(last, new)).nonzero()
        readers[rows[spread[0]], spread[1]] = _SEVERAL_BLOCKS

    def write(self, rows: Array, size: int, stamps: Array, changes: Array) -> None:
        """Writers of equal bytes do not clash. Nor does a block that rewrites what others read."""
        early, self._early_reads = self._early_reads, None
        for access in early or ():
            self.read(*access)
        new = stamps[:, None]
        old = self._read.reshape(-1, size).take(rows, 0)
        _refuse(_elsewhere(old, new) & changes | _beside(old, new), new, "writes", old, "read")
        old = self._wrote.reshape(-1, size).take(rows, 0)
        _refuse((_elsewhere(old, new) | _beside(old, new)) & changes, new, "writes", old, "wrote")
        self.set_writers(rows, size, stamps)

    def set_writers(self, rows: Array, size: int, stamps: Array) -> None:
        self._wrote.reshape(-1, size)[rows] = stamps[:, None]


class Pending:
    """Asynchronous accesses to shared memory, in each thread's commit groups."""

    def __init__(self, threads: int) -> None:
        self._commits = np.zeros(threads, np.int64)
        self._accesses: list[tuple[Array, Array, Array, int]] = []

    def add(self, who: Array, rows: Array, size: int) -> None:
        self._accesses.append((who, self._commits[who], rows, size))

    def commit(self, who: Array) -> None:
        self._commits[who] += 1

    def wait(self, who: Array, but_last: int) -> Iterator[tuple[Array, Array, int]]:
        """Removes the accesses that the wait covers, and yields their threads, rows and size."""
        limits = np.zeros_like(self._commits)
        limits[who] = self._commits[who] - but_last
        accesses, self._accesses = self._accesses, []
        for threads, groups, rows, size in accesses:
            done = groups < limits[threads]
            if done.any():
                yield threads[done], rows[done], size
            if not done.all():
                self._accesses.append((threads[~done], groups[~done], rows[~done], size))
