"""Results on disk: one JSON Lines file for each machine, with the machine on its first line."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

DIRECTORY = Path(__file__).with_name("results")

# Two tables are in megabytes, one each in percent and in dB, and the others in microseconds.
MEMORY, MEMORY_BEYOND = "Peak memory", "Peak memory beyond the input and the result"
OUTSIDE = "Time outside kernels"
LOSSES = "PSNR that trained upscalers lose on Set5"
MODELS, UPSCALERS = "Whole models", "Trained upscalers"
# Contenders that are no peers. Beside them, "qops" is compiled and frozen as the peer is.
UNFROZEN, PLAIN_CALL = "not frozen", "plain call"


@dataclass
class Results:
    """`rows` maps (table, case, target) to each contender's figure, in the table's unit."""

    machine: dict
    rows: dict = field(default_factory=dict)

    @classmethod
    def parse(cls, text):
        machine, *rows = map(json.loads, text.splitlines())
        return cls(machine, {tuple(row[:3]): row[3] for row in rows})

    def dump(self):
        lines = [self.machine, *([*key, figures] for key, figures in self.rows.items())]
        return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def read(path):
    return Results.parse(path.read_text(encoding="utf-8"))


def record(directory, machine, key, figures):
    """Adds or replaces a row at once, so that a run that is cut short keeps what it measured."""
    path = directory / (re.sub(r"[^a-z0-9]+", "-", machine["name"].lower()).strip("-") + ".jsonl")
    results = read(path) if path.exists() else Results(machine)
    if results.machine != machine:
        results = Results(machine)  # The old rows came from other versions.
    results.rows[key] = {name: float(f"{figure:.4g}") for name, figure in figures.items()}
    directory.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(results.dump(), encoding="utf-8")
    draft.replace(path)
