"""Describes a `.qops` file as text, without building its model."""

from collections import Counter

from qops.quantizer.model.files import read, reporting_damage
from qops.quantizer.storage.records import Contents


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    """Formats `rows` as lines of columns, the last of which is aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    ]


def _layers(contents: Contents) -> list[str]:
    rows: list[tuple[str, ...]] = [("layer", "weight", "input", "size")]
    for name, layer in contents.layers.items():
        size = _size(layer.codes.nbytes + layer.scales.nbytes)
        # A name comes from the file, so escape any terminal control characters in it.
        shown = name if name.isprintable() else repr(name)
        rows.append((shown.removesuffix(".weight"), layer.weight_type, layer.input_type, size))
    return _table(rows)


def summary(data: bytes) -> str:
    """Describes a file's format version and sizes, and each layer's shape and bit widths."""
    with reporting_damage():
        version, contents = read(data)
    layers = set(contents.layers.values())  # Tied weights count once.
    inputs = Counter(layer.input_type for layer in layers)
    widths = ", ".join(f"{count} {kind}" for kind, count in sorted(inputs.items()))
    codes = sum(layer.codes.nbytes + layer.scales.nbytes for layer in layers)
    others = {id(tensor): tensor.nbytes for tensor in contents.tensors.values()}
    traces = sum(len(setup.traces) for setup in contents.setups.values())
    whole = "loads without" if "" in contents.setups else "needs"
    facts = {
        "format version": version,
        "file": _size(len(data)),
        "rounded weights": f"{len(layers)}, in {_size(codes)}",
        "their inputs": widths or "none",
        "other tensors": f"{len(others)}, in {_size(sum(others.values()))}",
        "traces": f"{traces}, and it {whole} its architecture",
    }
    return "\n".join([*(f"{key:<17}{fact}" for key, fact in facts.items()), "", *_layers(contents)])
