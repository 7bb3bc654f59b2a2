"""A chain is a run of nodes that becomes one qops op: operands, a core op and what follows it."""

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
FUSED = "qops_fused"  # On a fused op: its module, and the names of the ops that it replaces.
DECLINED = "qops_declined"  # On a core op: the reason why it was not fused.
# On a fused op: the multiply-adds of the op that it replaces, if the two counts differ.
MULTIPLY_ADDS = "qops_multiply_adds"


# An ExecuTorch delegate's check of an op and its fake arguments, called before the op is fused. It
# refuses by raising `Declined`.
Accept = Callable[[Op, list[Any]], None]


def follower(node: Node, targets: Collection[Any]) -> list[Node]:
    """The path from `node` to its only user, if that user's target is one of `targets`.

    The path holds any copies in between and ends with the user. It is empty if there is no match.
    """
    path = []
    while (user := sole_user(node)) is not None:
        path.append(user)
        if not is_copy(user):
            return path if user.target in targets else []
        node = user
    return []


def require_kernels(device: torch.device) -> None:
    """Raises `Declined` if qops has no kernels for `device`."""
    require(gpus.has_kernels(device), str(gpus.why_no_kernels(device)))


class Chain:
    """Collects the nodes of a match. The graph's results are unchanged until `fuse` succeeds.

    Attributes:
        core: The node that the pattern matched, such as a convolution.
        writes: The graph's in-place writes.
        absorbed: The nodes that the fused op replaces. The last one gives the chain's result.
        sources: The nodes that the fused op reads past, such as an operand's dq.
        out: The quantization parameters of the result.
        is_delegated: Whether the graph is being lowered to an ExecuTorch delegate.
        is_compiled: Whether Inductor compiles the remaining nodes, and so can fuse float ops
            itself.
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
        self.sources: list[Node] = []  # These stay in the graph if something else reads them.
        self.out = FLOAT
        self._added: list[Node] = []

    @property
    def last(self) -> Node:
        return self.absorbed[-1]

    def is_real(self, argument: Any) -> bool:
        """Whether `argument` is a tensor of the float type that the chain computes in."""
        return is_float32(argument)

    def add(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Adds a helper node, such as a view of an argument, which `abandon` erases again.

        The return type is `Any`, so that the node can be passed where a tensor is expected.
        """
        self._added.append(insert(self.last, target, *args, **kwargs))
        self._added[-1].meta[PREPARES] = True
        return self._added[-1]

    def size(self, tensor: Any, dim: int) -> Any:
        """The size of `tensor` along `dim`: an int if it is static, or else a `sym_size` node."""
        size = value(tensor).shape[dim]
        return size if isinstance(size, int) else self.add(aten.sym_size.int, tensor, dim)

    def codes(self, node: Any, name: str, channel_axis: int | None = None) -> QTensor:
        """The codes that `node` dequantizes, with the views after the dq applied to them.

        Per-channel parameters are accepted only along `channel_axis`, which is negative. `name` is
        what the operand is called in the reason for declining.
        """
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
        """The codes that `node` dequantizes if qops can read them, or else its float values."""
        if dequantize_behind(node) is not None:
            try:
                return self.codes(node, name)
            except Declined:
                pass
        require(is_float32(node), f"its {name} is not a float32 tensor")
        return QTensor(node)

    def absorb_quantize(self) -> QParams:
        """Absorbs the q that follows the chain, if any, and returns the result's parameters."""
        path = follower(self.last, QUANTIZE)
        if path:
            self.out = result_qparams(path[-1])
            self.absorbed += path
        return self.out

    def check_writes(self) -> None:
        """Declines if an in-place op could change a tensor before the fused op reads it.

        The fused op reads all its inputs at the position of the chain's last node.
        """
        for node in (*self.sources, *self.absorbed):
            for tensor in (node, *node.all_input_nodes):
                require(not self.writes.is_reshaped(tensor), "a tensor is reshaped in place")
                for writer in self.writes.writers(tensor, after=node, before=self.last):
                    raise Declined(f"{op_name(writer)} may write to a tensor that it still needs")

    def check_call(self, shape_function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Checks that a call can replace the chain, and returns its fake result, or declines."""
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
        """Returns the flattened arguments of `op` and its fake result, or raises `Declined`."""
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
        """Adds an intermediate qops call, for a chain that takes more than one op to replace."""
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
        """Inserts the fused call, and records for reports which ops it replaces."""
        node = insert(self.last, target, *arguments, result=result)
        steps = [n for n in sorted(self.absorbed) if n.target is not operator.getitem]
        names = [op_name(each) for each in steps if not is_copy(each)]
        node.meta[FUSED] = module_name(self.core), names
        if "nn_module_stack" in self.core.meta:
            node.meta["nn_module_stack"] = self.core.meta["nn_module_stack"]
        return node

    def replace_with(self, node: Node) -> None:
        """Redirects the chain's users to `node`, and erases the nodes that are left unused."""
        self.last.replace_all_uses_with(node)
        erase_unused([*self.absorbed, *self.sources, *self._added])

    def abandon(self, reason: str) -> None:
        """Erases the helper nodes, and records on the core op why it was not fused."""
        erase_unused(self._added)
        self.core.meta[DECLINED] = reason
