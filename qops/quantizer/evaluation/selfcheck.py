"""Compares a new quantized model with the float one, and warns about what it finds."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from qops import routes
from qops.graphs.nodes import packet
from qops.native import library
from qops.ops.providers import uses_triton
from qops.ops.work import Work
from qops.quantizer.copies import device_of_model, duplicate, unseen
from qops.quantizer.evaluation.comparison import compare_visits
from qops.quantizer.evaluation.layers import int8_layers
from qops.quantizer.graph import names, ops
from qops.quantizer.runtime.part import parts_of
from qops.quantizer.warning import listed
from qops.quantizer.watching import Visit, watched

# We warn if less than this share of the multiply-adds runs in int8.
LITTLE = 0.5


def results(model: nn.Module, visits: list[Visit]) -> list[Any]:
    """Runs `visits` unfused, which needs no kernel library. Pass a copy: models may keep state."""
    with unseen(model), routes.unfused():
        return [visit.run(model) for visit in visits]


def quick_results(model: nn.Module, visits: list[Visit]) -> list[Any]:
    """Like `results`, but several times as fast where the CPU's kernels can run."""
    device = device_of_model(model)
    if device.type != "cpu" or uses_triton(device) or not library.path("torch").exists():
        return results(model, visits)
    with unseen(model):
        return [visit.run(model) for visit in visits]


def _work(model: nn.Module, visit: Visit) -> Counter[str]:
    """The multiply-adds that each module runs itself."""
    work, stack = Counter[str](), [""]
    with (
        unseen(model),
        watched(model, lambda path, *_: stack.append(path), lambda _: stack.__delitem__(-1)),
        Work(lambda op, result, count: work.update({stack[-1]: count})),
    ):
        visit.run(model)
    return +work


def coverage(model: nn.Module, quantized: nn.Module, visit: Visit, chosen: bool) -> list[str]:
    """A warning if little runs in int8. `chosen` says that the user picked what stays in float."""
    layers = [
        chain[0]
        for part in parts_of(quantized).values()
        for chain in int8_layers(part.accelerators[0].module.graph)
    ]
    # An exported model calls no submodules, so its work cannot be counted per module.
    if layers and (chosen or isinstance(model, torch.fx.GraphModule)):
        return []
    work = _work(duplicate(model), visit)
    int8 = {names.module_path(node) for node in layers if packet(node) in ops.LAYERS}
    left = [path for path, _ in work.most_common() if path not in int8]
    costliest = f" The costliest layers in float are {listed(left)}." if left else ""
    if not layers:
        return [f"nothing was quantized.{costliest}"]
    share = 1 - sum(work[path] for path in left) / max(work.total(), 1)
    if share < LITTLE:
        return [f"little was quantized: {share:.0%} of the multiply-adds.{costliest}"]
    return []


def losses(
    model: nn.Module, quantized: nn.Module, visits: list[Visit], faults: list[str]
) -> list[str]:
    """Warns of the `faults` in the results for `visits`, and names the layers to blame."""
    if not faults:
        return []
    layers = sorted(compare_visits(model, quantized, visits).layers, key=lambda each: each.sqnr)
    worst = ", ".join(f"{layer.name!r} ({layer.sqnr:.1f} dB)" for layer in layers[:3])
    more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
    return [
        f"{'; '.join(faults[:3])}{more}. The layers that lose most are {worst}. "
        "qops.compare lists them all, and skip= keeps a layer in float."
    ]
