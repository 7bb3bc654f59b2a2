"""Names of layers, as `compare` prints them and `skip=` reads them."""

import difflib
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch.fx import Graph, Node

from qops.graphs.nodes import packet
from qops.quantizer import internals
from qops.quantizer.graph.marks import LOW_BYTE, MODULES, adds_gains

Selector = str | type[torch.nn.Module]
# The path and the class name of a module and of each module around it, outermost first.
Stack = list[tuple[str, str]]


def _stack(node: Node) -> Stack:
    return list(node.meta.get(MODULES, {}).values())


def module_path(node: Node) -> str:
    return _stack(node)[-1][0] if _stack(node) else ""


def _enclosing(node: Node) -> set[str]:
    """The paths of all modules around `node`, even of uncalled containers such as `ModuleList`."""
    paths = [path.split(".") for path, _ in _stack(node) if path]
    return {".".join(parts[: i + 1]) for parts in paths for i in range(len(parts))}


def kind(node: Node) -> str:
    """The module and op of `node`, such as "block:add" for both `add` and `add_`."""
    return f"{module_path(node)}:{packet(node).__name__.strip('_')}"


def op_names(graph: Graph) -> dict[Node, str]:
    """A unique name for each op: "block:add", then "block:add_1" for the module's next add."""
    names, seen = {}, Counter[str]()
    for node in graph.nodes:
        is_added = adds_gains(node) or LOW_BYTE in node.meta
        if isinstance(packet(node), internals.OpOverloadPacket) and not is_added:
            name = kind(node)
            names[node] = f"{name}_{seen[name]}" if seen[name] else name
            seen[name] += 1
    return names


def label(node: Node) -> str:
    """The name of an op or an input in messages. Export's `input_1` is shown as `input`."""
    while adds_gains(node):
        node = node.all_input_nodes[0]
    return op_names(node.graph).get(node, str(node.target).replace("input_1", "input"))


def layer_names(graph: Graph, layers: list[list[Node]]) -> list[str]:
    """Names each layer by its module if no other layer or submodule runs there, else by its op."""
    ops = op_names(graph)
    parents = {path for node in ops for path in _enclosing(node) - {module_path(node)}}
    paths = [module_path(layer[0]) for layer in layers]
    return [
        path if path and path not in parents and paths.count(path) == 1 else ops[layer[0]]
        for path, layer in zip(paths, layers, strict=True)
    ]


def _type_names(cls: type) -> set[str]:
    """The full names of `cls` and its subclasses, since a graph records types only by name."""
    return {f"{cls.__module__}.{cls.__qualname__}"}.union(*map(_type_names, cls.__subclasses__()))


def selectors(skip: Selector | Iterable[Selector]) -> list[Selector]:
    found = [skip] if isinstance(skip, str | type) else list(skip)
    for item in found:
        if not (
            isinstance(item, str) or (isinstance(item, type) and issubclass(item, torch.nn.Module))
        ):
            raise TypeError(f"skip takes module names, globs and module types, not {item!r}")
    return found


def matches(graph: Graph, selector: Selector) -> set[Node]:
    """The nodes that one entry of `skip` selects."""
    if isinstance(selector, type):
        types = _type_names(selector)
        return {node for node in graph.nodes if any(cls in types for _, cls in _stack(node))}
    # Match op names only if the glob has a colon, or "*conv*" would select every conv2d.
    return {
        node
        for node, op_name in op_names(graph).items()
        for name in ([op_name] if ":" in selector else _enclosing(node))
        if name == selector or fnmatchcase(name, selector)
    }


def names_a_module(model: torch.nn.Module, selector: Selector) -> bool:
    return any(
        isinstance(module, selector) if isinstance(selector, type) else fnmatchcase(path, selector)
        for path, module in model.named_modules()
    )


def known(graph: Graph) -> set[tuple[str, str]]:
    """All that `skip` could select in `graph`, as pairs of "type", "module" or "op" and a name."""
    found = {("op", name) for name in op_names(graph).values()}
    for node in graph.nodes:
        found |= {("module", path) for path in _enclosing(node)}
        found |= {("type", cls.rpartition(".")[2]) for _, cls in _stack(node)}
    return found


def no_match(known: set[tuple[str, str]], selector: Selector) -> str:
    """The error message for an entry of `skip` that selects nothing, with the nearest names."""
    wanted = selector.__name__ if isinstance(selector, type) else selector
    kind = "type" if isinstance(selector, type) else "op" if ":" in wanted else "module"
    if not any(each == kind for each, _ in known):
        kind = "op"
    choices = sorted(name for each, name in known if each == kind)
    near = difflib.get_close_matches(wanted, choices, n=5, cutoff=0)
    return f"skip: {wanted!r} matches no layer that the model runs. Nearest: {', '.join(near)}"


def stack_of(model: torch.nn.Module, path: str) -> Stack:
    steps = path.split(".") if path else []
    around = [".".join(steps[:count]) for count in range(len(steps) + 1)]
    types = [type(model.get_submodule(each)) for each in around]
    return [(p, f"{t.__module__}.{t.__qualname__}") for p, t in zip(around, types, strict=True)]


def nest(graph: Graph, around: Stack) -> None:
    """Makes the module paths in a submodule's graph start at the model's root.

    `around` is the `Stack` of the submodule that was traced.
    """
    if prefix := around[-1][0]:
        for node in graph.nodes:
            if MODULES in node.meta:
                inner = [(f"{prefix}.{path}", cls) for path, cls in _stack(node) if path]
                node.meta[MODULES] = {f"L__self__{e[0]}": e for e in around + inner}


def unnest(graph: Graph, around: Stack) -> None:
    """Undoes `nest`."""
    prefix, kind = around[-1]
    for node in graph.nodes:
        if prefix and MODULES in node.meta:
            inner = [
                (path.removeprefix(f"{prefix}."), cls) for path, cls in _stack(node)[len(around) :]
            ]
            node.meta[MODULES] = {f"L__self__{e[0]}": e for e in [("", kind), *inner]}
