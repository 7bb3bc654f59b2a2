"""A way to store a result's rows that splits an image into windows, or joins them again."""

import math
from collections.abc import Sequence

# [a, b, c, d, y, x, Y, X], or None for rows in their own order. Each image of a·b by c·d rows is
# rolled by (y, x), and its order [a, b, c, d] becomes [a, c, b, d]. That image of a·c by b·d rows
# is then rolled by (Y, X).
Windows = Sequence[int] | None


def check_windows(windows: Windows, rows: int) -> None:
    if windows is None:
        return
    if len(windows) != 8 or not all(n > 0 for n in windows[:4]) or rows % math.prod(windows[:4]):
        raise ValueError(f"windows {list(windows)} do not fit {rows} rows")
    a, b, c, d, *shifts = windows
    if not all(-n <= s <= n for s, n in zip(shifts, (a * b, c * d, a * c, b * d), strict=True)):
        raise ValueError(f"windows {list(windows)} roll by more than an image")
