"""The parts of the manual that follow from the code: the tables of ops, and the API reference."""

import re
from collections.abc import Callable, Iterable

import partition
from qops.ops.families import FAMILIES
from qops.spec.activations import ACTIVATIONS
from tools.generate.reference import reference, summary
from tools.generate.sources import ROOT, camel_case, functions, public_ops

# A page says where a table goes, and keeps its own words around it.
_REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(*header: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def _tick(is_so: bool) -> str:
    return "✓" if is_so else ""


def _ops() -> str:
    rows = [
        (
            f"[`{op.name}`](api.md#qops{op.name})",
            summary(functions()[op.name]),
            _tick("epilogue" in op.parameters),
            _tick(op.reads_floats),
        )
        for op in public_ops()
    ]
    return _table("Function", "Computes", "`epilogue`", "Float input", rows=rows)


def _activations() -> str:
    slopes = {"none": "", "scale": "Optional, and multiplies the result", "parameter": "Required"}
    rows = [
        (f"`{each.name}`", f"`{each.formula}`", slopes[each.slope], _code(each.aten_ops))
        for each in ACTIVATIONS
    ]
    return _table("`activation`", "Computes", "`slope`", "ATen ops", rows=rows)


def _families() -> str:
    def replaced(name: str) -> str:
        own = (family for family in FAMILIES if family.runs_as == name)
        return _code(packet.__name__ for family in own for packet in family.packets)

    rows = [(f"`{op.name}`", names) for op in public_ops() if (names := replaced(op.name))]
    return _table("Runs as", "ATen ops", rows=rows)


def _configs() -> str:
    rows = [
        (
            f"`{name}`",
            f"`{op.name}`",
            *(_tick(each in op.delegated) for each in ("x86_64", "arm64")),
        )
        for op in public_ops()
        if op.delegated is not None and hasattr(partition, name := f"{camel_case(op.name)}Config")
    ]
    return _table("Config", "Takes what runs as", "`x86_64`", "`arm64`", rows=rows)


_TABLES: dict[str, Callable[[], str]] = {
    "ops": _ops,
    "activations": _activations,
    "families": _families,
    "configs": _configs,
}


def files() -> dict[str, str]:
    pages = {path: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}
    filled = {
        f"docs/{path.name}": _REGION.sub(lambda at: f"{at[1]}\n{_TABLES[at[2]]()}\n{at[3]}", text)
        for path, text in pages.items()
        if _REGION.search(text)
    }
    return filled | {"docs/api.md": reference()}
