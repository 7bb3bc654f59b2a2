"""The torch.compile backend: Inductor, with the rewrites as its pre-grad pass."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

import qops
from inductor_patterns import codegen, float_gemms, internals
from inductor_patterns.freezing import prepare_weights
from inductor_patterns.rewrite import rewrite
from qops.ops.kernels import autotuning, uses_triton

_PASS = "pre_grad_custom_pass"
# PyTorch 2.11 never asks that pass for its identity, but this setting is part of every cache key.
_KEYS = "unsafe_marked_cacheable_functions"

codegen.register()


def _source_hash() -> bytes:
    # Cached code holds the rewrites' choices and the shape functions' strides, but no kernel.
    folders = Path(__file__).parent, Path(qops.__file__).parent / "ops"
    paths = sorted(str(path) for folder in folders for path in folder.rglob("*.py"))
    return internals.get_hash_for_files(tuple(paths))


class _Pass(internals.CustomGraphPass):
    """Runs the passes that were already set, then the rewrites."""

    def __init__(self, earlier: Any, floats: bool, frozen: bool) -> None:
        passes = earlier if isinstance(earlier, list | tuple) else [earlier]
        self._earlier = [each for each in passes if each is not None]
        self._floats, self._frozen = floats, frozen

    def __call__(self, graph: Graph) -> None:
        for each in self._earlier:
            each(graph)
        rewrite(graph)
        if self._floats:
            float_gemms.rewrite_float_gemms(graph)
        if self._frozen:
            prepare_weights(graph)

    def uuid(self) -> Any:
        earlier = [getattr(each, "uuid", lambda: None)() for each in self._earlier]
        # With no identity, Inductor runs the pass first and looks its result up instead.
        return None if None in earlier else (self.identity(), *earlier)

    def identity(self) -> str:
        """Of the rewrites alone, which treat the CPU as CUDA in Triton's interpreter."""
        choices = self._floats, self._frozen, uses_triton(torch.device("cpu"))
        return f"{_source_hash().hex()} {choices}"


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
    floats = float_gemms.is_enabled(options)
    options = {key: given for key, given in (options or {}).items() if key != float_gemms.OPTION}
    settings = internals.inductor_settings(mode, options)

    def setting(name: str) -> Any:
        return settings.get(name, getattr(internals.inductor_config, name))

    runs_passes, frozen = setting("use_pre_grad_passes"), setting("freezing")
    own = _Pass(setting(_PASS) if runs_passes else None, floats, frozen)
    patches = {**settings, _PASS: own, _KEYS: {**setting(_KEYS), __name__: own.identity()}}
    # The mode "lite" runs no pass, and freezing may first strip the graph of its example values.
    if frozen or not runs_passes:
        patches[_PASS] = None
        for module in graph_module.modules():
            if isinstance(module, GraphModule):
                own(module.graph)
                module.recompile()
    compiled: Any = internals.compile_fx(graph_module, example_inputs, config_patches=patches)
    return autotuning()(compiled) if setting("max_autotune") else compiled


# What `torch.compiler.reset()` calls.
backend.reset = internals.reset_cuda_graphs  # type: ignore[attr-defined]
