"""Reads blobs as the manual defines them, and runs hand-written ones."""

import struct
from collections import Counter
from itertools import groupby
from operator import itemgetter

import torch

from qops import QTensor
from qops.graphs.nodes import dim_order
from qops.native import library
from qops.native.blob import Writer, as_tensor
from qops.ops.program import PROGRAM, layout_of

VERSION_1_OPS = ("pixel_shuffle", "pixel_unshuffle", "upsample", "gemm", "conv2d")
LINKS = ("input", "number", "constant", "output", "slice", "permute", "view", "expand")


def nodes_in(blob):
    """Each is a list of the op, the module and the arguments."""
    position = 16

    def item():
        nonlocal position
        tag, position = blob[position], position + 1
        if tag == 0:
            return None
        (word,) = struct.unpack_from("<d" if tag == 2 else "<q", blob, position)
        position += 8 + (word if tag == 3 else 0)
        if tag == 3:
            return blob[position - word : position].decode()
        return [item() for _ in range(word)] if tag == 5 else word

    return item()


def layers_in(blob):
    version, *_, op = struct.unpack_from("<4i", blob, 4)
    ops = [VERSION_1_OPS[op]] if version == 1 else [node[0] for node in nodes_in(blob)]
    return Counter(op for op in ops if op not in (*LINKS, "checked"))


def run_blob(blob, tensors, results, numbers=()):
    """`results` are tensors with the layouts that the program gives."""
    layouts = [number for result in results for number in layout_of(result)]
    return PROGRAM(as_tensor(blob), tensors, list(numbers), layouts)


class Sketch:
    """Writes a program layer by layer, and runs each layer as a direct call on the way."""

    def __init__(self):
        self.writer, self.inputs, self._values = Writer(), [], {}

    def value(self, argument):
        """A tensor that no node made becomes an input."""
        if isinstance(argument, list | tuple):
            return [self.value(each) for each in argument]
        if torch.is_tensor(argument) and argument not in self._values:
            self.inputs.append(argument)
            self._values[argument] = self.writer.add("input", argument.dtype)
        return self._values[argument] if torch.is_tensor(argument) else argument

    def layer(self, op, *values, out, memory_format=None):
        arguments = op.pack([*values, out, memory_format])
        result = op.overload(*arguments)
        name = f"layer{len(self._values)}"
        self._values[result] = self.writer.add(op.name, *self.value(arguments), module=name)
        return QTensor(result, out)

    def link(self, op, x, view, *arguments):
        """`view` is what the op makes of `x`'s data."""
        self._values[view] = self.writer.add(op, self.value(x.data), *arguments)
        return x.with_data(view)

    def narrow(self, x, dim, start, length):
        return self.link("slice", x, x.data.narrow(dim, start, length), dim, start, length, 1)

    def finish(self, *results, order=None):
        """A function that runs the program, whose results have their own layouts or `order`."""
        likes = [
            t if order is None else torch.empty_permuted(t.shape, order, dtype=t.dtype)
            for t in results
        ]
        for result, like in zip(results, likes, strict=True):
            self.writer.add("output", self.value(result), dim_order(like), results=0)
        blob, layouts = as_tensor(self.writer.finish()), [n for t in likes for n in layout_of(t)]
        return lambda: PROGRAM(blob, self.inputs, [], layouts)


def layers_run(function):
    """The op of each layer of a program that `function` runs, in order."""
    with library.timing() as layers:
        function()
    return [op for (op, _), _ in groupby(layers, key=itemgetter(0, 1))]


def with_kernel(function):
    """The result of a function that runs one product, and the kernel that took it."""
    with library.timing() as layers:
        result = function()
    (kernel,) = {kernel for _, _, kernel, _ in layers if kernel}
    return result, kernel
