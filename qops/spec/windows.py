"""Swin's window partition and its reverse, fused into the order in which an op stores its rows."""

import math
from collections.abc import Sequence

# [a, b, c, d, y, x, Y, X], or None to leave the rows in order. Each row is a token, and the tokens
# form images of height a·b and width c·d. Each image is rolled by (y, x), and then permuted from
# [a, b, c, d] to [a, c, b, d]. The new image, of height a·c and width b·d, is rolled by (Y, X).
Windows = Sequence[int] | None


def check_windows(windows: Windows, rows: int) -> None:
    if windows is None:
        return
    if len(windows) != 8 or not all(n > 0 for n in windows[:4]) or rows % math.prod(windows[:4]):
        raise ValueError(f"windows {list(windows)} do not fit {rows} rows")
    a, b, c, d, *shifts = windows
    if not all(-n <= s <= n for s, n in zip(shifts, (a * b, c * d, a * c, b * d), strict=True)):
        raise ValueError(f"windows {list(windows)} roll by more than an image")
