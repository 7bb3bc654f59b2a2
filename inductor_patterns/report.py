"""The report of what was fused, and of why the rest was not."""

import operator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_patterns import float_gemms, internals
from inductor_patterns.chain import DECLINED, FUSED, follower
from inductor_patterns.epilogue import ACTIVATIONS, ADDS
from inductor_patterns.operands import dequantize_behind
from inductor_patterns.targets import DEQUANTIZE, QUANTIZE, is_copy, is_fused, is_view, namespace
from qops.graphs.mutation import storage_id
from qops.graphs.nodes import module_name, op_name, value
from qops.ops.lstm import LSTM
from qops.ops.pointwise import POINTWISE
from qops.routes import Route

NOT_QUANTIZED = "its inputs are not quantized"

_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv)
# The names of ops that do no arithmetic, and so are not listed as float work.
_NO_ARITHMETIC = ("clone", "contiguous", "reshape", "flatten", "getitem", "getattr", "dropout")


@dataclass(frozen=True)
class Fused:
    """A qops op that replaces one or more of the model's ops.

    Attributes:
        module: The name of the module that the op came from, or "" for the model itself.
        op: The name of the qops op, such as `"conv2d"`.
        replaces: The names of the ops that it replaces, in graph order.
        bits: 16 for a convolution or a GEMM that reads a 16-bit input, or one byte of such an
            input. Otherwise 8.
    """

    module: str
    op: str
    replaces: tuple[str, ...]
    bits: int = 8


@dataclass(frozen=True)
class Skipped:
    """An op that stays in float.

    Attributes:
        module: The name of the module that the op came from. It is "" for the model itself, and for
            ops that ran outside the compiled graphs.
        op: The name of the op, such as `"softmax"`.
        reason: Why it was not fused.
        followers: The names of the activations and adds after it that stay in float with it.
        multiply_adds: The multiply-adds that it did during the call of `explain`.
    """

    module: str
    op: str
    reason: str
    followers: tuple[str, ...] = field(default=(), compare=False)
    multiply_adds: int = field(default=0, compare=False)


@dataclass
class Report:
    """What was fused in a model and what stays in float. It prints as a table.

    Multiply-adds are those of convolutions, matrix products, attention and recurrent layers. Only
    `explain` fills in the counts and the routes.

    Attributes:
        fused: The qops ops, in graph order.
        skipped: The ops that stay in float. `explain` lists the costliest first.
        multiply_adds: All the multiply-adds of the call, inside and outside the compiled graphs.
        int8_multiply_adds: Those of them that run in int8.
        routes: For a model from `qops.quantize`, whether each traced module ran by its calibrated
            trace or layer by layer, and why.
    """

    fused: list[Fused] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    multiply_adds: int = 0
    int8_multiply_adds: int = 0
    routes: list[Route] = field(default_factory=list)

    @property
    def int8_share(self) -> float:
        """The fraction of the multiply-adds that run in int8, from 0 to 1."""
        return self.int8_multiply_adds / max(self.multiply_adds, 1)

    def _line(self, entry: Skipped) -> str:
        share = entry.multiply_adds / max(self.multiply_adds, 1)
        cost = f" ({share:.1%} of the multiply-adds)" if share else ""
        then = (
            f", nor is the {' + '.join(entry.followers)} behind it fused" if entry.followers else ""
        )
        return f"{entry.op}: {entry.reason}{then}{cost}"

    def _route_lines(self) -> list[str]:
        """One line for each distinct route and reason, naming the modules that share it."""
        modules: dict[str | None, list[str]] = {}
        for route in self.routes:
            modules.setdefault(route.reason, []).append(route.module or "(model)")
        lines = []
        for reason, names in modules.items():
            shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            way = f"layer by layer, since {reason}" if reason else "by a calibrated trace"
            lines.append(f"Route of {shown}: {way}")
        return lines

    def __str__(self) -> str:
        entries: list[Fused | Skipped] = [*self.fused, *self.skipped]
        width = max((len(_label(entry)) for entry in entries), default=0)
        lines = [*self._route_lines(), f"Fused: {len(self.fused)}"]
        for fused in self.fused:
            replaces = " + ".join(name.removesuffix("_per_tensor") for name in fused.replaces)
            bits = " (16 bits)" if fused.bits == 16 else ""
            lines.append(f"  {_label(fused):{width}}  qops.{fused.op} ← {replaces}{bits}")
        lines.append(f"Skipped: {len(self.skipped)}")
        lines += [f"  {_label(each):{width}}  {self._line(each)}" for each in self.skipped]
        if not entries:
            lines.append("The model holds nothing quantized. Pass it through qops.quantize first.")
        elif self.multiply_adds:
            lines.append(f"In int8: {self.int8_share:.1%} of {self.multiply_adds:,} multiply-adds")
        return "\n".join(lines)


def _label(entry: Fused | Skipped) -> str:
    return entry.module or "(model)"


def _tensors(held: Any) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, internals.tree_leaves(held)))


def _reason(node: Node) -> str | None:
    """Why `node` stayed in float, if it is one that the user meant to run in int8."""
    if namespace(node.target) == "quantized_decomposed":
        unknown = node.target not in (*QUANTIZE, *DEQUANTIZE) and "quantize" in op_name(node)
        return "qops reads per-tensor activations and per-channel weights only" if unknown else None
    if is_copy(node) or is_view(node) or not _tensors(value(node)):
        return None
    if any(dequantize_behind(source) for source in node.all_input_nodes):
        return node.meta.get(DECLINED) or "qops has no int8 kernel for this op"
    # An activation or an add after a float op is reported as a follower of that op instead.
    if node.target not in (*ACTIVATIONS, *ADDS) and follower(node, QUANTIZE):
        return node.meta.get(DECLINED)
    return node.meta.get(float_gemms.DECLINED_FLOAT)


def _computes_floats(node: Node) -> bool:
    """Whether `node` computes on floats. Views, copies and ops with no tensor input do not."""
    inputs = _tensors([value(source) for source in node.all_input_nodes])
    floats = [t for t in _tensors(value(node)) if t.is_floating_point() or t.is_complex()]
    held = set(map(storage_id, inputs))
    in_place = op_name(node).endswith("_") or node.kwargs.get("inplace") or node.target in _IN_PLACE
    writes = any(in_place or storage_id(t) not in held for t in floats)
    reduces = not floats and any(t.is_floating_point() for t in inputs) and _tensors(value(node))
    return (
        bool(inputs and (writes or reduces))
        and namespace(node.target) != "quantized_decomposed"
        and not isinstance(node.target, internals.HigherOrderOperator)
        and not (is_copy(node) or is_view(node) or op_name(node) in _NO_ARITHMETIC)
    )


def _high_byte_of(codes: Node) -> Node | None:
    """If `codes` is the low byte of a 16-bit input, the node of its high byte, or else None.

    The low byte quantizes `x - dq(high)`, with a scale that is 2 to 256 times as fine.
    """
    if codes.target is not POINTWISE.overload:
        return None
    named: Any = dict(zip(POINTWISE.names, codes.args, strict=False))
    pairs = (named["x"], named["x_scale"]), (named["residual"], named["residual_scale"])
    ratios = [2**bits * named["out_scale"] for bits in range(1, 9)]
    coarse = [each for each, scale in pairs if scale in ratios]
    return coarse[0] if coarse and named["gain"] == -1 else None


def _input_of(product: Node) -> Node | None:
    """The input of a fused convolution or GEMM, before any views. It is None for other ops."""
    x: Any = product.args[0] if op_name(product).endswith(("conv2d", "gemm")) else None
    while x is not None and (is_view(x) or is_copy(x)):
        x = x.all_input_nodes[0]
    return x


def reads_a_low_byte(node: Node) -> bool:
    """Whether `node` is the low-byte product of a layer whose input has 16 bits."""
    return bool((x := _input_of(node)) and _high_byte_of(x))


def _bits(node: Node) -> int:
    if (x := _input_of(node)) is None:
        return 8
    is_a_byte = _high_byte_of(x) or any(_high_byte_of(user) is x for user in x.users)
    return 16 if is_a_byte or value(node.all_input_nodes[0]).dtype == torch.int16 else 8


def fused_entry(node: Node) -> Fused | None:
    """The report's entry for `node`, or None if it is not a fused op."""
    if FUSED in node.meta:
        module, replaces = node.meta[FUSED]
        return Fused(module, op_name(node), tuple(replaces), _bits(node))
    # `qops.quantize` emits the LSTM op itself, so no pattern has marked it.
    return Fused(module_name(node), "lstm", ("lstm",)) if node.target == LSTM else None


def skipped_entries(graph: Graph, every: bool = False) -> dict[Node, Skipped]:
    """The float ops that touch int8 data in a rewritten graph, or all float ops if `every`."""
    entries: dict[Node, Skipped] = {}
    # Maps a declined op, and each of its followers, to the node whose entry covers it.
    leaders: dict[Node, Node] = {}
    for node in graph.nodes:
        if not node.op.startswith("call") or is_fused(node):
            continue
        reason = _reason(node)
        if not reason and not (every and _computes_floats(node)):
            continue
        leader = next((leaders[n] for n in node.all_input_nodes if n in leaders), None)
        if not reason and leader and node.target in (*ACTIVATIONS, *ADDS):
            followers = *entries[leader].followers, op_name(node)
            entries[leader], leaders[node] = replace(entries[leader], followers=followers), leader
        else:
            entries[node] = Skipped(module_name(node), op_name(node), reason or NOT_QUANTIZED)
            leaders |= {node: node} if reason else {}
    return entries


def add_to_report(report: Report, graph: Graph) -> None:
    """Adds the fused and the skipped ops of a rewritten graph to `report`."""
    report.fused += filter(None, map(fused_entry, graph.nodes))
    report.skipped += skipped_entries(graph).values()
