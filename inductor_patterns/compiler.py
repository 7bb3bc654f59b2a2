"""The torch.compile backend: Inductor, with the rewrites as its pre-grad pass.

Its last post-grad pass groups the CPU's ops into native programs.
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
# PyTorch 2.11 never asks the first for its identity, but this setting is part of every cache key.
_KEYS = "unsafe_marked_cacheable_functions"

codegen.register()


class _Pass(internals.CustomGraphPass):
    """Runs the passes that were already set, then `own`."""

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
        # With no identity, Inductor runs the pass first and looks its result up instead.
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
    """The GPU's private ops stand for the public ones, under names that users do not know."""
    _rewrite(floats, graph)
    fuse_walks(graph, frozen)
    absorb_casts(graph)
    if frozen:
        prepare_weights(graph)


def _hold_as_attribute(blob: torch.Tensor, before: Node) -> Node:
    graph: Any = before.graph
    name = f"_qops_program{len(graph.find_nodes(op='get_attr'))}"
    graph.owning_module.register_buffer(name, blob)
    with graph.inserting_before(before):
        node = graph.get_attr(name)
    node.meta["val"] = internals.fake_like(blob, graph)
    internals.admit_constants()
    return node


def _group(frozen: bool, graph: Graph) -> None:
    # PyTorch 2.11 loses the constants of an inner graph, and its C++ wrapper takes a list of one
    # result for a tensor. Single ops serve there.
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
    """The pre-grad pass that ends with `own`, or None if it had to run at once."""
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
    """It shares the tensors and the example values, but none of the graphs."""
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
    """Copies of the module's graphs, after every pre-grad pass that `backend` would run."""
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
    """What `torch.compile(model, backend="qops")` calls.

    `mode` and `options` are Inductor's, but for the option `qops.float_gemms`.
    """
    floats, settings = float_gemms.is_enabled(options), _settings(mode, options)
    setting = partial(_setting, settings)
    frozen = setting("freezing")
    # The rewrites treat the CPU as CUDA in Triton's interpreter.
    identity = f"{source_hash().hex()} {floats} {frozen} {uses_triton(torch.device('cpu'))}"
    # Inductor's own key ignores annotations, and the layers' names that a blob holds for profiles.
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
