"""Checks a tensor against its `Limit`: in a plain call, in compiled code and in an export."""

import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qops import routes
from qops.quantizer import internals
from qops.quantizer.runtime.tokens import OWNERS, new_token
from qops.quantizer.tracing.signature import is_channels_last
from qops.quantizer.warning import QuantizationWarning
from qops.spec import gpus

Range = tuple[float, float]

# How far outside its range a value may lie, as a share of the range's width. Within this margin it
# is simply clipped.
_MARGIN = 0.5
# The kinds of device that run behind Python, so that a check must not wait for its answer.
ASYNCHRONOUS = ("cuda",)


def _has_order(x: Any) -> bool:
    """Whether `x` is a dense tensor that has a lowest and a highest value."""
    if not isinstance(x, Tensor) or x.is_nested or x.is_sparse:
        return False
    return x.numel() != 0 and not x.is_complex() and x.dtype != torch.bool


class _Extremes:
    """The lowest and highest values that calls have given a limit, kept on the device.

    They only ever widen, and NaN stays, so a fault is not lost however far the device lags behind.
    Compiled code and CUDA graphs can update them too.
    """

    def __init__(self, limit: "Limit", device: torch.device) -> None:
        self.low, self.high, self.fault = limit.low, limit.high, limit.fault
        with torch.inference_mode(False):
            self.none = torch.tensor([math.inf, -math.inf], dtype=torch.float32, device=device)
            self.seen, self.arrived = self.none.clone(), self.none.to("cpu", copy=True)
            self.arrived = self.arrived.pin_memory() if device.type == "cuda" else self.arrived
        self.token = new_token(self)

    def add(self, x: Tensor) -> None:
        low, high = torch.aminmax(x.detach())
        self.seen[0].clamp_(max=low.to(self.seen))
        self.seen[1].clamp_(min=high.to(self.seen))

    def report(self, x: Tensor | None = None) -> bool:
        """Warns of a fault in earlier calls, adds `x`, and starts a copy for the next report."""
        can_read = not gpus.is_capturing(self.seen)
        low, high = self.arrived.tolist()
        if can_read and not (self.low <= low and high <= self.high):
            self.seen.copy_(self.none)
            self.arrived[0], self.arrived[1] = math.inf, -math.inf
            note = f"a recent call's result was wrong, since {self.fault}"
            warnings.warn(note, QuantizationWarning, stacklevel=3)
        if x is not None:
            self.add(x)
        if can_read:
            self.arrived.copy_(self.seen, non_blocking=True)
        return True


@internals.run_while_compiling
def _report_before_each_call(token: str) -> None:
    """Makes a guard report for the code that is being compiled, which runs no Python itself."""
    reference = weakref.ref(extremes := OWNERS[token])
    internals.keep_address(extremes.seen)
    internals.guard_compiled_code(lambda: bool((e := reference()) and e.report()), extremes.fault)


class Limit:
    """The values that one tensor may hold. With no `ranges`, that is anything but NaN.

    Attributes:
        fault: The message for a tensor that breaks the limit.
    """

    def __init__(self, name: str, ranges: Sequence[Range], device: torch.device) -> None:
        self.low, self.high, self.fault = -math.inf, math.inf, f"{name} holds NaN"
        if ranges:
            low, high = min(each[0] for each in ranges), max(each[1] for each in ranges)
            self.low, self.high = low - _MARGIN * (high - low), high + _MARGIN * (high - low)
            self.fault += f" or values far beyond its calibrated range, {low:.3g} to {high:.3g}"
        self._extremes = _Extremes(self, device) if device.type in ASYNCHRONOUS else None

    def is_broken_by(self, x: Any) -> bool:
        """Whether `x` holds NaN or a value outside the limit.

        On CUDA this is always False, so as not to wait for the device, and a later call warns.
        """
        if not _has_order(x):
            return False
        x = x.permute(0, 2, 3, 1) if is_channels_last(x) else x
        if self._extremes is not None:
            return not self._extremes.report(x)
        low, high = torch.aminmax(x.detach())
        return not (self.low <= low.item() and high.item() <= self.high)

    def _holds(self, x: Tensor) -> Tensor | None:
        """A boolean tensor that says whether `x` keeps the limit, or None if all of its kind do."""
        if not _has_order(x):
            return None
        if not x.is_floating_point():
            ends = torch.iinfo(x.dtype)
            if self.low <= ends.min and ends.max <= self.high:
                return None
            low, high = math.ceil(max(self.low, ends.min)), math.floor(min(self.high, ends.max))
            return (x.min() >= low) & (x.max() <= high)
        if self.high == math.inf:
            return ~x.isnan().any()
        # ONNX Runtime's minimum and maximum can overlook NaN, but no sum does.
        return (x.min() >= self.low) & (x.max() <= self.high) & ~x.sum().isnan()

    def check_in_compiled_code(self, x: Tensor) -> None:
        """Adds the check to Dynamo's graph. It raises, but on CUDA a later call warns."""
        if self._extremes is not None and _has_order(x):
            _report_before_each_call(self._extremes.token)
            self._extremes.add(x)
        elif (holds := self._holds(x)) is not None:
            internals.ASSERT(holds, self.fault)

    def gated(self, x: Tensor, in_place: bool = False) -> Tensor:
        """`x`, behind ops that make an exported graph fail if it breaks the limit.

        ONNX and ExecuTorch drop assertions, and any op whose result is not used. So `x` is also
        multiplied by a 1 that is looked up, at an index that is out of bounds for a bad `x`.
        """
        with torch.fx.traceback.annotate({routes.LIMIT: [self.low, self.high, self.fault]}):
            # ExecuTorch's kernels for these ops refuse a channels-last tensor.
            plain = x.contiguous() if is_channels_last(x) else x
            if (holds := self._holds(plain)) is None:
                return x
            internals.ASSERT(holds, self.fault)
            one = x.new_ones(1).index_select(0, (~holds).long().view(1)).view(())
            if in_place:
                return x.mul_(one)
            if plain is x:
                return x * one
            return (plain * one).contiguous(memory_format=torch.channels_last)
