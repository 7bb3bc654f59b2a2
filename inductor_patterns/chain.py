"""A run of nodes that becomes one qops op: the operands, the core op, then what follows it."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from inductor_patterns import internals
from inductor_patterns.declining import Declined, require
from inductor_patterns.editing import PREPARES, erase_unused, insert, with_strides_of
from inductor_patterns.mutation import Writes
from inductor_patterns.operands import codes_behind, dequantize_behind, result_qparams
from inductor_patterns.targets import QUANTIZE, STRICT_VIEWS, aten, is_copy
from qops.graphs.nodes import (
    is_float32,
    module_name,
    op_name,
    same_strides,
    sole_user,
    value,
    value_key,
    values,
)
from qops.ops.schema import Op
from qops.spec import gpus
from qops.spec.values import FLOAT, QParams, QTensor

# Keys in a node's `meta`.
FUSED = "qops_fused"
DECLINED = "qops_declined"
MULTIPLY_ADDS = "qops_multiply_adds"  # Of the op that it replaces, where they are not its own.


# Sees each op and its arguments, with fake tensors, before it is fused. It may raise `Declined`.
Accept = Callable[[Op, list[Any]], None]


def follower(node: Node, targets: Collection[Any]) -> list[Node]:
    """The copies of `node` and their one reader, if that is one of `targets`."""
    path = []
    while (user := sole_user(node)) is not None:
        path.append(user)
        if not is_copy(user):
            return path if user.target in targets else []
        node = user
    return []


def require_kernels(device: torch.device) -> None:
    require(gpus.has_kernels(device), str(gpus.why_no_kernels(device)))


class Chain:
    """Collects a match. Until `fuse` succeeds, the graph computes what it did before.

    Attributes:
        is_compiled: Whether Inductor compiles what is left, and so can join float ops itself.
    """

    def __init__(
        self, core: Node, writes: Writes, accept: Accept | None = None, is_eager: bool = False
    ) -> None:
        self._accept = accept
        self.is_delegated = accept is not None
        self.is_compiled = not (self.is_delegated or is_eager)
        self.core = core
        self.writes = writes
        self.absorbed = [core]
        self.sources: list[Node] = []  # Read through. They stay if something else reads them.
        self.out = FLOAT
        self._added: list[Node] = []

    @property
    def last(self) -> Node:
        return self.absorbed[-1]

    def is_real(self, argument: Any) -> bool:
        """Whether `argument` is a tensor of the float type that the chain computes in."""
        return is_float32(argument)

    def add(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Adds a node that prepares an argument. It is typed as the tensor it stands for."""
        self._added.append(insert(self.last, target, *args, **kwargs))
        self._added[-1].meta[PREPARES] = True
        return self._added[-1]

    def size(self, tensor: Any, dim: int) -> Any:
        """A number, or else a node that holds it."""
        size = value(tensor).shape[dim]
        return size if isinstance(size, int) else self.add(aten.sym_size.int, tensor, dim)

    def codes(self, node: Any, name: str, channel_axis: int | None = None) -> QTensor:
        """The codes that `node` dequantizes, which may be per channel along `channel_axis`."""
        found = codes_behind(node, name)
        if found.axis is not None:
            require(channel_axis is not None, f"its {name} is quantized per channel")
            require(
                found.axis - value(node).dim() == channel_axis,
                f"its {name} is quantized along axis {found.axis}, not along the output channels",
            )
        self.sources += found.path
        data: Any = found.data
        for view in found.views:
            # The codes may have other strides than their float values had.
            target: Any = aten.reshape.default if view.target in STRICT_VIEWS else view.target
            data = self.add(target, data, *view.args[1:], **view.kwargs)
        return QTensor(data, found.qparams)

    def operand(self, node: Any, name: str) -> QTensor:
        """The codes behind `node` if qops can read them, or else its float values."""
        if dequantize_behind(node) is not None:
            try:
                return self.codes(node, name)
            except Declined:
                pass
        require(is_float32(node), f"its {name} is not a float32 tensor")
        return QTensor(node)

    def absorb_quantize(self) -> QParams:
        path = follower(self.last, QUANTIZE)
        if path:
            self.out = result_qparams(path[-1])
            self.absorbed += path
        return self.out

    def check_writes(self) -> None:
        """The fused op reads everything at once, where the last of its nodes stood."""
        for node in (*self.sources, *self.absorbed):
            for tensor in (node, *node.all_input_nodes):
                require(not self.writes.is_reshaped(tensor), "a tensor is reshaped in place")
                for writer in self.writes.writers(tensor, after=node, before=self.last):
                    raise Declined(f"{op_name(writer)} may write to a tensor that it still needs")

    def check_call(self, shape_function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """The fake result of the op that would replace the chain, or else `Declined`."""
        needs_gradient = internals.tree_leaves(value(self.last))[0].requires_grad
        require(not needs_gradient, "it needs a gradient; run under torch.no_grad()")
        self.check_writes()
        fakes = values(arguments)
        require(not internals.depends_on_data(fakes), "a size depends on tensor data")
        try:
            with internals.fake_mode_of(fakes):
                return shape_function(*fakes)
        except (TypeError, ValueError) as error:
            raise Declined(str(error)) from None

    def _call(self, op: Op, parameters: Sequence[Any], out: QParams) -> tuple[Any, Any]:
        """The arguments of `op` and its fake result, or else `Declined`."""
        require_kernels(value(self.last).device)
        core = internals.tree_leaves(value(self.core))[0]
        require(
            core.dtype in (torch.float32, self.out.dtype),
            f"it computes in {core.dtype}; turn autocast off, since qops needs float32",
        )
        try:
            packed = op.pack([*parameters, out, None])
        except TypeError as error:
            raise Declined(str(error)) from None
        own = self.check_call(op.shape_function, packed)
        if self._accept:
            self._accept(op, op.unpack(values(packed)))
        return packed, own

    def step(self, op: Op, *parameters: Any, out: QParams) -> Any:
        """Adds a call that prepares an argument of the one that replaces the chain."""
        packed, own = self._call(op, parameters, out)
        return self.add(op.overload, *packed, result=own)

    def fuse(self, op: Op, *parameters: Any, then: Callable[[Node], Node] | None = None) -> Node:
        """Replaces the chain with `op`. `then` adds the views that give the result its shape."""
        (packed, own), result = self._call(op, parameters, self.out), value(self.last)
        end = node = self.insert_fused(op.overload, packed, own if then else result)
        if then:
            # Fused readers look through a copy, so it runs only for the others.
            if not same_strides(value(end := then(node)), result):
                end = with_strides_of(result, end, self.last)
            end.meta[value_key(end)] = result
        self.replace_with(end)
        return node

    def insert_fused(self, target: Any, arguments: tuple[Any, ...], result: Any) -> Node:
        node = insert(self.last, target, *arguments, result=result)
        steps = [n for n in sorted(self.absorbed) if n.target is not operator.getitem]
        names = [op_name(each) for each in steps if not is_copy(each)]
        node.meta[FUSED] = module_name(self.core), names
        if "nn_module_stack" in self.core.meta:
            node.meta["nn_module_stack"] = self.core.meta["nn_module_stack"]
        return node

    def replace_with(self, node: Node) -> None:
        self.last.replace_all_uses_with(node)
        erase_unused([*self.absorbed, *self.sources, *self._added])

    def abandon(self, reason: str) -> None:
        erase_unused(self._added)
        self.core.meta[DECLINED] = reason
