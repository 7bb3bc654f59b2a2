"""Finds the largest modules that trace, by watching the float model run.

Each call of a module is tried unless it is inside one that has traced. So a model that traces
whole is one part, and one that does not is opened level by level.
"""

import warnings
from dataclasses import replace

import torch
from torch import nn
from torch.utils import _pytree as pytree

from qops.quantizer import rehearsal
from qops.quantizer.calibration import Calibrator
from qops.quantizer.capture import Untraceable
from qops.quantizer.copies import duplicate, tensors
from qops.quantizer.options import Options
from qops.quantizer.result.dropin import with_parts
from qops.quantizer.result.part import Part
from qops.quantizer.signature import Call
from qops.quantizer.watching import unwatched, watched


def _type_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def _versions(module: nn.Module) -> list[torch.Tensor]:
    return [parameter.double().sum() for parameter in module.parameters()]


class Finder:
    """Calibrates the parts of `model`, which it runs and so may change.

    Attributes:
        refused: Why each module that was tried is no part.
    """

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model, self.options = model, options
        self.calibrators: dict[str, Calibrator] = {}
        self.refused: dict[str, str] = {}
        self._weights: dict[str, list[torch.Tensor]] = {}
        self._inside: str | None = None

    def _trace(self, path: str, module: nn.Module, call: Call) -> None:
        steps = path.split(".") if path else []
        around = [".".join(steps[:count]) for count in range(len(steps) + 1)]
        stack = [(each, _type_name(self.model.get_submodule(each))) for each in around]
        options = self.options
        if path and options.sizes is not False:  # The user's sizes are of the model's inputs.
            options = replace(options, sizes=None)
        twin = unwatched(module)
        inner = list(twin.modules())
        if any(isinstance(each, torch.jit.ScriptModule) for each in inner):
            raise Untraceable("it holds TorchScript")
        if path and any(each._forward_hooks for each in inner):
            raise Untraceable("it has forward hooks, which a graph would not call")
        self.calibrators[path] = Calibrator(twin, call, stack, options)
        self._weights[path] = _versions(module) if path else []

    def _enter(self, path: str, module: nn.Module, call: Call) -> None:
        if self._inside is not None or path in self.refused:
            return
        has_weights = any(value.ndim > 1 for value in tensors(module).values())
        if not (has_weights or not path) or not any(map(torch.is_tensor, pytree.tree_leaves(call))):
            return
        try:
            if path not in self.calibrators:
                self._trace(path, module, call)
            elif path and not all(map(torch.equal, self._weights[path], _versions(module))):
                raise Untraceable("its weights change between calls")
            self.calibrators[path].observe(call)
        except Untraceable as reason:
            if not path and path in self.calibrators:
                raise ValueError(f"a later calibration batch cannot be traced: {reason}") from None
            if not path and self.options.sizes:
                raise ValueError(
                    f"the model does not trace with dynamic_shapes: {reason}"
                ) from None
            self.calibrators.pop(path, None)
            self.refused[path] = str(reason)
        else:
            self._inside = path

    def _leave(self, path: str) -> None:
        if self._inside == path:
            self._inside = None

    def observe(self, call: Call) -> None:
        self._enter("", self.model, call)
        if self._inside is None:
            # torch.cond would compile its branches, hooks and all.
            with (
                watched(self.model, self._enter, self._leave),
                torch.compiler.set_stance("force_eager"),
            ):
                rehearsal.run(self.model, call)
        self._inside = None

    def outermost(self) -> dict[str, Calibrator]:
        """Without the parts inside others, which are there if a module is also called alone."""
        return {
            path: calibrator
            for path, calibrator in self.calibrators.items()
            if not any(path.startswith(f"{other}.") for other in self.calibrators)
        }


def rebuilt_in_parts(part: Part, version: int) -> nn.Module | None:
    """The module, uncalibrated, as a release built it that could not trace it whole."""
    if part.options is None or part.skeleton is None:
        return None
    model = part.float_module()
    finder = Finder(duplicate(model), replace(part.options, version=version))
    finder.observe(part.first.form.blank_call(part.device))
    if "" in finder.calibrators or not finder.calibrators:
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "must run observer")
        parts = {path: each.convert() for path, each in finder.outermost().items()}
    return with_parts(model, parts).to(part.dtype)
