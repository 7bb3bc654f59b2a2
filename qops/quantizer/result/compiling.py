"""Gets a call out of Dynamo while it traces, without running any of the caller's code."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from qops.quantizer.signature import Call


def example(variable: Any) -> tuple[Call, bool] | None:
    """The call that a `comptime` variable holds, and whether its tensors have their values.

    Only the inputs of Dynamo's graph have any. The others are filled with ones.
    """
    genuine = True

    def real(proxy: torch.fx.Proxy) -> Any:
        nonlocal genuine
        fake = proxy.node.meta["example_value"]
        if not torch.is_tensor(fake):
            return fake.node.hint
        if "grapharg" in proxy.node.meta and not fake._version:
            return proxy.node.meta["grapharg"].example
        genuine = False
        shape = [size if isinstance(size, int) else size.node.hint for size in fake.shape]
        return torch.ones(shape, dtype=fake.dtype, device=fake.device)

    try:
        return pytree.tree_map_only(torch.fx.Proxy, real, variable.as_proxy()), genuine
    except Exception:  # An object, or a size that depends on values: the graph breaks instead.
        return None
