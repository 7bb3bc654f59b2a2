"""On the GPU, fuses narrow convolutions and the arithmetic around them into "walks".

A walk is one kernel launch that takes each pixel through several ops, and keeps the values between
them in registers (see `qops.spec.walk`). Narrow layers are memory-bound, so the aim is never to
store a float tensor only for the next launch to quantize it or add to it.
"""

import functools
import operator

import torch
from torch.fx import Graph, Node

from inductor_patterns.editing import erase_unused, insert
from inductor_patterns.layout import ANY_LAYOUT
from inductor_patterns.mutation import Writes
from inductor_patterns.respell import spread
from inductor_patterns.targets import aten, is_fused
from inductor_patterns.walks.groups import Group, find_groups
from inductor_patterns.walks.members import SHUFFLES, TARGETS, eager_format, is_noted, named
from inductor_patterns.walks.padding import ops_to_pad, pad_op, sliced
from inductor_patterns.walks.recomputing import repeat_layers
from inductor_patterns.walks.resizes import resizes_for, split_epilogues
from inductor_patterns.walks.steps import Steps, dtype_name
from qops.graphs.nodes import layout_readers, same_shape, value
from qops.ops.conv import CONV2D
from qops.ops.prepared import pack_filters, sum_codes
from qops.ops.providers import uses_triton
from qops.ops.walk import WALK
from qops.routes import HALF_STREAMS
from qops.spec.values import whole_words
from qops.spec.walk import RUN, Result


def _bypass_metadata_readers(graph: Graph) -> None:
    """Removes or redirects the users that only ask for a tensor's size or dtype.

    Such a user would end a walk, and force the tensor to be stored.
    """
    for node in graph.find_nodes(op="call_function", target=aten.type_as.default):
        x, like = (value(each) for each in node.args)
        if (x.dtype, x.device) == (like.dtype, like.device):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        while (x := node.all_input_nodes[0]).target in TARGETS and x.target is not CONV2D.overload:
            same = [n for n in x.all_input_nodes if _has_shape_of(n, x)]
            if not same:
                break
            node.replace_input_with(x, same[0])


def _has_shape_of(node: Node, other: Node) -> bool:
    return torch.is_tensor(value(node)) and same_shape(value(node), value(other))


def _is_worth_a_launch(group: Group, multiplied: set[Node], is_eager: bool) -> bool:
    """Whether `group` should become a walk. `multiplied` holds the inputs of walks' convolutions.

    Inductor does as well on arithmetic alone, but would not pad the channels for the next walk's
    convolution. Without Inductor, fusing any two ops saves a launch.
    """
    is_layer = bool(group.weights) or not multiplied.isdisjoint(group.frames)
    return is_layer or (is_eager and len(group.frames) > 1)


def _result(node: Node, group: Group, walked: set[Node], between: set[Node]) -> tuple[Result, int]:
    """How a walk stores `node`, and with how many channels.

    `walked` holds all walks' nodes, and `between` the ops that run on padded channels. A result
    that one of those reads, and no op outside qops, is channels-last with padded channels.
    """
    dtype, channels = value(node).dtype, value(node).shape[1]
    readers = [each for each in layout_readers(node) if each not in group.frames]
    is_wanted = any(each in walked or each in between for each in readers)
    if is_wanted and all(each in walked or is_fused(each) for each in readers):
        is_stream = dtype == torch.float32 and walked.issuperset(readers)
        if is_stream and all(is_noted(each, HALF_STREAMS) for each in readers):
            dtype = torch.float16
        pitch = whole_words(channels, RUN if group.frames[node].shuffle == 1 else 1)
        return Result(dtype_name(dtype), True), pitch
    form = (is_fused(node) and named(node).memory_format) or eager_format(node)
    return Result(
        dtype_name(dtype), ANY_LAYOUT in node.meta or form == torch.channels_last
    ), channels


def _replace(group: Group, stored: dict[Node, tuple[Result, int]], steps: Steps) -> None:
    """Replaces the nodes of `group` with one walk, which writes the results `stored`."""
    nodes = sorted(group.frames)
    for node, (_, channels) in stored.items():
        steps.store(node, channels)
    if stored:
        # A channels-last shuffled result is best stored with its colours last. That reorders the
        # filters, which works only if the convolution does the shuffle itself.
        reorders = not any(each.target in SHUFFLES for each in nodes) and any(
            result.channels_last and group.frames[n].shuffle > 1
            for n, (result, _) in stored.items()
        )
        plan = steps.finish([result for result, _ in stored.values()], reorders)
        # Inserted at the last member, the call inherits that node's module and annotations.
        call = insert(nodes[-1], WALK, steps.tensors, steps.numbers, plan.dump())
        for i, node in enumerate(stored):
            whole = insert(nodes[-1], operator.getitem, call, i, result=value(call)[i])
            result = sliced(whole, node, nodes[-1], steps.padded)
            node.replace_all_uses_with(result, lambda user: user not in group.frames)
    erase_unused([*nodes, *steps.resizes])


def fuse_walks(graph: Graph, is_frozen: bool = False, is_eager: bool = False) -> None:
    """Replaces the GPU's narrow convolutions, and the arithmetic around them, with walks.

    With `is_frozen`, weights are packed and summed by separate nodes, which can be constant-folded.
    `is_eager` says that the graph will run without Inductor.
    """
    layers = graph.find_nodes(op="call_function", target=CONV2D.overload)
    if not (layers := [each for each in layers if uses_triton(value(each).device)]):
        return
    reached, writes = spread(layers, TARGETS), Writes(graph)
    for node in reached:
        writes.make_out_of_place(node)
    _bypass_metadata_readers(graph)
    split_epilogues(graph, writes)
    groups = find_groups(graph, writes)
    multiplied = {named(n).x for each in groups for n in each.frames if n.target is CONV2D.overload}
    groups = [each for each in groups if _is_worth_a_launch(each, multiplied, is_eager)]
    repeat_layers(groups, writes)
    resizes = {group: resizes_for(group, writes) for group in groups}
    walked = {node for group in groups for node in (*group.frames, *resizes[group])}
    (between, feeders), padded = ops_to_pad(graph, groups, walked, writes), dict[Node, Node]()

    @functools.cache
    def prepare(weight: Node) -> tuple[Node, Node]:
        first = min(weight.users)
        return insert(first, pack_filters, weight, RUN), insert(first, sum_codes, weight)

    ends = {max(group.frames): group for group in groups}
    for last in sorted([*ends, *between, *feeders]):
        if last not in ends:
            pad_op(last, padded, last in between)
            continue
        group = ends[last]
        read = [node for node in sorted(group.frames) if node.users.keys() - group.frames.keys()]
        stored = {node: _result(node, group, walked, between) for node in read}
        steps = Steps(group.frames, padded, resizes[group], prepare if is_frozen else None)
        _replace(group, stored, steps)
    erase_unused(padded)
