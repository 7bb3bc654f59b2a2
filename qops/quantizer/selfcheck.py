"""Compares a new quantized model with the float one, and warns about what it finds."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from qops.graphs.nodes import packet
from qops.ops.work import Work
from qops.quantizer import closeness, names, rehearsal, rules
from qops.quantizer.accuracy import compare_calls, int8_layers
from qops.quantizer.copies import cloned, duplicate, unseen
from qops.quantizer.result.dropin import parts_of
from qops.quantizer.signature import Call
from qops.quantizer.warning import listed
from qops.quantizer.watching import watched

LITTLE = 0.5


def _results(model: nn.Module, calls: list[Call]) -> list[Any]:
    with unseen(model):
        return [cloned(rehearsal.run(model, call)) for call in calls]


def _work(model: nn.Module, call: Call) -> Counter[str]:
    """The multiply-adds that each module runs itself."""
    work, stack = Counter[str](), [""]
    with (
        unseen(model),
        watched(model, lambda path, *_: stack.append(path), lambda _: stack.__delitem__(-1)),
        torch.compiler.set_stance("force_eager"),
        Work(lambda op, result, count: work.update({stack[-1]: count})),
    ):
        rehearsal.run(model, call)
    return +work


def _coverage(model: nn.Module, quantized: nn.Module, call: Call, chosen: bool) -> list[str]:
    layers = [
        chain[0]
        for part in parts_of(quantized).values()
        for chain in int8_layers(part._qops.first.module.graph)
    ]
    # An exported model calls no modules, so its work cannot be told apart.
    if layers and (chosen or isinstance(model, torch.fx.GraphModule)):
        return []
    work = _work(duplicate(model), call)
    int8 = {names.module_path(node) for node in layers if packet(node) in rules.LAYERS}
    left = [path for path, _ in work.most_common() if path not in int8]
    costliest = f" The costliest layers in float are {listed(left)}." * bool(left)
    if not layers:
        return [f"nothing was quantized.{costliest}"]
    share = 1 - sum(work[path] for path in left) / max(work.total(), 1)
    if share < LITTLE:
        return [f"little was quantized: {share:.0%} of the multiply-adds.{costliest}"]
    return []


def findings(model: nn.Module, quantized: nn.Module, calls: list[Call], chosen: bool) -> list[str]:
    """What is wrong on `calls`. `chosen` says that the user picked what stays in float."""
    notes = _coverage(model, quantized, calls[0], chosen)
    # A model that traced whole keeps no state but its buffers, so it need not be copied.
    subject = quantized if "" in parts_of(quantized) else duplicate(quantized)
    if faults := closeness.faults(_results(duplicate(model), calls), _results(subject, calls)):
        layers = sorted(compare_calls(model, quantized, calls).layers, key=lambda each: each.sqnr)
        worst = ", ".join(f"{layer.name!r} ({layer.sqnr:.1f} dB)" for layer in layers[:3])
        more = f"; and {len(faults) - 3} more" * (len(faults) > 3)
        notes.append(
            f"{'; '.join(faults[:3])}{more}. The layers that lose most are {worst}. "
            "qops.compare lists them all, and skip= keeps a layer in float."
        )
    return notes
