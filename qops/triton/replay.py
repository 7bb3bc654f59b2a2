"""Records an op's launches as a small generated Python function, like Inductor's wrapper code.

This relies on the op touching tensor data only through `launch`. The function holds no tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch._C._dynamo import guards

from qops.spec.kernels import Repeat
from qops.spec.tuning import AUTOTUNE
from qops.triton.launch import INTERPRETED, Launch, Recording, launch, recording

# Triton specializes a kernel on whether each pointer has this alignment, and our tile choice
# depends on it too.
_ALIGNMENT = 16


class _UnknownTensorError(Exception):
    """A kernel got a tensor that a replay cannot rebuild: a copy, or a view with another dtype."""


def _moved(owner: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """A view that starts `offset` bytes after `owner`, since the interpreter takes no addresses."""
    start = int(owner.storage_offset()) + offset // owner.element_size()
    return owner.as_strided(shape, strides, start)


class _Writer:
    """Generates the source of `repeat(tensors)`.

    `owners` are the tensors that a kernel's pointers may point into. In the source, `t0` is the
    first of them and `a0` its address. Every other value is a constant in the function's globals.
    """

    def __init__(self, owners: Sequence[Tensor]) -> None:
        self.owners, self.lines = owners, ["def repeat(tensors):"]
        self.constants: dict[str, Any] = {}

    def add(self, line: str) -> None:
        self.lines.append(f"    {line}")

    def constant(self, value: Any) -> str:
        """Makes `value` a global of the function, and returns its name."""
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def first_with_storage_of(self, tensor: Tensor) -> int:
        storages = [each.untyped_storage().data_ptr() for each in self.owners]
        memory = tensor.untyped_storage().data_ptr()
        if memory not in storages:
            raise _UnknownTensorError
        return storages.index(memory)

    def _pointer(self, view: Tensor) -> str:
        i = self.first_with_storage_of(view)
        if self.owners[i].dtype != view.dtype:
            raise _UnknownTensorError
        offset = view.data_ptr() - self.owners[i].data_ptr()
        if INTERPRETED:
            return f"{self.constant(_moved)}(t{i}, {tuple(view.shape)}, {view.stride()}, {offset})"
        return f"a{i} + {offset}" if offset else f"a{i}"

    def argument(self, value: Any) -> str:
        """The source for a kernel argument. Named tuples stay named only for the interpreter."""
        if isinstance(value, Tensor):
            return self._pointer(value)
        if not _holds_tensor(value):
            return self.constant(value)
        fields = "".join(f"{self.argument(field)}, " for field in value)
        is_named = INTERPRETED and type(value) is not tuple
        return f"{self.constant(type(value)) if is_named else ''}({fields})"

    def start(self, made: Launch, device: torch.device) -> None:
        """Adds the lines that repeat the launch `made`."""
        arguments, kernel = ", ".join(map(self.argument, made.arguments)), made.compiled
        if INTERPRETED:
            start = functools.partial(launch, made.kernel, made.programs, made.tile, device)
            self.add(f"{self.constant(start)}({arguments})")
            return
        # Triton's launcher builds metadata for profiler hooks even if there are none, so it is used
        # only when a hook is installed.
        hooks = triton.knobs.runtime.launch_enter_hook
        hooks, described = getattr(hooks, "calls", hooks), kernel[made.programs, 1, 1]
        arguments += f", {self.constant(made.tile)}"
        self.add(f"if {self.constant(hooks)}: {self.constant(described)}({arguments})")
        run, function, metadata = map(
            self.constant, (kernel.run, kernel.function, kernel.packed_metadata)
        )
        place = f"{made.programs}, 1, 1, stream, {function}, {metadata}, None, None, None"
        self.add(f"else: {run}({place}, {arguments})")

    def function(self) -> Repeat:
        exec(compile("\n".join(self.lines), "<qops replay>", "exec"), self.constants)
        return self.constants.pop("repeat")


def _holds_tensor(value: Any) -> bool:
    return any(map(_holds_tensor, value)) if isinstance(value, tuple) else torch.is_tensor(value)


def _write(tensors: Sequence[Tensor], result: Any, made: Recording) -> Repeat:
    """Generates a function that checks its tensors' addresses, allocates memory and launches."""
    fresh = [*made.scratch, *(result if isinstance(result, list) else [result])]
    code, given = _Writer([*tensors, *fresh]), range(len(tensors))
    device = code.owners[-1].device
    code.add("".join(f"t{i}, " for i in given) + "= tensors")
    for i in given:
        code.add(f"a{i} = t{i}.data_ptr()")
    places = (each.data_ptr() % _ALIGNMENT for each in tensors)
    moves = " | ".join(f"a{i} ^ {place}" if place else f"a{i}" for i, place in enumerate(places))
    code.add(f"if ({moves}) & {_ALIGNMENT - 1}: return None")
    # Arguments in one storage are all reached from the first, so they must stay as far apart.
    for i, each in enumerate(tensors):
        if each.numel() and (first := code.first_with_storage_of(each)) != i:
            distance = each.data_ptr() - tensors[first].data_ptr()
            code.add(f"if a{i} - a{first} != {distance}: return None")
    if not AUTOTUNE.get():
        code.add(f"if {code.constant(AUTOTUNE.get)}(): return None")
    if device.type == "cuda":
        current = code.constant(torch._C._cuda_getDevice)
        code.add(f"if {current}() != {device.index}: return elsewhere(tensors)")
    # Scratch is new for each call, since calls on other streams may overlap.
    empty = code.constant(getattr(guards, f"_empty_strided_{device.type}"))
    for i, each in enumerate(fresh, len(tensors)):
        layout = f"{tuple(each.shape)}, {each.stride()}, {code.constant(each.dtype)}"
        code.add(f"t{i} = {empty}({layout}); a{i} = t{i}.data_ptr()")
    if not INTERPRETED:
        stream = triton.runtime.driver.active.get_current_stream
        code.add(f"stream = {code.constant(stream)}({device.index})")
    for started in made.launches:
        code.start(started, device)
    names = ", ".join(f"t{i}" for i in range(len(tensors) + len(made.scratch), len(code.owners)))
    code.add(f"return [{names}]" if isinstance(result, list) else f"return {names}")
    repeat = code.function()

    def elsewhere(tensors: list[Tensor]) -> Any:
        with torch.cuda.device(device):
            return repeat(tensors)

    code.constants["elsewhere"] = elsewhere
    return repeat


def record(run: Callable[[], Any], tensors: Sequence[Tensor]) -> tuple[Any, Repeat | None]:
    """Calls `run`. Returns its result, and if possible a function that replays its launches."""
    with recording() as made:
        first = run()
    if not made.launches:
        return first, None
    try:
        return first, _write(tensors, first, made)
    except _UnknownTensorError:
        return first, None
