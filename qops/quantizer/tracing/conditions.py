"""Evaluates a trace's conditions: Python expressions that the inputs' sizes must satisfy."""

import ast
import math
import re
from collections.abc import Callable

import torch

_SCOPE = {"math": math, "torch": torch, "abs": abs, "max": max, "min": min, "round": round}
_ATTRIBUTES = {"shape", "sym_float", "_sym_sqrt", "ceil", "floor", "trunc", "log2", "inf"}
_SYNTAX = (
    *(ast.Expression, ast.Subscript, ast.Call, ast.IfExp, ast.Load),
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare),
    *(ast.boolop, ast.operator, ast.unaryop, ast.cmpop),
)


def _parsed(condition: str, inputs: list[str]) -> ast.expr:
    """Parses a condition, and raises unless it holds only arithmetic on sizes."""
    tree = ast.parse(condition, mode="eval")
    for node in ast.walk(tree):
        named = isinstance(node, ast.Name) and (node.id in inputs or node.id in _SCOPE)
        read = isinstance(node, ast.Attribute) and node.attr in _ATTRIBUTES
        number = isinstance(node, ast.Constant) and isinstance(node.value, int | float)
        if not (named or read or number or isinstance(node, _SYNTAX)):
            raise ValueError(f"{condition!r} is not a condition on sizes")
    return tree.body


def compiled(inputs: list[str], conditions: list[str]) -> Callable[..., bool]:
    """A function of `inputs` that returns whether all `conditions` hold.

    Conditions may come from an untrusted file, so the function is built from their checked syntax
    trees, and not from their text.
    """
    tests = [_parsed(condition, inputs) for condition in conditions]
    body = ast.BoolOp(ast.And(), [ast.Constant(True), *tests, ast.Constant(True)])
    arguments = ast.arguments([], list(map(ast.arg, inputs)), None, [], [], None, [])
    function = ast.fix_missing_locations(ast.Expression(ast.Lambda(arguments, body)))
    return eval(compile(function, "<conditions>", "eval"), {**_SCOPE, "__builtins__": {}})


def fixed_dimensions(name: str, conditions: list[str]) -> set[int]:
    """The dimensions of the input `name` that `conditions` fix to a single size."""
    found = (re.fullmatch(rf"{name}\.shape\[(\d+)\] == \d+", each) for each in conditions)
    return {int(match[1]) for match in found if match}
