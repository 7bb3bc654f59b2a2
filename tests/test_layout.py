"""The project's own structure: what is generated, and which way its imports go."""

import ast
from pathlib import Path

import pytest

from tools.generate import generate

ROOT = Path(__file__).parents[1]
# Each package may import only those before it. Of `qops` itself, only the submodules count.
LAYERS = (
    *("qops.spec", "qops.graphs", "qops.routes", "qops.sources", "qops.native", "qops.triton"),
    *("qops.ops", "qops.functions", "inductor_patterns", "qops.quantizer", "partition"),
    *("qops.doctor", "qops.command"),
)


def layer_of(module):
    return next((i for i, each in enumerate(LAYERS) if f"{module}.".startswith(f"{each}.")), -1)


def imported_by(path):
    """Imports inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_one_way(layer):
    home = ROOT / layer.replace(".", "/")
    paths = list(home.rglob("*.py")) if home.is_dir() else [home.with_suffix(".py")]
    upwards = [
        (path.name, name)
        for path in paths
        for name in imported_by(path)
        if layer_of(name) > LAYERS.index(layer)
    ]
    assert not upwards


def test_the_generated_files_are_current():
    assert not generate(write=False), "run `make generate`"
