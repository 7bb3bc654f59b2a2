"""Graphs and the values in them as JSON. Reading it runs no code that the text chooses."""

import keyword
import math
import operator
import re
from collections import OrderedDict, namedtuple
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from qops.quantizer.nodes import GAINS, INDICES, ROW, ungained, unrounded
from qops.quantizer.places import PLACE
from qops.quantizer.transposed import GROUPS

_ARITHMETIC = (
    "getitem add sub mul truediv floordiv mod pow neg pos abs and_ or_ xor not_ lshift rshift "
    "eq ne lt le gt ge"
)
_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{name: getattr(torch, name) for name in dir(torch) if name.lstrip("_").startswith("sym_")},
    "round": round,
    "getattr": getattr,
    "unrounded": unrounded,
    "ungained": ungained,
}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}
# Ops that reach beyond tensors.
_BARRED = re.compile(r"(aten\.(from_file|save|_?print|warn)|prim|_?c10d\w*|profiler|debugprims)\b")
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_CONTAINERS: dict[str, Any] = {cls.__name__: cls for cls in (tuple, list, dict, OrderedDict)}
_META = ("nn_module_stack", PLACE, ROW, GROUPS, GAINS, INDICES)


class MissingOp(ValueError):
    pass


class Record(OrderedDict[str, Any]):
    """Stands for a result whose class is not imported. Takes keys, attributes and positions."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        return super().__getitem__(key)


pytree.register_pytree_node(
    Record,
    lambda record: (list(record.values()), list(record)),
    lambda values, keys: Record(zip(keys, values, strict=True)),
    serialized_type_name="qops.Record",
    flatten_with_keys_fn=lambda r: ([(pytree.MappingKey(k), v) for k, v in r.items()], list(r)),
)


def _name(text: Any, dotted: bool = False) -> str:
    """Names become part of a graph's Python code."""
    if not re.fullmatch(r"[\w.:/ -]+" if dotted else r"[^\W\d]\w*", text) or keyword.iskeyword(
        text
    ):
        raise ValueError(f"{text!r} is not a name")
    if re.search(r"(^|\.)__\w+__(\.|$)", text):
        raise ValueError(f"{text!r} is not a name")
    return str(text)


def _op(name: str) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    try:
        found = operator.attrgetter(name)(torch.ops)
    except AttributeError:
        raise MissingOp(
            f"the model needs the op {name}: import the library that defines it"
        ) from None
    is_op = isinstance(found, torch._ops.OpOverload | torch._ops.HigherOrderOperator)
    if not is_op or _BARRED.match(name):
        raise ValueError(f"{name} is not an op that a model may hold")
    return found


def _type_name(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


class Encoder:
    """Collects tensors apart from the JSON, and in `objects` what it cannot spell."""

    def __init__(self, objects: list[Any] | None = None) -> None:
        self.tensors: list[torch.Tensor] = []
        self.objects = objects
        self._indices: dict[int, int] = {}

    def _object(self, value: Any) -> Any:
        if self.objects is None:
            raise TypeError(f"the model holds {value!r}, which a file cannot")
        self.objects.append(value)
        return {"object": len(self.objects) - 1}

    def value(self, value: Any) -> Any:
        if type(value) is float and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Node):
            return {"node": value.name}
        if isinstance(value, torch.Tensor):
            if self._indices.setdefault(id(value), len(self.tensors)) == len(self.tensors):
                self.tensors.append(value)
            return {"tensor": self._indices[id(value)]}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.value(list(value))}
        if isinstance(value, dict):
            return {"dict": self.value([list(item) for item in value.items()])}
        if isinstance(value, slice):
            return {"slice": self.value([value.start, value.stop, value.step])}
        if isinstance(value, complex):
            return {"complex": self.value([value.real, value.imag])}
        if isinstance(value, _CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, pytree.TreeSpec):
            return self._structure(value)
        if isinstance(value, GraphModule):
            found = {
                n.target: getattr(value, n.target) for n in value.graph.find_nodes(op="get_attr")
            }
            return {"subgraph": self.value([value.graph, found])}
        if isinstance(value, Graph):
            return {"graph": [self._node(node) for node in value.nodes]}
        return self._object(value)

    def _structure(self, spec: pytree.TreeSpec) -> Any:
        if spec.is_leaf():
            return {"structure": None}
        kind, context = spec.type.__name__, spec.context
        if spec.type not in _CONTAINERS.values():
            if self.objects is not None and spec.type is not Record:
                return self._object(spec)
            if spec.type is namedtuple:
                kind, context = "namedtuple", [context.__name__, list(context._fields)]
            else:
                kind = _type_name(spec.type)
        return {"structure": self.value([kind, context, spec.children()])}

    def _node(self, node: Node) -> list[Any]:
        target: Any = node.target
        if isinstance(target, torch._ops.OpOverload):
            target = str(target)
        elif isinstance(target, torch._ops.HigherOrderOperator):
            target = f"higher_order.{target.name()}"
        elif node.op == "call_function":
            target = _NAMES.get(target) or self._object(target)
        elif node.op.startswith("call"):
            target = self._object(target)
        meta = {key: node.meta[key] for key in _META if key in node.meta}
        if "nn_module_stack" in meta:
            meta["nn_module_stack"] = [list(entry) for entry in meta["nn_module_stack"].values()]
        return [node.name, node.op, target, *map(self.value, (node.args, node.kwargs)), meta]


class Decoder:
    def __init__(self, tensors: list[torch.Tensor], objects: list[Any] | None = None) -> None:
        self.tensors, self.objects = tensors, objects or []
        self._nodes: dict[str, Node] = {}

    def value(self, data: Any) -> Any:
        if isinstance(data, list):
            return [self.value(item) for item in data]
        if not isinstance(data, dict):
            return data
        ((kind, content),) = data.items()
        if kind == "graph":
            return Decoder(self.tensors, self.objects)._graph(content)
        if kind == "torch" and isinstance(found := getattr(torch, content), _CONSTANTS):
            return found
        return {
            "float": float,
            "node": self._nodes.__getitem__,
            "tensor": self.tensors.__getitem__,
            "object": self.objects.__getitem__,
            "tuple": tuple,
            "dict": dict,
            "slice": lambda ends: slice(*ends),
            "complex": lambda parts: complex(*parts),
            "device": torch.device,
            "structure": _structure,
            "subgraph": lambda pair: GraphModule(pair[1], pair[0]),
        }[kind](self.value(content))  # type: ignore[operator]

    def _graph(self, rows: list[Any]) -> Graph:
        graph = Graph()
        for name, op, target, args, kwargs, meta in rows:
            args, kwargs = self.value(args), self.value(kwargs)
            if isinstance(target, dict):
                target = self.objects[target["object"]]
            elif op == "call_function":
                target = _op(target)
            elif op in ("placeholder", "get_attr", "output"):
                target = _name(target, dotted=op == "get_attr")
            else:
                raise ValueError(f"{op!r} is not a kind of node")
            if target is getattr and args[1] != "device":
                raise ValueError("a graph reads no attribute but a tensor's device")
            kwargs = {_name(key): value for key, value in kwargs.items()}
            node = self._nodes[name] = graph.create_node(op, target, args, kwargs, _name(name))
            node.meta = {key: meta[key] for key in _META if key in meta}
            if stack := meta.get("nn_module_stack"):
                node.meta["nn_module_stack"] = {f"L__self__{e[0]}": tuple(e) for e in stack}
            else:
                node.meta.pop("nn_module_stack", None)
        return graph


def _structure(content: list[Any] | None) -> pytree.TreeSpec:
    if content is None:
        return pytree.tree_structure(0)
    kind, context, children = content
    if kind == "namedtuple":
        return pytree.TreeSpec(namedtuple, namedtuple(*context), children)
    registered = {_type_name(cls): cls for cls in pytree.SUPPORTED_NODES if isinstance(cls, type)}
    if cls := _CONTAINERS.get(kind) or registered.get(kind):
        return pytree.TreeSpec(cls, context, children)
    # A dataclass's context lists its fields, and then those that are None.
    keys = context[0] if context and isinstance(context[0], list) else context
    if isinstance(keys, list) and len(keys) == len(children):
        return pytree.TreeSpec(Record, keys, children)
    return pytree.TreeSpec(tuple, None, children)
