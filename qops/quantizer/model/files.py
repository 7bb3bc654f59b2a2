"""`qops.save` and `qops.load`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from qops.quantizer.copies import eval_copy, unwrapped
from qops.quantizer.model import members
from qops.quantizer.model.assembly import build, set_parts
from qops.quantizer.model.contents import QuantizedModel, contents_of, digests_of
from qops.quantizer.process import quiet
from qops.quantizer.runtime.part import parts_of
from qops.quantizer.runtime.weight import layers_of
from qops.quantizer.storage import archive, records
from qops.quantizer.storage.allowed import MissingOp
from qops.quantizer.storage.encoding import Decoder
from qops.quantizer.storage.recipes import VERSION
from qops.quantizer.storage.records import Contents


def _with_fresh_traces(model: nn.Module) -> Contents:
    """The `Contents` to save, with all the traces that loading without the architecture needs.

    Parts that have changed since `quantize` are traced again, and spare traces are added for other
    branches. `model` itself is not changed.
    """
    from qops.quantizer.model import retracing  # Imported late, since it loads `torch.export`.

    contents, floats, changed = contents_of(model), members.dequantized(model), {}
    for path, part in parts_of(model).items():
        setup, module = replace(contents.setups[path], signature=None), floats.get_submodule(path)
        if setup.outdated and setup.is_incomplete:
            raise ValueError(f"the model cannot be saved, since {setup.outdated}")
        # A part that has changed, or has hooks, is traced again. It keeps its uses only if the
        # calibrated ranges between its layers still hold.
        if setup.outdated or part.reason():
            changed[path] = retracing.traced_again(module, setup)
            is_same = not (setup.outdated or any(each.is_spare for each in changed[path].traces))
            setup = changed[path] = replace(changed[path], uses=setup.uses if is_same else {})
        is_whole = not path and setup.traces and not setup.is_incomplete
        if is_whole and (spares := retracing.spares(module, setup, part.binder)):
            changed[path] = replace(setup, traces=[*setup.traces, *spares])
    if changed:  # The file also holds their fused programs.
        set_parts(model := copy.deepcopy(model), changed)
        for part in parts_of(model).values():
            for accelerator in part.accelerators if part.device.type == "cpu" else ():
                accelerator.prepare()
        contents = contents_of(model)
    contents.digests = digests_of(floats, contents)
    return contents


def save(model: nn.Module, file: archive.Destination) -> None:
    """Saves a quantized model as a `.qops` file, which `qops.load` reads.

    The file holds the int8 weights, the calibrated ranges, the remaining float tensors and the
    traced graphs. So that it can run without the model's code, `save` first traces the calls that
    fitted no trace and the branches that nearby input sizes take, which can last a minute or two.

    Args:
        model: A model from `qops.quantize` or `qops.load`, which may be wrapped in `torch.compile`
            or `DataParallel`. It is not changed.
        file: A path, or a binary file that is open for writing. If saving fails, an existing file
            at the path stays as it was.

    Raises:
        TypeError: If `model` is not quantized or holds a value that a file cannot, or if `file` is
            neither a path nor a binary file.
        ValueError: If the traces no longer match `model` and it cannot be traced again, as when it
            was loaded without its architecture and then changed.
    """
    if not (
        isinstance(model, nn.Module) and (layers_of(model := unwrapped(model)) or parts_of(model))
    ):
        raise TypeError(f"model must come from qops.quantize, but is a {type(model).__name__}")
    archive.require_binary(file, "write")
    with torch.inference_mode(False), torch.no_grad():
        if not isinstance(model, QuantizedModel):
            contents = _with_fresh_traces(model)
        elif reason := parts_of(model)[""].reason():
            raise ValueError(f"the model cannot be saved without its architecture, since {reason}")
        else:
            contents = contents_of(model)
    archive.write(file, VERSION, records.describe(contents))


def read(data: bytes) -> tuple[int, Contents]:
    """Returns a file's format version, and its contents converted to the current format."""
    version, body, tensors = archive.read(data, VERSION)
    if version == VERSION:
        return version, records.read(Decoder(tensors).value(body))
    with quiet():  # This imports Inductor, which gives deprecation warnings.
        from qops.quantizer.legacy import files

    return version, files.read(body, tensors)


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Turns errors into a `ValueError` about a damaged file, unless they say more than that."""
    try:
        yield
    except (archive.Newer, MissingOp):
        raise
    except Exception as error:  # Damage can surface at any step, as any kind of error.
        raise ValueError(f"the file is damaged, or is not from qops.save: {error}") from error


def load(file: archive.Source, model: nn.Module | None = None) -> nn.Module:
    """Loads a quantized model that `qops.save` wrote.

    It needs no calibration data and no float weights, and it unpickles nothing.

    Args:
        file: A path, a binary file that is open for reading, or the file's bytes.
        model: The float architecture, with any weights or on the meta device. It is not changed.
            With it, the result has the model's own classes and methods. Without it, the result runs
            only the saved traces, and raises on a call that fits none. It is required if the model
            did not trace whole.

    Returns:
        The quantized model, on the CPU and in eval mode.

    Raises:
        TypeError: If `file` or `model` has the wrong type.
        ValueError: If the file is damaged, is from a newer qops or needs a custom op that is not
            imported, or if `model` is required but missing, or is another architecture.
    """
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    archive.require_binary(file, "read")
    data = archive.contents(file)
    with torch.inference_mode(False):
        if model is not None and members.MEMBERS in vars(model := unwrapped(model)):
            model = members.skeleton_of(model)
        with reporting_damage():
            _, contents = read(data)
            if model is None and "" in contents.setups:
                return build(contents, None)
        return build(contents, None if model is None else eval_copy(model))
