"""What `quantize` was given, as far as it decides what is rounded."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from qops.quantizer.graph.names import Selector, selectors

ObserverName = Literal["minmax", "histogram"]

_FEWEST_SEVEN_BIT_INPUTS = 8


@dataclass(frozen=True)
class Options:
    """`sizes` is the argument `dynamic_shapes`."""

    skip: list[Selector] = field(default_factory=list)
    rules: Mapping[Any, Any] | None = None
    observer: ObserverName = "minmax"
    dynamic: bool = False
    weight_bits: int = 8
    sizes: Any = None

    def __post_init__(self) -> None:
        if self.observer not in ("minmax", "histogram"):
            raise ValueError(f"observer must be 'minmax' or 'histogram', not {self.observer!r}")
        if self.observer != "minmax" and self.dynamic:
            raise ValueError("observer must be 'minmax' with dynamic=True or qat=True")
        if self.weight_bits not in (7, 8):
            raise ValueError(f"weight_bits must be 7 or 8, not {self.weight_bits!r}")

    def __deepcopy__(self, memo: Any) -> "Options":
        return self

    @staticmethod
    def of(skip: Selector | Iterable[Selector], **others: Any) -> "Options":
        return Options(selectors(skip), **others)

    @property
    def is_plain(self) -> bool:
        """Whether a file can hold it."""
        has_names = all(isinstance(each, str) for each in self.skip)
        return has_names and not self.rules and self.sizes in (None, False)

    @property
    def is_repairable(self) -> bool:
        """Whether the user has left it to us which values are rounded, and over which range."""
        return not (self.rules or self.dynamic) and self.observer == "minmax"

    def sizes_for(self, path: str) -> Any:
        """The user's sizes are those of the whole model's inputs."""
        return None if path and self.sizes is not False else self.sizes

    def bits_for(self, shape: Any, axis: int) -> int:
        """Depthwise layers and those that read a photo would lose a bit and gain no speed."""
        is_narrow = len(shape) > 1 and shape[1 if axis == 0 else 0] < _FEWEST_SEVEN_BIT_INPUTS
        return 8 if is_narrow else self.weight_bits
