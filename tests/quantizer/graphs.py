"""Small models, and ways to read a quantized graph."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qops
from qops.quantizer.graph.marks import adds_gains


class Net(nn.Module):
    """A model made of a function and the modules that it finds on its first argument."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs=4, outputs=4, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def norm(channels=4, kind=nn.BatchNorm2d, **options):
    """A batch norm that is far from the identity."""
    layer = kind(channels, **options)
    for value in (*layer.parameters(), *layer.buffers()):
        if value.is_floating_point():
            nn.init.uniform_(value, 0.5, 2)
    return layer


def sqnr(truth, value):
    """Of the worst output."""
    pairs = zip(tree_leaves(truth), tree_leaves(value), strict=True)
    return min(20 * torch.log10(a.norm() / (a - b).norm()).item() for a, b in pairs)


def op(node):
    return getattr(node.target, "__name__", "").split(".")[0]


def nodes(module, name):
    return [node for node in module.graph.nodes if op(node) == name]


def reads(node):
    """For each tensor argument: "int8" for an activation, "weight", or "float"."""
    kinds = {"tensor": "int8", "token": "int8", "channel": "weight"}
    sources = [arg.args[0] if adds_gains(arg) else arg for arg in node.all_input_nodes]
    return [kinds.get(op(arg).removeprefix("dequantize_per_"), "float") for arg in sources]


def outline(module):
    """The graph's tensor ops in order, with Q for each rounding of an activation."""
    words = [
        "Q" if op(node) == "quantize_per_tensor" else op(node)
        for node in module.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
        and not (op(node).startswith(("dequantize", "sym_")) or adds_gains(node))
    ]
    return " ".join(words)


def checked(model, x, floor=30, **options):
    """`model` quantized on `x`, after checking that it stays close to float."""
    quantized = qops.quantize(model, [x], **options)
    with torch.no_grad():
        assert sqnr(model.eval()(x.clone()), quantized(x.clone())) > floor
    return quantized


def followed(model, x):
    """`model` before one more layer, since nothing behind the last layer is rounded."""
    return nn.Sequential(model, nn.Linear(model(x.clone()).shape[-1], 8))


def kernels_in(function, *args, **kwargs):
    """The qops ops that a plain call runs, in order."""
    found = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            found.extend([func.overloadpacket.__name__] * (func.namespace == "qops"))
            return func(*args, **(kwargs or {}))

    with Watcher():
        function(*args, **kwargs)
    return found
