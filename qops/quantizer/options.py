"""The arguments of `quantize` that decide what is quantized, and how."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from qops.quantizer.graph.names import Selector, selectors

ObserverName = Literal["minmax", "histogram"]

_FEWEST_SEVEN_BIT_INPUTS = 8


@dataclass(frozen=True)
class Options:
    """The fields are `quantize`'s arguments of the same names. `sizes` is `dynamic_shapes`."""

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
        """Whether the options are plain data, which a saved file can hold."""
        has_names = all(isinstance(each, str) for each in self.skip)
        return has_names and not self.rules and self.sizes in (None, False)

    @property
    def is_repairable(self) -> bool:
        """Whether a repair may choose other values and ranges, since no option dictates them."""
        return not (self.rules or self.dynamic) and self.observer == "minmax"

    def sizes_for(self, path: str) -> Any:
        """The `dynamic_shapes` for the module at `path`. Only False carries over to submodules."""
        return None if path and self.sizes is not False else self.sizes

    def bits_for(self, shape: Any, axis: int) -> int:
        """The bits for a weight of this `shape`, whose output channels are along `axis`.

        Layers with few input channels, such as depthwise ones and those that read an RGB image,
        keep 8 bits, since 7 would not make them faster.
        """
        is_narrow = len(shape) > 1 and shape[1 if axis == 0 else 0] < _FEWEST_SEVEN_BIT_INPUTS
        return 8 if is_narrow else self.weight_bits
