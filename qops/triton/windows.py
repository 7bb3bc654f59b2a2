"""The row permutation of a fused window partition, as `qops.spec.windows` defines it."""

import triton
import triton.language as tl

from qops.triton.views import divide, unravel


@triton.jit
def destination(first: tl.tensor, row: tl.tensor, rows: tl.tensor, windows: tl.tuple) -> tl.tuple:
    """The (batch, row) at which `row` of batch `first` is stored. Each batch has `rows` rows."""
    if windows is not None:
        a, b, c, d = windows[0], windows[1], windows[2], windows[3]
        image, y, x = unravel(first * rows + row, a * b, c * d)
        i, j = divide(divide(y + windows[4] + a * b, a * b)[1], b)
        k, m = divide(divide(x + windows[5] + c * d, c * d)[1], d)
        y = divide(i * c + k + windows[6] + a * c, a * c)[1]
        x = divide(j * d + m + windows[7] + b * d, b * d)[1]
        first, row = divide((image * (a * c) + y) * (b * d) + x, rows)
    return first, row
