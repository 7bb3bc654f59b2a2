"""Encodes FX graphs and Python values as JSON. Decoding runs no code of the file's choosing."""

import math
from collections import OrderedDict, namedtuple
from typing import Any, ClassVar

import torch
from torch.fx import Graph, GraphModule, Node

from qops.quantizer import internals
from qops.quantizer.graph.marks import KEPT_META, MODULES
from qops.quantizer.internals import pytree
from qops.quantizer.storage import allowed

_NAMES = {function: name for name, function in allowed.FUNCTIONS.items()}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_CONTAINERS: dict[str, Any] = {cls.__name__: cls for cls in (tuple, list, dict, OrderedDict)}


class Record(OrderedDict[str, Any]):
    """Replaces a model's output class that is not imported. Index it by key, name or position."""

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


def _type_name(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


class Encoder:
    """Turns values into JSON data, with `{kind: content}` for the types that JSON lacks.

    Attributes:
        tensors: The tensors met so far. The JSON refers to them by index.
        objects: Likewise the values that have no JSON form, for a pickle to store. If this is None,
            such a value is an error.
    """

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
        """Encodes a pytree spec as its type's name, its context and its children."""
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
        if isinstance(target, internals.OpOverload):
            target = str(target)
        elif isinstance(target, internals.HigherOrderOperator):
            target = f"higher_order.{target.name()}"
        elif node.op == "call_function":
            target = _NAMES.get(target) or self._object(target)
        elif node.op.startswith("call"):
            target = self._object(target)
        meta = {key: node.meta[key] for key in KEPT_META if key in node.meta}
        if MODULES in meta:
            meta[MODULES] = [list(entry) for entry in meta[MODULES].values()]
        return [node.name, node.op, target, *map(self.value, (node.args, node.kwargs)), meta]


class Decoder:
    """The inverse of `Encoder`, which also checks each graph against `allowed`.

    Only a pickle has `objects`. A pickle is trusted anyway, so its graphs may hold anything.

    Attributes:
        functions: Further call targets that a subclass accepts, by their stored names.
        kept_meta: The keys of each node's `meta` that are restored.
    """

    functions: ClassVar[dict[str, Any]] = {}
    kept_meta: ClassVar[tuple[str, ...]] = KEPT_META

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
            return type(self)(self.tensors, self.objects)._graph(content)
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
            "subgraph": _subgraph,
        }[kind](self.value(content))  # type: ignore[operator]

    def _graph(self, rows: list[Any]) -> Graph:
        graph = Graph()
        for name, op, target, args, kwargs, meta in rows:
            args, kwargs = self.value(args), self.value(kwargs)
            if isinstance(target, dict):
                target = self.objects[target["object"]]
            elif op == "call_function":
                target = self.functions.get(target) or allowed.function(target)
            elif op in ("placeholder", "get_attr", "output"):
                target = allowed.name(target, dotted=op == "get_attr")
            else:
                raise ValueError(f"{op!r} is not a kind of node")
            if op == "placeholder":
                args, kwargs = (), {}
            if target is getattr and args[1] != "device":
                raise ValueError("a graph reads no attribute but a tensor's device")
            if not self.objects:
                _require_literal([args, *kwargs.values()])
            kwargs = {allowed.name(key): value for key, value in kwargs.items()}
            node = graph.create_node(op, target, args, kwargs, allowed.name(name))
            self._nodes[name] = node
            node.meta = {key: meta[key] for key in self.kept_meta if key in meta}
            if stack := meta.get(MODULES):
                node.meta[MODULES] = {f"L__self__{e[0]}": tuple(e) for e in stack}
            else:
                node.meta.pop(MODULES, None)
        return graph


def _require_literal(value: Any) -> None:
    """Raises unless `value` has a safe `repr`, since FX writes that into the graph's code."""
    kinds = (Node, bool, int, float, complex, str, type(None), torch.device, *_CONSTANTS)
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple):
        for item in value:
            _require_literal(item)
    elif not isinstance(value, kinds):
        raise ValueError(f"a {type(value).__name__} is not an argument of an op")


def require_held(graph: Graph, held: dict[str, Any]) -> None:
    """Raises unless `graph` reads only the tensors in `held`, and calls only its subgraphs."""
    for node in graph.nodes:
        if node.op == "get_attr" and not isinstance(
            held.get(node.target), torch.Tensor | GraphModule
        ):
            raise ValueError(f"{node.target!r} is not a tensor of the model")
        if isinstance(node.target, internals.HigherOrderOperator):
            for position in allowed.CALLS_SUBGRAPHS.get(node.target.name(), ()):
                callee = node.args[position]
                if getattr(callee, "op", None) != "get_attr" or torch.is_tensor(
                    held[callee.target]
                ):
                    raise ValueError(f"{node.target.name()} calls something that is no subgraph")


def _subgraph(content: list[Any]) -> GraphModule:
    graph, held = content
    require_held(graph, held)
    if any(hasattr(GraphModule, name.partition(".")[0]) for name in held):
        raise ValueError("a subgraph's tensor has the name of a method")
    return GraphModule(held, graph)


def _structure(content: list[Any] | None) -> pytree.TreeSpec:
    """Decodes a pytree spec. A class that is not imported becomes a `Record` or a tuple."""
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
