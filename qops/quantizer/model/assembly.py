"""Installs a recipe in the user's modules, and makes it survive `.to()`, copying and saving.

No class is changed. A module that holds a quantized weight or a trace gets instance attributes (see
`_METHODS`) that override the methods which move, copy, pickle, save and load it.
"""

import copy
import io
import pickle
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qops.quantizer import internals
from qops.quantizer.copies import tensors
from qops.quantizer.model import loading, members
from qops.quantizer.model.contents import QuantizedModel, contents_of, digests_of, fill, shell_for
from qops.quantizer.model.members import MEMBERS, ORIGIN, Origin, add_members
from qops.quantizer.recipe import Layer, joined
from qops.quantizer.runtime.part import PART, Part, Setup, parts_of
from qops.quantizer.runtime.stored import Stored
from qops.quantizer.runtime.weight import QuantizedWeight, weights_of
from qops.quantizer.storage import records, state_dicts
from qops.quantizer.storage.encoding import Decoder, Encoder
from qops.quantizer.storage.recipes import VERSION
from qops.quantizer.storage.records import Contents
from qops.quantizer.warning import QuantizationWarning

# The `GraphModule` attributes that a traced module exposes.
_SHOWN = ("graph", "code", "recompile")
# Used during `load_state_dict`. As an attribute it holds the work that is left for
# `_finish_loading`. As a state dict key it tells an inner module that its recipe is already loaded.
_PENDING = "qops_pending"
_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def _show_graph(module: nn.Module, part: Part) -> None:
    """Exposes the first trace as `graph`, `code` and `recompile`, unless those names are taken."""
    first = part.accelerators[0].module
    shown = zip(_SHOWN, (first.graph, first.code, partial(_recompile, module)), strict=True)
    ours = vars(module).get(MEMBERS, ())
    add_members(module, {name: v for name, v in shown if name in ours or not hasattr(module, name)})


def _recompile(module: nn.Module) -> None:
    part, graph = vars(module)[PART], vars(module)["graph"]
    set_parts(module, {"": part.edited(graph)})
    vars(module)["graph"] = graph  # So that the user can go on editing it.


def _drop_part(module: nn.Module) -> None:
    """Removes the module's traces, and restores its own `forward`."""
    part = vars(module)[PART]
    part.drop_derived()
    part.setup = replace(part.setup, outdated="it has no trace")
    gone = {PART, "forward", *_SHOWN} & vars(module)[MEMBERS]
    for name in gone:
        del vars(module)[name]
    vars(module)[MEMBERS] -= gone
    vars(module).update({"forward": part.own_forward} if part.own_forward else {})


def set_parts(model: nn.Module, setups: dict[str, Setup], fuses: bool = True) -> None:
    """Builds or rebuilds the `Part` at each path, or removes it if its setup has no traces.

    With `fuses` false, the fused programs are left for the first call to build.
    """
    parts = []
    for path, setup in setups.items():
        module = model.get_submodule(path)
        if not setup.traces:
            _drop_part(module) if PART in vars(module) else None
            continue
        if (part := vars(module).get(PART)) is None:
            if "forward" in vars(module).get(MEMBERS, ()):  # Left by `_warn_of_unseen`.
                del vars(module)["forward"]
            part = Part(module, setup)
            add_members(module, {PART: part, "forward": part.as_method()})
        else:
            part.build(setup)
        _show_graph(module, part)
        parts.append(part)
    _take_over(model)
    for part in parts:
        part.start_watching()
        part.prepare() if fuses else None


def install(
    model: nn.Module,
    layers: dict[str, Layer],
    setups: dict[str, Setup],
    origin: Origin | None,
    dtypes: dict[str, torch.dtype] | None = None,
    fuses: bool = True,
) -> nn.Module:
    """Turns the float `model` into a quantized one in place, and returns it.

    Args:
        layers: The quantized weights, by path.
        setups: The traces and uses of each traced module, by path.
        origin: How the model was quantized, if that is known.
        dtypes: The float dtype that each weight reports. By default it keeps its present one.
        fuses: Whether to build the fused programs now, and not on the first call.
    """
    with torch.inference_mode(False), torch.no_grad():
        members.put_layers(model, layers, dtypes or {})
        for path in {"", *setups}:
            add_members(model.get_submodule(path), {ORIGIN: origin})
        if origin:
            _warn_of_unseen(model, setups)
        set_parts(model, setups, fuses)
    return model


def _warn_of_unseen(model: nn.Module, setups: dict[str, Setup]) -> None:
    """Makes each layer that calibration never ran warn that it is float, if it is ever called."""
    reads = {path: setup.reads for path, setup in setups.items()}
    if None in reads.values():
        return
    seen = {joined(path, inner) for path, each in reads.items() for inner in ("", *(each or ()))}
    for path, module in model.named_modules():
        is_plain = "forward" not in vars(module) and not weights_of(module)
        if isinstance(module, _LAYERS) and path not in seen and is_plain:
            add_members(module, {"forward": partial(_run_unseen, module, path)})


def _run_unseen(module: nn.Module, path: str, *args: Any, **kwargs: Any) -> Any:
    if not (torch.compiler.is_compiling() or weights_of(module)):
        note = f"{path!r} stays in float, since calibration gave it no range"
        warnings.warn(note, QuantizationWarning, stacklevel=4)
    return type(module).forward(module, *args, **kwargs)


def build(contents: Contents, architecture: nn.Module | None) -> nn.Module:
    """Builds the quantized model that `contents` describe.

    `architecture` is a float model, which is changed in place. Without it the result is a
    `QuantizedModel`.
    """
    if architecture is None and "" not in contents.setups:
        raise ValueError(
            "this model has parts that did not trace, so it needs its architecture: pass a float "
            "model with any weights, as in qops.load(file, model)"
        )
    model = shell_for(contents) if architecture is None else architecture
    origin = Origin(contents.options) if contents.options else None
    with torch.inference_mode(False), torch.no_grad():
        fill(model, contents)
        if architecture is None:
            setups = {"": replace(contents.setups[""], digest=contents.digests.get(""))}
            return install(model, contents.layers, setups, origin, contents.dtypes)
        digests = digests_of(model, contents)
        setups = {path: replace(setup, signature=None) for path, setup in contents.setups.items()}
        # A stored trace is valid only if the attributes that it read have the same values in this
        # architecture. Other parts are traced again.
        others = [p for p, digest in contents.digests.items() if digest != digests[p]]
        if others:
            # Imported late, since it loads `torch.export`.
            from qops.quantizer.model.retracing import traced_again

            floats = members.dequantized(
                install(model, contents.layers, {}, origin, contents.dtypes)
            )
            setups |= {p: traced_again(floats.get_submodule(p), setups[p]) for p in others}
        return install(model, contents.layers, setups, origin, contents.dtypes)


def _take_over(model: nn.Module) -> None:
    """Installs `_METHODS` on each module that qops has changed, and blocks `save_pretrained`."""
    for module in model.modules():
        has_saver = hasattr(type(module), "save_pretrained")
        if has_saver and any(map(weights_of, module.modules())):
            add_members(module, {"save_pretrained": _refuse_to_save})
        if (MEMBERS in vars(module) or weights_of(module)) and "__deepcopy__" not in vars(module):
            add_members(
                module, {name: partial(method, module) for name, method in _METHODS.items()}
            )
            module.register_load_state_dict_post_hook(_finish_loading)


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise TypeError(
        "from_pretrained cannot read int8 weights, so use qops.save(model, file) and qops.load"
    )


def _described(module: nn.Module) -> list[Any]:
    """A fingerprint of the module's tensors, which shows whether a conversion changed any."""
    return [(id(t), t.dtype, t.device, t.stride()) for t in tensors(module).values()]


def _convert(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """Overrides `_apply`, which `.to()` and `.half()` call.

    Our tensors, such as scales, change device but keep their dtype. The graphs are rebuilt if any
    tensor has changed.
    """
    part = vars(module).get(PART)
    setup, before = (part.current(), _described(module)) if part else (None, None)
    buffers = internals.buffers_of(module)
    ours = {id(buffers[name]) for name in members.our_tensors(module) if name in buffers}

    def keep_ours(value: Tensor) -> Tensor:
        moved = convert(value)
        return value.to(moved.device) if id(value) in ours and moved.dtype != value.dtype else moved

    with torch.inference_mode(False):
        for name, weight in weights_of(module).items():
            probe = convert(torch.empty(0, dtype=weight.dtype, device=weight.device))
            if (probe.dtype, probe.device) != (weight.dtype, weight.device):
                vars(module)[name] = QuantizedWeight.of(weight.stored, probe.dtype, probe.device)
        getattr(type(module), internals.CONVERT)(module, keep_ours, recurse)
        if part and setup and (_described(module) != before or part.change() != setup.outdated):
            set_parts(module, {"": setup})
    return module


def _extra_repr(module: nn.Module) -> str:
    """The float module's `extra_repr`, plus the type of each quantized weight and of its input."""
    layers = {name: weight.stored.layer() for name, weight in weights_of(module).items()}
    weights = [f"{name}={layer.weight_type}" for name, layer in layers.items()]
    inputs = dict.fromkeys(f"input={layer.input_type}" for layer in layers.values() if layer.input)
    return ", ".join(filter(None, [type(module).extra_repr(module), *weights, *inputs]))


def _replicate(module: nn.Module) -> nn.Module:
    """Makes a `DataParallel` replica, which has no traces and so runs layer by layer.

    Its weights are bound to its own buffers, which `DataParallel` then replaces.
    """
    replica = getattr(type(module), internals.REPLICATE)(module)
    for name, stored in members.own_layers(module).items():
        weight = vars(module)[name]
        twin = Stored(replica, name, stored.layer())
        vars(replica)[name] = QuantizedWeight.of(twin, weight.dtype, weight.device)
    for name in vars(module)[MEMBERS] - {members.BUFFERS, "flatten_parameters"}:
        del vars(replica)[name]
    return replica


def _deepcopy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Copies the float structure, and installs copies of the quantized weights in it."""
    contents = contents_of(module)
    copies = {
        layer: replace(
            layer, codes=copy.deepcopy(layer.codes, memo), scales=copy.deepcopy(layer.scales, memo)
        )
        for layer in contents.layers.values()
    }
    layers = {name: copies[layer] for name, layer in contents.layers.items()}
    setups = {path: part.current() for path, part in parts_of(module).items()}
    twin = members.float_copy(module, members.blank, memo)
    return install(twin, layers, setups, vars(module).get(ORIGIN), contents.dtypes, fuses=False)


def _reduce(module: nn.Module, _: Any) -> tuple[Any, ...]:
    """Pickles the model as its `Contents` and, if possible, its architecture without weights."""
    contents, stored = contents_of(module), None
    if not isinstance(module, QuantizedModel):
        contents.digests = digests_of(skeleton := members.skeleton_of(module), contents)
        try:
            torch.save(skeleton, buffer := io.BytesIO())
            stored = buffer.getvalue()
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
            # The architecture cannot be pickled, as with a local class. A model that is traced
            # whole can do without it.
            if "" not in contents.setups or vars(module)[PART].reason():
                raise
    encoder = Encoder(objects=[])
    record = encoder.value(records.describe(contents))
    return unpickle, (VERSION, record, encoder.tensors, encoder.objects, stored)


def architecture_in(stored: bytes | None, is_needed: bool) -> nn.Module | None:
    """Unpickles a stored architecture. If its classes are missing, gives None unless needed."""
    try:
        return stored and torch.load(io.BytesIO(stored), "cpu", weights_only=False)  # type: ignore[return-value]
    except (ImportError, AttributeError):
        if is_needed:
            raise
    return None


def unpickle(version: int, *given: Any) -> nn.Module:
    """Rebuilds a model from what `_reduce` stored. Pickles name this function: do not move it."""
    if version > VERSION:
        raise ValueError(f"the pickle is from a newer qops (format {version}): upgrade qops")
    record, held, objects, stored = given
    contents = records.read(Decoder(held, objects).value(record))
    return build(contents, architecture_in(stored, "" not in contents.setups))


def _save_state(module: nn.Module, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """Overrides `_save_to_state_dict`, to write the module's recipe in place of our buffers."""
    getattr(type(module), internals.SAVE_STATE)(module, state, prefix, keep_vars)
    for name in members.our_tensors(module):
        state.pop(prefix + name, None)
    layers = {name: stored.layer() for name, stored in members.own_layers(module).items()}
    uses, part = None, vars(module).get(PART)
    if part:  # A changed module saves no uses, since its calibrated ranges may not hold.
        uses = {} if part.change() else part.setup.uses
    own = state_dicts.entries(layers, uses, bool(part and part.setup.is_incomplete))
    if ORIGIN in vars(module):
        own[state_dicts.VERSION_KEY] = torch.tensor(VERSION, device="cpu")
    if part or layers or ORIGIN in vars(module):
        state.update({prefix + name: value for name, value in own.items()})


def _load_state(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Overrides `_load_from_state_dict`. The outermost quantized module loads the whole recipe."""
    *_, missing, _, errors = rest
    if state.pop(prefix + _PENDING, None) is None:
        try:
            with torch.inference_mode(False), torch.no_grad():
                vars(module)[_PENDING] = loading.take_state(module, state, prefix, missing)
        except ValueError as error:
            errors.append(str(error))
        _take_over(module)
        for path, inner in module.named_modules(prefix=prefix.rstrip("."), remove_duplicate=False):
            ours = {name: getattr(inner, name) for name in members.our_tensors(inner)}
            ours |= {_PENDING: True} if MEMBERS in vars(inner) and inner is not module else {}
            # List our own tensors in the state dict. PyTorch then copies each onto itself, and
            # reports none as missing.
            state |= {f"{path}.{name}".lstrip("."): value for name, value in ours.items()}
    getattr(type(module), internals.LOAD_STATE)(module, state, prefix, *rest)


def _finish_loading(module: nn.Module, _: Any) -> None:
    """Rebuilds the parts after `load_state_dict`, as their graphs depend on float tensors too."""
    if (pending := vars(module).pop(_PENDING, None)) is not None:
        with torch.inference_mode(False), torch.no_grad():
            set_parts(module, pending())


setattr(_finish_loading, MEMBERS, True)  # Tags the hook as ours, so `float_copy` drops it.

_METHODS: dict[str, Callable[..., Any]] = {
    internals.CONVERT: _convert,
    internals.REPLICATE: _replicate,
    internals.SAVE_STATE: _save_state,
    internals.LOAD_STATE: _load_state,
    "extra_repr": _extra_repr,
    "__deepcopy__": _deepcopy,
    "__reduce_ex__": _reduce,
}
