"""State dict hooks for pickled models of format version 1, which are plain graph modules.

Those pickles refer to this file and to these two functions by name, so the names must stay.
"""

from typing import Any

import torch
from torch.fx import GraphModule

from qops.quantizer.legacy.state_dicts import RANGES, ranged_nodes, set_ranges


def _save_activations(module: GraphModule, state: dict[str, Any], prefix: str, _: Any) -> None:
    rows = [node.args[1:3] for node in ranged_nodes(module.graph)]
    state[prefix + RANGES] = torch.tensor(rows, dtype=torch.float64, device="cpu").view(-1, 2)


def _load_activations(module: GraphModule, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    *_, missing, _, errors = rest
    rows, count = state.pop(prefix + RANGES, None), len(ranged_nodes(module.graph))
    if rows is None:
        missing.append(prefix + RANGES)
    elif rows.shape != (count, 2):
        errors.append(f"{prefix}{RANGES} has {len(rows)} rows, not {count}")
    else:
        set_ranges(module.graph, rows)
        module.recompile()
