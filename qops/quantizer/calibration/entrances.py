"""Finds the parts of a model that read its inputs, in a model that does not trace whole."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from qops.quantizer.copies import duplicate, unseen
from qops.quantizer.tracing.signature import Call
from qops.quantizer.watching import Visit, tensors_in, watched


class _Activations(TorchFunctionMode):
    """Follows which tensors were computed from a weight of `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.found = WeakIdKeyDictionary({p: None for p in model.parameters() if p.ndim > 1})

    def are_in(self, value: Any) -> bool:
        return any(each in self.found for each in tensors_in(value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # `x.to(weight)` takes only the weight's dtype and device.
        if self.are_in(args[0] if func in (Tensor.to, Tensor.type_as) else (args, kwargs)):
            for each in tensors_in(args[0] if func is Tensor.__setitem__ else result):
                self.found[each] = None
        return result


def entrances(model: nn.Module, visit: Visit, parts: Collection[str]) -> set[str]:
    """Those of `parts` whose arguments in `visit` have never passed through a layer."""
    if "" in parts:
        return {""}
    model = duplicate(model)
    activations, called, inner = _Activations(model), set[str](), set[str]()

    def enter(path: str, _: nn.Module, call: Call) -> None:
        (inner if activations.are_in(call) else called).add(path)

    with unseen(model), watched(model, enter), activations:
        visit.run(model)
    return called.intersection(parts) - inner
