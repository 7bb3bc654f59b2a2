"""The torch.compile backend: Inductor, with the rewrites as its pre-grad pass."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

import qops
from inductor_patterns import codegen, float_gemms, internals
from inductor_patterns.rewrite import rewrite
from qops.ops.kernels import autotuning, uses_triton

_SETTING = "pre_grad_custom_pass"

codegen.register()


def _source_hash() -> bytes:
    # Cached code holds the rewrites' choices and the shape functions' strides, but no kernel.
    folders = Path(__file__).parent, Path(qops.__file__).parent / "ops"
    paths = sorted(str(path) for folder in folders for path in folder.rglob("*.py"))
    return internals.get_hash_for_files(tuple(paths))


class _Pass(internals.CustomGraphPass):
    """Runs the passes that were already set, then the rewrites."""

    def __init__(self, earlier: Any, floats: bool = False) -> None:
        passes = earlier if isinstance(earlier, list | tuple) else [earlier]
        self._earlier = [each for each in passes if each is not None]
        self._floats = floats

    def __call__(self, graph: Graph) -> None:
        for each in self._earlier:
            each(graph)
        rewrite(graph)
        if self._floats:
            float_gemms.rewrite_float_gemms(graph)

    def uuid(self) -> Any:
        earlier = [getattr(each, "uuid", lambda: None)() for each in self._earlier]
        # Floats on the CPU are fused only in Triton's interpreter.
        floats = self._floats, self._floats and uses_triton(torch.device("cpu"))
        # With no identity, Inductor runs the pass first and looks its result up instead.
        return None if None in earlier else (_source_hash(), *floats, *earlier)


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
    earlier = settings.get(_SETTING, getattr(internals.inductor_config, _SETTING))
    patches = {**settings, _SETTING: _Pass(earlier, floats)}
    compiled: Any = internals.compile_fx(graph_module, example_inputs, config_patches=patches)
    if settings.get("max_autotune", internals.inductor_config.max_autotune):
        return autotuning()(compiled)
    return compiled
