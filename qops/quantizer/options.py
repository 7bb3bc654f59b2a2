"""What `quantize` was given, as far as it shapes the graph."""

from dataclasses import dataclass
from typing import Any

from qops.quantizer.names import Selector

# Of a state dict. It changes whenever the same model and options would give another graph.
VERSION = 2


@dataclass(frozen=True)
class Options:
    """
    Attributes:
        quantizer: All arguments of `QopsQuantizer` but `skip`.
        inline: Opens `no_grad` and `autocast` blocks, which some of version 1 left in float.
        version: Builds the graph that a state dict of this version was taken from.
    """

    skip: list[Selector]
    quantizer: dict[str, Any]
    sizes: Any = None
    inline: bool = True
    version: int = VERSION

    @property
    def is_plain(self) -> bool:
        """Whether a file can hold it."""
        has_names = all(isinstance(each, str) for each in self.skip)
        return has_names and not self.quantizer["rules"] and self.sizes in (None, False)
