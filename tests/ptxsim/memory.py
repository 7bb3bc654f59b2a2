"""Global and shared memory, with every access checked for bounds, alignment and races."""

import ctypes
from collections.abc import Iterable, Iterator

import numpy as np

from tests.ptxsim.errors import AlignmentError, BoundsError, RaceError
from tests.ptxsim.parse import SHARED_BASE
from tests.ptxsim.races import Shadow

Array = np.ndarray
_WIDEST = 16


def _check_alignment(addresses: Array, size: int) -> None:
    if (off := addresses & (size - 1)).any():
        raise AlignmentError(f"{size} bytes at {int(addresses[off.argmax()]):#x}")


class Region:
    """Bytes that are accessed as rows of a matrix, whose width is the size of the access."""

    def __init__(self, data: Array) -> None:
        self.data, self.shadow = data, Shadow(len(data))

    def read(self, rows: Array, size: int, stamps: Array) -> Array:
        self.shadow.read(rows, size, stamps)
        return self.data.reshape(-1, size).take(rows, 0)

    def write(self, rows: Array, values: Array, stamps: Array) -> None:
        matrix = self.data.reshape(-1, values.shape[1])
        self.shadow.write(rows, values.shape[1], stamps, matrix.take(rows, 0) != values)
        matrix[rows] = values
        if (matrix.take(rows, 0) != values).any():
            raise RaceError("threads store different values at one address")


class SharedMemory(Region):
    """One stretch for each block, which starts out as noise."""

    def __init__(self, blocks: int, size: int) -> None:
        self._size, self._pitch = size, -(-size // _WIDEST) * _WIDEST
        super().__init__(
            np.random.default_rng(0).integers(256, size=blocks * self._pitch, dtype="u1")
        )

    def rows(self, block: Array, addresses: Array, size: int) -> Array:
        offsets = addresses - SHARED_BASE
        if (outside := (offsets < 0) | (offsets + size > self._size)).any():
            offset = offsets[outside.argmax()]
            raise BoundsError(f"{size} bytes at {offset} in {self._size} bytes of shared memory")
        _check_alignment(offsets, size)
        return (block * self._pitch + offsets) // size


class GlobalMemory:
    """This process's own memory, within the `spans` of addresses that a launch was given."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        merged: list[list[int]] = []
        for start, stop in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], stop)
            elif start < stop:
                merged.append([start, stop])
        self._starts, self._stops = np.array(merged or [[0, 0]], np.int64).T
        self._regions: dict[int, Region] = {}

    def _split(self, addresses: Array, size: int) -> Iterator[tuple[Region, Array, Array]]:
        """For each span that is touched: its region, which accesses, and their rows."""
        spans = np.maximum(np.searchsorted(self._starts, addresses, "right") - 1, 0)
        starts, stops = self._starts[spans], self._stops[spans]
        if (outside := (addresses < starts) | (addresses + size > stops)).any():
            i = outside.argmax()
            offset, length = addresses[i] - starts[i], stops[i] - starts[i]
            raise BoundsError(f"{size} bytes at {offset} from a tensor of {length} bytes")
        _check_alignment(addresses, size)
        for span in np.flatnonzero(np.bincount(spans)).tolist():
            base = int(self._starts[span]) // _WIDEST * _WIDEST
            if span not in self._regions:
                length = -(-(int(self._stops[span]) - base) // _WIDEST) * _WIDEST
                memory = (ctypes.c_uint8 * length).from_address(base)
                self._regions[span] = Region(np.frombuffer(memory, np.uint8))
            chosen = spans == span
            yield self._regions[span], chosen, (addresses[chosen] - base) // size

    def read(self, addresses: Array, size: int, stamps: Array) -> Array:
        values = np.empty((len(addresses), size), np.uint8)
        for region, chosen, rows in self._split(addresses, size):
            values[chosen] = region.read(rows, size, stamps[chosen])
        return values

    def write(self, addresses: Array, values: Array, stamps: Array) -> None:
        for region, chosen, rows in self._split(addresses, values.shape[1]):
            region.write(rows, values[chosen], stamps[chosen])
