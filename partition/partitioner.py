"""Chooses the nodes that the delegate runs. Each partition is one fused op."""

from collections.abc import Iterable
from typing import Any

import executorch.kernels.quantized  # noqa: F401 (the out variants of a q or dq that is left)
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

from inductor_patterns.chain import DECLINED, FUSED
from inductor_patterns.export import copy_program, rewrite_program
from inductor_patterns.internals import renaming_outputs
from inductor_patterns.mutation import Writes
from inductor_patterns.nodes import Declined, module_name, op_name, require, values
from inductor_patterns.report import Fused, Report, Skipped, add_to_report
from inductor_patterns.targets import aten, is_fused
from partition.backend import QopsBackend
from partition.cats import match_cat_scales
from partition.chains import chain_of
from partition.configs import QopsConfig, default_configs
from partition.graphs import aten_copy, constant_inputs, fuse_copy, fused_nodes, origin, unwrapped
from partition.layer import OPS, Layer, patterns_of
from partition.leftovers import ready_for_xnnpack
from partition.neighbours import wanted_by_others
from partition.orders import order_for_portable_kernels
from qops.ops.schema import Op


def _write_in_place_of_copies(graph: Graph) -> None:
    """Has each op write the layout that is read, since ExecuTorch's own copies are slow."""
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
    """The base class joins partitions that overlap, but a blob holds one op."""
    ops = [node for node in sorted(group) if unwrapped(node.target) in OPS]
    for node in [*ops[1:], *(node for node in group if "delegation_tag" in node.meta)]:
        raise RuntimeError(f"the node {node} is claimed by two partitions")


class QopsPartitioner(ConfigerationBasedPartitioner):
    """Delegates what `configs` accept. `report` lists what it took, and why it left the rest."""

    def __init__(self, configs: Iterable[QopsConfig] | None = None) -> None:
        configs = default_configs() if configs is None else list(configs)
        for config in configs:
            if not isinstance(config, QopsConfig):
                raise TypeError(f"configs must hold instances of qops's configs, got {config!r}")
        super().__init__(DelegationSpec(QopsBackend.__name__, []), configs)
        self.report = Report()
        self._patterns = patterns_of(configs)

    def _accept(self, op: Op, arguments: list[Any]) -> None:
        config = self.target_partitioner_configs.get(f"{op.name}.default")
        require(config, f"no config takes qops.{op.name}")
        config.accept(arguments)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Fuses now, while shuffles and interpolations are whole."""
        program = copy_program(exported_program)
        match_cat_scales(program.graph, "pixel_shuffle.default" in self.target_partitioner_configs)
        rewrite_program(program, self._patterns, self._accept)
        # Only the outer graph is partitioned, so the branches of control flow stay unfused.
        for name, branch in exported_program.graph_module.named_children():
            setattr(program.graph_module, name, branch)
        ready_for_xnnpack(program)
        with renaming_outputs(program, program.graph_module):
            order_for_portable_kernels(program.graph)
            _write_in_place_of_copies(program.graph)
        for node in fused_nodes(program.graph):
            if FUSED in node.meta:  # Of a node's keys, only "custom" survives decomposition.
                node.meta["custom"] = {**node.meta.get("custom", {}), FUSED: node.meta[FUSED]}
        program.graph_module.recompile()
        return program

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], None]:
        own, _ = super().ops_to_not_decompose(ep)
        return [*own, *wanted_by_others(ep, QopsPartitioner)], None

    def generate_partitions(self, ep: ExportedProgram) -> list[Partition]:
        groups = self.get_matched_nodes_from_configs(ep)
        taken = {node for group in groups for node in group}
        *nodes, output = ep.graph.nodes
        constants = constant_inputs(ep)
        graph = aten_copy(nodes, output.all_input_nodes, constants)
        for node in graph.nodes:
            node.meta.pop(FUSED, None)
            node.meta.pop(DECLINED, None)
        fuse_copy(graph, self._patterns, self._accept)
        for node in graph.nodes:
            node.meta.setdefault(DECLINED, "no config takes it")
        for node in fused_nodes(graph):
            earlier = node.meta["custom"].get(FUSED, (module_name(node), ()))
            module, replaces = node.meta.pop(FUSED, earlier)
            try:
                if origin(node) not in taken:
                    groups.append(self._chain(node, constants, taken))
                    taken.update(groups[-1])
                self.report.fused.append(Fused(module, op_name(node), tuple(replaces)))
            except Declined as reason:
                self.report.skipped.append(Skipped(module, op_name(node), str(reason)))
        add_to_report(self.report, graph)
        for group in groups:
            _check_claims(group)
        return [Partition(number, group) for number, group in enumerate(groups)]

    def _chain(self, fused: Node, constants: dict[str, Tensor], taken: set[Node]) -> list[Node]:
        require(fused.target in OPS, "the delegate has no such op; lower the unfused program")
        self._accept(OPS[fused.target], OPS[fused.target].unpack(values(fused.args)))
        chain = chain_of(fused, constants, taken)
        # What `preprocess` will do, so that it cannot fail.
        Layer.of(aten_copy(chain, [max(chain)], constants), constants, self._accept)
        return chain

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = super().partition(exported_program)
        tag_constant_data(exported_program)
        return result
