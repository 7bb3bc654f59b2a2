"""Chooses the nodes that the delegate runs. Each partition is a region of fused ops."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import executorch.kernels.quantized  # noqa: F401 (out variants for quantize and dequantize)
import torch
from executorch.exir.backend.canonical_partitioners.config_partitioner import (
    ConfigerationBasedPartitioner,
)
from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.passes.infra.partitioner import Partition

from inductor_patterns.chain import DECLINED, FUSED, Chain
from inductor_patterns.declining import Declined, require
from inductor_patterns.export import constant_inputs, copy_program, rewrite_program
from inductor_patterns.gates import CHECKED, delegate_gates
from inductor_patterns.internals import renaming_outputs, unwrapped
from inductor_patterns.mutation import Writes
from inductor_patterns.regions.convex import find_regions
from inductor_patterns.regions.sizes import Sizes
from inductor_patterns.registry import Pattern, Stage
from inductor_patterns.report import Fused, Report, Skipped, add_to_report
from inductor_patterns.targets import QUANTIZE, aten, is_fused
from partition.backend import QopsBackend
from partition.cats import match_cat_scales
from partition.chains import chain_of
from partition.configs import QopsConfig
from partition.defaults import default_configs, patterns_of
from partition.graphs import aten_copy, comes_from, feeds_only, fuse_copy, fused_nodes, origin
from partition.leftovers import ends_a_quantized_layer, expose_weights, ready_for_xnnpack
from partition.neighbours import wanted_by_others
from partition.orders import order_for_portable_kernels
from partition.program import fuse_partition
from qops.graphs.nodes import module_name, op_name, values
from qops.ops.schema import Op

# Every op that the delegate can run, by its overload. The x86-64 defaults cover them all.
_OPS = {config.op.overload: config.op for config in default_configs("x86_64")}


def _absorb_layout_copies(graph: Graph) -> None:
    """Removes a layout copy after a fused op, by having the op write that layout itself.

    ExecuTorch's own copies are slow.
    """
    writes = Writes(graph)
    for node in fused_nodes(graph):
        # Fused ops read any layout. Every other reader must keep the one that it has.
        outsiders = [user for user in node.users if not is_fused(user)]
        if len(outsiders) != 1 or outsiders[0].target is not aten.clone.default:
            continue
        clone, layout = outsiders[0], outsiders[0].kwargs.get("memory_format")
        if layout in (torch.contiguous_format, torch.channels_last) and not (
            writes.is_written(clone) and len(node.users) > 1
        ):
            node.update_arg(len(node.args) - 1, layout)
            clone.replace_all_uses_with(node)
            graph.erase_node(clone)


def _check_claims(group: list[Node]) -> None:
    """Raises if `group` holds two fused ops, or a node that is already delegated.

    The base class silently merges the nodes that configs claim into one group if they overlap.
    """
    ops = [node for node in sorted(group) if unwrapped(node.target) in _OPS]
    for node in [*ops[1:], *(node for node in group if "delegation_tag" in node.meta)]:
        raise RuntimeError(f"the node {node} is claimed by two partitions")


def _unless_xnnpack_needs_it(pattern: Pattern, chain: Chain, *arguments: Any) -> None:
    """Runs a pattern on a quantize, unless that quantize ends a layer that is left to XNNPACK."""
    require(not ends_a_quantized_layer(chain.core), "it belongs to a layer that is left to XNNPACK")
    pattern.handler(chain, *arguments)


class QopsPartitioner(ConfigerationBasedPartitioner):
    """An ExecuTorch partitioner that delegates quantized ops to qops's native CPU kernels.

    Pass it to `to_edge_transform_and_lower`. List it before `XnnpackPartitioner`, because it also
    rewrites the ops that it leaves into forms that XNNPACK runs correctly.

    Args:
        configs: The ops to delegate, as at most one config for each op. The default is
            `default_configs(target)`.
        target: The processor to choose the default configs for, "x86_64" or "arm64". The default is
            this machine's. The lowered program runs on either.

    Attributes:
        report: After lowering, `report.fused` lists the ops that were delegated, and
            `report.skipped` those that were left, each with its reason.

    Raises:
        ValueError: Both `configs` and `target` are given, or `target` is unknown.
        TypeError: An item of `configs` is not an instance of a qops config.
    """

    def __init__(
        self, configs: Iterable[QopsConfig] | None = None, *, target: str | None = None
    ) -> None:
        if configs is not None and target is not None:
            raise ValueError("target only chooses the default configs, so give one or the other")
        self._why_left = "no config takes it" + (" for this target" if configs is None else "")
        configs = default_configs(target) if configs is None else list(configs)
        for config in configs:
            if not isinstance(config, QopsConfig):
                raise TypeError(f"configs must hold instances of qops's configs, got {config!r}")
        super().__init__(DelegationSpec(QopsBackend.__name__, []), configs)
        self.report = Report()
        self._patterns = [
            replace(each, handler=partial(_unless_xnnpack_needs_it, each))
            if each.targets == QUANTIZE
            else each
            for each in patterns_of(configs)
        ]

    def _accept(self, op: Op, arguments: list[Any]) -> None:
        config = self.target_partitioner_configs.get(f"{op.name}.default")
        require(config, f"no config takes qops.{op.name}")
        config.accept(arguments)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Returns a fused copy of the program, with the remaining ops made safe for XNNPACK.

        Fusing happens here because shuffles and interpolations are not yet decomposed.
        """
        program = copy_program(exported_program)
        expose_weights(program.graph)
        delegate_gates(program.graph)
        configs = self.target_partitioner_configs
        if "cat.default" not in configs:
            match_cat_scales(program.graph, "pixel_shuffle.default" in configs)
        rewrite_program(program, self._patterns, self._accept)
        match_cat_scales(program.graph, False)
        Sizes(program.graph).read_from_inputs()
        # Only the outer graph is partitioned, so the branches of control flow stay unfused.
        for name, branch in exported_program.graph_module.named_children():
            setattr(program.graph_module, name, branch)
        ready_for_xnnpack(program)
        with renaming_outputs(program, program.graph_module):
            order_for_portable_kernels(program.graph)
            _absorb_layout_copies(program.graph)
        for node in fused_nodes(program.graph):
            if FUSED in node.meta:  # Of a node's metadata, only "custom" survives decomposition.
                node.meta["custom"] = {**node.meta.get("custom", {}), FUSED: node.meta[FUSED]}
        program.graph_module.recompile()
        return program

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], None]:
        """Keeps whole our fused ops, and the ops that the other partitioners want."""
        own, _ = super().ops_to_not_decompose(ep)
        return [*own, *wanted_by_others(ep, QopsPartitioner)], None

    def generate_partitions(self, ep: ExportedProgram) -> list[Partition]:
        """Groups the delegated nodes into partitions, each of which becomes one native program.

        Ops that are not fused yet, as after a plain `to_edge`, are matched in a copy of the graph,
        since a partitioner may not change the program.
        """
        claims = self.get_matched_nodes_from_configs(ep)
        for claim in claims:
            _check_claims(claim)
        claimed = {node: claim for claim in claims for node in claim}
        *nodes, output = ep.graph.nodes
        constants = constant_inputs(ep)
        graph = aten_copy(nodes, output.all_input_nodes, constants)
        for node in graph.nodes:
            node.meta.pop(FUSED, None)
            node.meta.pop(DECLINED, None)
        # Skip the REQUANTIZE stage. It may drop a quantize and a dequantize from the copy, which in
        # the original graph would stay between two layers.
        patterns = [each for each in self._patterns if each.stage is not Stage.REQUANTIZE]
        fuse_copy(graph, patterns, self._accept)
        for node in graph.nodes:
            if node.target is not CHECKED:
                node.meta.setdefault(DECLINED, self._why_left)

        # For each fused node of the copy that is delegated, the original nodes that it replaces.
        chains: dict[Node, list[Node]] = {}
        for node in fused_nodes(graph):
            earlier = node.meta["custom"].get(FUSED, (module_name(node), ()))
            module, replaces = node.meta.pop(FUSED, earlier)
            try:
                chains[node] = claimed.get(origin(node)) or self._chain(node, constants, claimed)
                claimed.update(dict.fromkeys(chains[node], chains[node]))
                self.report.fused.append(Fused(module, op_name(node), tuple(replaces)))
            except Declined as reason:
                self.report.skipped.append(Skipped(module, op_name(node), str(reason)))
        add_to_report(self.report, graph)

        def takes(node: Node) -> bool:
            if node.op != "call_function" or not origin(node) or origin(node) in claimed:
                return node in chains
            # Also take the views and copies next to delegated ops: ExecuTorch's own copies are
            # slow.
            if node.target is CHECKED or comes_from(node, chains.__contains__):
                return True
            return feeds_only(node, chains.__contains__, constants)

        partitions = []
        for number, region in enumerate(find_regions(graph, takes)):
            members: Any = (chains.get(n, [origin(n)]) for n in (*region.layers, *region.links))
            partitions.append(Partition(number, {n for each in members for n in each if n}))
        return partitions

    def _chain(
        self, fused: Node, constants: dict[str, Tensor], taken: Collection[Node]
    ) -> list[Node]:
        """The original nodes to delegate for `fused`. Raises `Declined` if they must be left."""
        require(fused.target in _OPS, "the delegate has no such op; lower the unfused program")
        self._accept(_OPS[fused.target], _OPS[fused.target].unpack(values(fused.args)))
        chain = chain_of(fused, constants, taken)
        # Rehearse the fusion that `preprocess` will do, so that a failure is a refusal here.
        fuse_partition(aten_copy(chain, [max(chain)], constants), constants)
        return chain

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = super().partition(exported_program)
        tag_constant_data(exported_program)
        return result
