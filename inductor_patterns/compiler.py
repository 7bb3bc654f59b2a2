"""The torch.compile backend: Inductor, with the rewrites as its pre-grad pass.

A final post-grad pass groups the CPU's fused ops into native programs.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from inductor_patterns import codegen, float_gemms, internals, regions
from inductor_patterns.casts import absorb_casts
from inductor_patterns.examples import note_examples, refresh_examples
from inductor_patterns.freezing import prepare_weights
from inductor_patterns.rewrite import rewrite
from inductor_patterns.targets import namespace
from inductor_patterns.walks import fuse_walks
from qops.graphs.nodes import module_name
from qops.ops.providers import uses_triton
from qops.sources import source_hash
from qops.spec.tuning import autotuning

_PASS, _LAST_PASS = "pre_grad_custom_pass", "post_grad_custom_post_pass"
# PyTorch 2.11 never asks a pre-grad pass for its `uuid`. This setting is part of every cache key,
# so the pass's identity is stored in it too.
_KEYS = "unsafe_marked_cacheable_functions"

codegen.register()


class _Pass(internals.CustomGraphPass):
    """An Inductor custom pass that runs any passes that were already set, and then `own`."""

    def __init__(self, earlier: Any, own: Callable[[Graph], None], identity: str) -> None:
        passes = earlier if isinstance(earlier, list | tuple) else [earlier]
        self._earlier = [each for each in passes if each is not None]
        self._own, self._identity = own, identity

    def __call__(self, graph: Graph) -> None:
        for each in self._earlier:
            each(graph)
        self._own(graph)

    def uuid(self) -> Any:
        earlier = [getattr(each, "uuid", lambda: None)() for each in self._earlier]
        # Without a uuid, Inductor runs the pass first and keys its cache on the resulting graph.
        return None if None in earlier else (self._identity, *earlier)


def _is_quantized(graph: Graph) -> bool:
    return any(namespace(node.target) == "quantized_decomposed" for node in graph.nodes)


def _rewrite(floats: bool, graph: Graph) -> None:
    if _is_quantized(graph) or floats:
        refresh_examples(graph)
    rewrite(graph)
    if floats:
        float_gemms.rewrite_float_gemms(graph)


def _rewrite_to_run(floats: bool, frozen: bool, graph: Graph) -> None:
    """`_rewrite`, followed by the GPU rewrites that only a graph about to run needs.

    `explain` skips these, because they replace public ops with private ones that users do not know.
    """
    _rewrite(floats, graph)
    fuse_walks(graph, frozen)
    absorb_casts(graph)
    if frozen:
        prepare_weights(graph)


def _hold_as_attribute(blob: torch.Tensor, before: Node) -> Node:
    """Stores a native program's blob as a module buffer, and returns a `get_attr` node for it."""
    graph: Any = before.graph
    name = f"_qops_program{len(graph.find_nodes(op='get_attr'))}"
    graph.owning_module.register_buffer(name, blob)
    with graph.inserting_before(before):
        node = graph.get_attr(name)
    node.meta["val"] = internals.fake_like(blob, graph)
    internals.admit_constants()
    return node


def _group(frozen: bool, graph: Graph) -> None:
    """The post-grad pass, which turns each region of CPU ops into one native program."""
    # PyTorch 2.11 loses the constants of a subgraph, and its C++ wrapper mistakes a list of one
    # result for a tensor. In both cases the ops stay ungrouped.
    misreads = internals.inductor_config.cpp_wrapper and torch.__version__ < "2.14"
    if internals.is_outermost(graph) and not misreads:
        regions.group(graph, _hold_as_attribute, frozen=frozen)


def _settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    options = {key: given for key, given in (options or {}).items() if key != float_gemms.OPTION}
    return internals.inductor_settings(mode, options)


def _setting(settings: dict[str, Any], name: str) -> Any:
    return settings.get(name, getattr(internals.inductor_config, name))


def _schedule(
    graph_module: GraphModule, settings: dict[str, Any], own: Callable[[Graph], None], identity: str
) -> _Pass | None:
    """Returns the pre-grad pass that ends with `own`, or runs it at once and returns None."""
    modules = [each for each in graph_module.modules() if isinstance(each, GraphModule)]
    for module in modules:
        note_examples(module.graph)
    runs_passes = _setting(settings, "use_pre_grad_passes")
    whole = _Pass(_setting(settings, _PASS) if runs_passes else None, own, identity)
    # The mode "lite" runs no pass, and freezing may first strip the graph of its example values.
    if runs_passes and not _setting(settings, "freezing"):
        return whole
    for module in modules:
        whole(module.graph)
        module.recompile()
    return None


def _copy(module: GraphModule) -> GraphModule:
    """Copies `module` and its subgraphs. The copy shares the tensors and the example values."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    duplicate = GraphModule(module, graph)
    for name, child in list(duplicate.named_children()):
        if isinstance(child, GraphModule):
            setattr(duplicate, name, _copy(child))
    return duplicate


def rewritten_graphs(
    graph_module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None
) -> list[Graph]:
    """Copies of the module's graphs, after Inductor's pre-grad passes and `_rewrite`."""
    duplicate, settings = _copy(graph_module), _settings(None, options)
    own = partial(_rewrite, float_gemms.is_enabled(options))
    patches = {**settings, _PASS: _schedule(duplicate, settings, own, "")}
    with internals.inductor_config.patch(patches):
        duplicate = internals.run_pre_grad_passes(duplicate, example_inputs)
    return [each.graph for each in duplicate.modules() if isinstance(each, GraphModule)]


def backend(
    graph_module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend that `torch.compile(model, backend="qops")` calls.

    It replaces dequantize → op → quantize chains with qops ops, and compiles the rest of the graph
    with Inductor. If qops is not installed as a package, pass this function as `backend`.

    Args:
        graph_module: The graph that Dynamo captured.
        example_inputs: Example values for the graph's inputs.
        mode: An Inductor mode, such as `"reduce-overhead"`. With `"max-autotune"`, qops tunes its
            GPU kernels too.
        options: Inductor's options, and one of qops's own: set `"qops.float_gemms"` to True to run
            narrow float matrix products and 1×1 convolutions on qops's GPU kernels.

    Returns:
        The compiled function, which takes the graph's inputs.
    """
    floats, settings = float_gemms.is_enabled(options), _settings(mode, options)
    setting = partial(_setting, settings)
    frozen = setting("freezing")
    # Under Triton's interpreter the rewrites treat the CPU as a GPU, so that is part of the key.
    identity = f"{source_hash().hex()} {floats} {frozen} {uses_triton(torch.device('cpu'))}"
    # Inductor's cache key ignores node annotations, which the rewrites read, and module names,
    # which a native program stores for profiling.
    names = repr([(module_name(n), n.meta.get("custom")) for n in graph_module.graph.nodes])
    identity += hashlib.sha256(names.encode()).hexdigest()
    own = _schedule(graph_module, settings, partial(_rewrite_to_run, floats, frozen), identity)
    group = partial(_group, frozen)
    patches = {**settings, _PASS: own, _LAST_PASS: _Pass(setting(_LAST_PASS), group, identity)}
    patches[_KEYS] = {**setting(_KEYS), __name__: identity}
    compiled: Any = internals.compile_fx(graph_module, example_inputs, config_patches=patches)
    return autotuning()(compiled) if setting("max_autotune") else compiled


# What `torch.compiler.reset()` calls.
backend.reset = internals.reset_cuda_graphs  # type: ignore[attr-defined]
