"""From a float model to a quantized one in one call."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from tqdm.auto import tqdm

from qops.quantizer import names
from qops.quantizer.annotate import ObserverName, QopsQuantizer
from qops.quantizer.batches import Call, batches, calls
from qops.quantizer.capture import capture, flat_inputs
from qops.quantizer.finish import finish
from qops.quantizer.fold import fold, respell_norms
from qops.quantizer.rules import Rule


class _Calibration(torch.fx.Interpreter):
    """Runs a prepared graph, and lets no observer see NaN or inf."""

    def run_node(self, node: Node) -> Any:
        if node.op == "call_module" and isinstance(self.fetch_attr(str(node.target)), ObserverBase):
            source = node.all_input_nodes[0]
            if not self.env[source].isfinite().all():
                place = names.op_names(self.graph).get(source, source.target)
                raise ValueError(f"calibration gives NaN or inf at {place!r}")
        return super().run_node(node)


@torch.no_grad()
def _calibrate(prepared: GraphModule, data: Iterable[Call]) -> None:
    runner = _Calibration(prepared)
    runner.extra_traceback = False
    for call in data:
        runner.run(*flat_inputs(prepared, call), enable_io_processing=False)


def quantize(
    model: torch.nn.Module,
    calibration: Any,
    *,
    skip: names.Selector | Iterable[names.Selector] = (),
    rules: Mapping[Any, Rule | None] | None = None,
    observer: ObserverName = "minmax",
    dynamic: bool = False,
) -> GraphModule:
    """Returns an int8 copy of `model` in eval mode, with the same float inputs and outputs.

    Args:
        model: A float32 model that `torch.export` can trace. It is not changed.
        calibration: An iterable of typical batches, read once. A batch is a tensor, a tuple or
            list of arguments, or a dict of keyword arguments. Items that `forward` has no
            parameter for, such as labels, are left out.
        skip: Module names, globs or module types to keep in float.
        rules: Maps an op to the `Rule` that replaces ours, or to None to keep it in float.
        observer: How an activation's range is chosen, "minmax" or "histogram".
        dynamic: Quantize only Linear and LSTM, with ranges found at run time. `calibration`
            is then one example, used for tracing.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    quantizer = QopsQuantizer(skip=skip, rules=rules, observer=observer, dynamic=dynamic)
    data = batches(model, calibration, "calibration")
    rest = calls(model, data, "calibration")
    first = next(rest)

    traced = capture(model, first)
    # Names such as "block:add_1" count the ops that are left after folding.
    modules = [s for s in quantizer.skip if isinstance(s, type) or ":" not in s]
    fold(traced, keep=set().union(*(names.matches(traced.graph, s) for s in modules)))
    # If torchao saw a batch norm it would fold it regardless, or trace a hundred patterns for it.
    respell_norms(traced, torch.ops.aten.batch_norm)
    prepared = prepare_pt2e(traced, quantizer)
    if dynamic:
        _calibrate(prepared, [first])  # The weights' observers have to run once.
    else:
        total = None
        with suppress(TypeError):  # A DataLoader has __len__ even if its dataset does not.
            total = len(data)  # type: ignore[arg-type]
        with tqdm(chain([first], rest), "Calibrating", total, unit="batch") as progress:
            _calibrate(prepared, progress)
    device = next(filter(torch.is_tensor, pytree.tree_leaves(first))).device
    converted = convert_pt2e(prepared)
    respell_norms(converted, torch.ops.aten.batch_norm.default)
    return finish(converted, device)
