"""The JSON form of a recipe's numbers, which state dicts, files and pickles share."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qops.quantizer.recipe import Gains, Layer, Rounding, Uses

# The format version of state dicts, files and pickles. Adding a rule or an op does not change it,
# since a recipe only lists uses of values by name.
VERSION = 3


class Packer:
    """Encodes layers and uses, which refer by index to shared tables of roundings and gains."""

    def __init__(self) -> None:
        self._gains: dict[tuple[float, ...], int] = {}
        self._roundings: dict[Rounding, int] = {}

    def _rounding(self, rounding: Rounding | None) -> int | None:
        if rounding is None:
            return None
        return self._roundings.setdefault(rounding, len(self._roundings))

    def layer(self, layer: Layer) -> dict[str, Any]:
        """The fields of `layer` other than its codes and scales, which are stored as tensors."""
        numbers = {"axis": layer.axis, "groups": layer.groups, "bits": layer.bits}
        return numbers | {"input": self._rounding(layer.input)}

    def uses(self, uses: Uses) -> dict[str, Any]:
        return {k: use if isinstance(use, str) else self._rounding(use) for k, use in uses.items()}

    def tables(self) -> dict[str, Any]:
        """The roundings met so far, and their gains as little-endian float32 in base64."""
        rows = []
        for each in self._roundings:
            rows.append(
                {key: getattr(each, key) for key in ("scale", "zero_point", "bits", "span")}
            )
            if each.gains:
                index = self._gains.setdefault(each.gains.factors, len(self._gains))
                rows[-1] |= {"gains": index, "trailing": each.gains.trailing}
        gains = [base64.b64encode(np.array(each, "<f4").tobytes()).decode() for each in self._gains]
        return {"roundings": rows, "gains": gains}


class Unpacker:
    """The inverse of `Packer`. It checks each number, since they end up in generated code."""

    def __init__(self, tables: Mapping[str, Any]) -> None:
        factors = [
            tuple(np.frombuffer(base64.b64decode(g), "<f4").tolist()) for g in tables["gains"]
        ]
        self._roundings = []
        for row in tables["roundings"]:
            gains = Gains(factors[row["gains"]], int(row["trailing"])) if "gains" in row else None
            numbers = float(row["scale"]), int(row["zero_point"]), int(row["bits"])
            if row["span"] not in ("calibration", "token", "tensor") or not 1 < numbers[2] <= 16:
                raise ValueError(
                    f"this release has no rounding of {row['bits']} bits by {row['span']}"
                )
            self._roundings.append(Rounding(*numbers, gains, row["span"]))

    def layer(self, row: Mapping[str, Any], codes: Tensor, scales: Tensor) -> Layer:
        axis, groups, bits = (int(row[key]) for key in ("axis", "groups", "bits"))
        rounding = None if row["input"] is None else self._roundings[row["input"]]
        fits = 0 <= axis < codes.ndim and scales.shape == (codes.shape[axis],)
        if not (fits and codes.dtype == torch.int8 and groups > 0 and 1 < bits <= 8):
            raise ValueError(
                f"{codes.dtype} codes of shape {[*codes.shape]} do not fit their scales"
            )
        return Layer(codes, scales.float(), axis, groups, bits, rounding)

    def uses(self, uses: Mapping[str, Any]) -> Uses:
        return {k: use if isinstance(use, str) else self._roundings[use] for k, use in uses.items()}
