"""Routes each call of a traced module to a trace that fits it, or else to its own `forward`."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph

from qops import routes
from qops.quantizer import internals
from qops.quantizer.conversion.apply import apply
from qops.quantizer.copies import device_of_model, home_of, precision, tensors
from qops.quantizer.graph import names
from qops.quantizer.graph.marks import MODULES, copy_graph
from qops.quantizer.internals import pytree
from qops.quantizer.recipe import Layer, Uses, joined, layers_only
from qops.quantizer.runtime import compiling
from qops.quantizer.runtime.accelerator import Accelerator
from qops.quantizer.runtime.checks import Limit
from qops.quantizer.runtime.exporting import checked
from qops.quantizer.runtime.functions import runs_kernels
from qops.quantizer.runtime.limits import Limits
from qops.quantizer.runtime.tokens import new_token
from qops.quantizer.runtime.watch import Watch
from qops.quantizer.runtime.weight import layers_of, weights_of
from qops.quantizer.tracing.program import Program
from qops.quantizer.tracing.signature import PLAIN, Binder, Call, Form
from qops.quantizer.tracing.snapshot import Reads
from qops.quantizer.tracing.trace import Trace
from qops.quantizer.warning import QuantizationWarning
from qops.spec.gpus import has_kernels

PART = "qops_part"  # The attribute of a traced module that holds its `Part`.

# How many entries `Setup.misses` may have.
_MOST_MISSES = 32


@dataclass
class Setup:
    """Everything that a `Part` is built from, apart from its module and that module's weights.

    Attributes:
        uses: The recipe's decision for each use of a value in the traces.
        stack: The path and type of the module and of its ancestors, in the model that was
            quantized.
        programs: A cache of fused CPU programs: see `Accelerator.known`.
        signature: The signature of `forward`. A part that is given one does not have the module's
            own code.
        outdated: The reason why the traces no longer match the module for good, or None.
        is_incomplete: The module lacks tensors that its own code needs: see `Recipe.incomplete`.
        misses: The forms of calls that no trace accepted, for `save` to trace.
        digest: A hash of the attributes that the traces read, kept for a module that was loaded
            without its architecture.
        is_entrance: The module is inside the model, and reads the model's own inputs.
    """

    traces: list[Trace]
    uses: Uses
    stack: names.Stack
    programs: dict[str, Program] = field(default_factory=dict)
    signature: inspect.Signature | None = None
    outdated: str | None = None
    is_incomplete: bool = False
    misses: dict[str, Form] = field(default_factory=dict)
    digest: str | None = None
    is_entrance: bool = False

    @property
    def reads(self) -> Reads | None:
        """The module attributes that any trace read, or None if that is not known."""
        found: dict[str, set[str]] = {}
        for trace in self.traces:
            if trace.reads is None:
                return None
            for path, read in trace.reads.items():
                found.setdefault(path, set()).update(read)
        return {path: sorted(read) for path, read in found.items()}


class Part:
    """The dispatcher of one traced module: the whole model, or a traceable submodule of it.

    Its `forward` replaces the module's.

    Attributes:
        own_code: The module's original `forward`, or None if it was loaded without its
            architecture.
        accelerators: One for each trace. The module's `graph` and `code` show the first.
        usable: The accelerators that may take calls. Spare traces are left out if the module's own
            code can run.
        is_one_layer: The module is a single layer, whose own code gives the same result as its
            trace with less overhead.
        escapes: For each message about an out-of-range input, a function that leaves Dynamo and
            runs the call in float.
        findings: For the call that Dynamo is compiling, that message or None, and whether guards
            check all of its arguments.
        derived: The computed tensors that the graphs read, such as folded biases. The module holds
            them as extra buffers.
    """

    def __init__(self, module: nn.Module, setup: Setup) -> None:
        self.module, self.path = module, setup.stack[-1][0]
        self.own_code = None if setup.signature else module.forward
        # An instance-level `forward` that ours replaces, kept so that it can be restored.
        self.own_forward = vars(module).get("forward")
        self.binder = Binder(setup.signature or inspect.signature(module.forward))
        self.escapes: dict[str, Callable[[Call], Any]] = {}
        self.findings: tuple[str | None, bool] = None, False
        self.derived: dict[str, Any] = {}
        self.watch: Watch
        self.build(setup)

    def drop_derived(self) -> None:
        for name in self.derived:
            internals.buffers_of(self.module).pop(name, None)
        self.derived = {}

    def build(self, setup: Setup) -> None:
        """Applies the recipe to the traces, with the tensors that the module holds now."""
        self.drop_derived()
        module, self.setup, self.token = self.module, setup, new_token(self)
        held, layers, self.dtype = tensors(module), layers_of(module), precision(module)
        self.device = device_of_model(module)
        graphs = [
            apply(trace, self.uses_for(trace), layers, held, self.derived, self.device)
            for trace in setup.traces
        ]
        # Dynamo refuses to read from a recurrent layer, so the graphs reach its tensors through
        # aliases on this module.
        for node in (node for graph in graphs for node in graph.find_nodes(op="get_attr")):
            if "." in node.target and isinstance(home_of(module, node.target)[0], nn.RNNBase):
                alias = f"qops_{node.target.replace('.', '_')}"
                self.derived[alias], node.target = held[node.target], alias
        subgraphs = {name: v for name, v in self.derived.items() if not torch.is_tensor(v)}
        internals.buffers_of(module).update(
            {n: v for n, v in self.derived.items() if n not in subgraphs}
        )
        self.accelerators = [
            Accelerator(trace, graph, module, self.device, self.dtype, setup.programs)
            for trace, graph in zip(setup.traces, graphs, strict=True)
        ]
        for each in self.accelerators:
            vars(each.module).update(subgraphs)
        has_code = self.own_code is not None and not setup.is_incomplete
        self.is_one_layer = has_code and bool(self.path) and _is_one_layer(layers, setup.uses)
        self.usable = [each for each in self.accelerators if not (has_code and each.trace.is_spare)]
        known = self.accelerators if self.device.type != "meta" else []
        self.limits = Limits(
            self.path, [(a.form, a.module.graph, a.fetch) for a in known], self.device
        )
        self.is_entrance = setup.is_entrance or not self.path
        if self.is_entrance:
            self._limit_first_layers()

    def _limit_first_layers(self) -> None:
        """Makes the first layers check the range of their own inputs.

        A method such as `forward_features` reaches them without the check in `forward`.
        """
        for path, module in self.module.named_modules():
            for name, weight in weights_of(module).items():
                if f"{joined(path, name)}_codes" in self.limits.entrances and (
                    rounding := weight.stored.input
                ):
                    least = min(rounding.gains.factors) if rounding.gains else 1
                    ends = rounding.ends[0] / least, rounding.ends[1] / least
                    weight.stored.limit = Limit(
                        f"the input of {joined(self.path, path).strip('.')!r}", [ends], self.device
                    )

    def uses_for(self, trace: Trace) -> Uses:
        """The uses to apply. In an uncalibrated trace, only weights and layer inputs are int8."""
        return self.setup.uses if trace.is_calibrated else layers_only(self.setup.uses)

    def start_watching(self) -> None:
        """Records the module's present state as the one that its traces are valid for."""
        live = {
            id(each) for accelerator in self.accelerators for each in accelerator.held().values()
        }
        self.watch = Watch(self.module, self.setup.reads, live)

    def prepare(self) -> None:
        """Makes the fused programs now, so that no call waits for one."""
        if self.setup.outdated is None and has_kernels(self.device):
            for each in self.usable:
                each.prepare()

    def change(self) -> str | None:
        """How the module has changed since it was traced, or None. Hooks do not count."""
        return self.setup.outdated or self.watch.change()

    def reason(self) -> str | None:
        """Why no trace can take a call now, whatever its arguments, or None if one can."""
        return self.setup.outdated or self.watch.reason()

    def current(self) -> Setup:
        """A `Setup` to rebuild this part from, for a copy or after its tensors have changed."""
        programs = {k: p for each in self.accelerators for k, p in each.programs.items()}
        return replace(
            self.setup, programs=programs, outdated=self.change(), misses={**self.setup.misses}
        )

    def edited(self, graph: Graph) -> Setup:
        """A `Setup` whose first trace is `graph`, a q/dq graph that the user has edited."""
        first, setup, graph = self.accelerators[0], self.current(), copy_graph(graph, [MODULES])
        constants = first.trace.constants | self.derived
        trace = replace(first.trace, graph=graph, constants=constants, is_rigid=True)
        return replace(setup, traces=[trace, *setup.traces[1:]])

    def find(self, call: Call) -> tuple[Accelerator, list[Any]] | None:
        """The first accelerator whose trace accepts `call`, and the flat inputs for it."""
        named = self.binder.name(*call)
        for accelerator in self.usable:
            inputs = accelerator.form.served(self.binder, named)
            if inputs is not None:
                return accelerator, inputs
        return None

    def misfit(self, call: Call | None) -> str:
        """Why no trace takes `call`."""
        if not self.usable:
            return "hooks inside it changed its results when it was traced"
        form = self.usable[0].form
        if call is None:
            return "the quantized model was traced for tensors and plain values"
        needs = form.needs(self.binder, self.binder.name(*call))
        return f"the quantized model was traced for inputs with {needs}"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_compiling = torch.compiler.is_dynamo_compiling()
        if is_compiling:
            reason = compiling.reason_of(self.token)
            internals.show_to_dynamo(compiling.look_at_call, self.token, (args, kwargs))
            fault, is_guarded = compiling.findings_of(self.token)
            if fault:
                return self.escapes[fault]((args, kwargs))
            if not is_guarded:
                args, kwargs = self._checked_in_graph((args, kwargs))
        elif fault := self.fault((args, kwargs)):
            return self.in_float(fault, (args, kwargs))
        elif self.is_one_layer and routes.HEARD.get() is None:
            return self.own_code(*args, **kwargs)  # type: ignore[misc]
        else:
            reason = self.reason()
            if torch.compiler.is_exporting():
                args, kwargs = self._checked_in_graph((args, kwargs))
        found = self.find((args, kwargs)) if reason is None else None
        if found is not None:
            kind = self.device.type
            if kind != "meta" and torch.is_autocast_enabled(kind):
                with torch.autocast(kind, enabled=False):
                    results = self._run(*found)
            else:
                results = self._run(*found)
            if results is not None:
                return results[0]
            reason = "its fused program does not take these sizes or strides"
        if self.own_code is None or self.setup.is_incomplete:
            _refuse(self, reason, (args, kwargs))
        if not is_compiling:
            self._note_miss(reason, (args, kwargs))
        return self.own_code(*args, **kwargs)  # type: ignore[misc]

    def _run(self, accelerator: Accelerator, inputs: list[Any]) -> tuple[Any] | None:
        """Runs a trace. Returns its result in a 1-tuple, or None to fall back to `own_code`."""
        trace, flat = accelerator.trace, None
        if runs_kernels(*inputs) and has_kernels(self.device):
            flat = accelerator.run_fused(inputs)
            if flat is None and self.own_code is not None and not self.setup.is_incomplete:
                return None
            if flat is None:
                warnings.warn(
                    "no fused program takes these sizes or strides, so this call runs unfused",
                    QuantizationWarning,
                    stacklevel=5,
                )
            if (heard := routes.HEARD.get()) is not None:
                heard[routes.Route(self.path)] = None
        if flat is None:
            result = accelerator.run_spelled(inputs)
            if self.dtype == torch.float32 and not trace.dtypes:
                return (result,)
            flat = pytree.tree_leaves(result)
        if self.dtype != torch.float32 or trace.dtypes:
            flat = [
                each.to(trace.dtypes.get(i, self.dtype))
                if isinstance(each, Tensor) and each.dtype == torch.float32
                else each
                for i, each in enumerate(flat)
            ]
        return (pytree.tree_unflatten(flat, trace.outputs),)

    def fault(self, call: Call) -> str | None:
        """The message for an argument of `call` that has NaN or is far out of range, or None."""
        for limit, value in self.limits.paired(self.binder.name(*call)):
            if runs_kernels(value) and limit.is_broken_by(value):
                return limit.fault
        return None

    def _checked_in_graph(self, call: Call) -> Call:
        """`call`, with the model's inputs checked in the graph, where no guard can see them.

        An inner part's are left alone: one unusual activation must not make a whole call fail.
        """
        if not self.is_entrance:
            return call
        writes = any(each.form.writes_inputs for each in self.accelerators)
        for limit, value in list(self.limits.paired(self.binder.name(*call))):
            if (new := checked(limit, value, writes)) is not value:
                call = pytree.tree_map(partial(_swapped, value, new), call)
        return call

    def in_float(self, fault: str, call: Call) -> Any:
        """Warns of `fault`, and runs the call with float activations and dequantized weights."""
        if (heard := routes.HEARD.get()) is not None:
            heard[routes.Route(self.path, fault)] = None
        note = f"{fault}, so this call runs in float, and slowly. Calibrate on inputs like it."
        warnings.warn(note, QuantizationWarning, stacklevel=5)
        with routes.unrounded():
            return self.forward(*call[0], **call[1])

    def _note_miss(self, reason: str | None, call: Call) -> None:
        """Reports to `explain` that no trace took `call`, and notes its form for `save`."""
        if (heard := routes.HEARD.get()) is not None:
            heard[routes.Route(self.path, reason or self.misfit(call))] = None
        misses, leaves = self.setup.misses, pytree.tree_leaves(call)
        if self.path or len(misses) >= _MOST_MISSES or not runs_kernels(*leaves):
            return
        if all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in leaves):
            form = Form.of(self.binder.signature, call)
            misses[repr((form.names, form.inputs))] = form

    def as_method(self) -> Callable[..., Any]:
        """`forward` as a bound method with the signature and docstring of the module's own."""
        # Dynamo keeps a few compiled versions for each code object, so no two parts may share one.
        function: Any = FunctionType(Part.forward.__code__.replace(), globals(), "forward")
        signature, this = (
            self.binder.signature,
            inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY),
        )
        function.__signature__ = signature.replace(
            parameters=[this, *signature.parameters.values()]
        )
        function.__doc__ = getattr(self.own_code, "__doc__", None)
        return MethodType(function, self)


def _swapped(old: Tensor, new: Tensor, leaf: Any) -> Any:
    return new if leaf is old else leaf


def _is_one_layer(layers: dict[str, Layer], uses: Uses) -> bool:
    """Whether a module's recipe quantizes nothing but one `weight` and that layer's input."""
    rounding = layers["weight"].input if layers.keys() == {"weight"} else None
    return rounding is not None and len(uses) <= 2 and {*uses.values()} - {rounding} == {"weight"}


def _refuse(part: Part, reason: str | None, call: Call) -> None:
    """Raises the error for a call that no trace takes, where the module's code cannot run."""
    # Arguments that do not fit the signature get Python's usual TypeError.
    part.binder.signature.bind(*call[0], **call[1])
    reason = reason or part.misfit(call)
    if part.own_code is None:
        raise ValueError(
            f"{reason}. Any other call needs its architecture: qops.load(file, model)."
        )
    raise RuntimeError(
        f"{reason}. Any other call needs float weights that the state dict of an earlier release "
        "did not hold. Quantize the float model again."
    )


def parts_of(model: nn.Module) -> dict[str, Part]:
    """The `Part` of each traced module in `model`, by the module's path."""
    return {path: vars(each)[PART] for path, each in model.named_modules() if PART in vars(each)}
