"""Draws how each whole model's time compares with its fastest peer's."""

import textwrap

import matplotlib as mpl
from matplotlib.figure import Figure

from bench.store import MODELS, UNFROZEN


def _draw_machine(axes, name, rows):
    cases, targets = (sorted({key[i] for key in rows}) for i in (1, 2))
    height = 0.8 / len(targets)
    for i, target in enumerate(targets):
        places, gains, labels = [], [], []
        for (_, case, on), figures in rows.items():
            if on == target:
                peer = min(figures.keys() - {"qops", UNFROZEN}, key=figures.get)
                places.append(cases.index(case) - 0.4 + (i + 0.5) * height)
                gains.append(figures[peer] / figures["qops"])
                labels.append(f"{gains[-1]:.2f}× {peer}")
        axes.bar_label(axes.barh(places, gains, height, label=target), labels, padding=3, size=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(cases)), [textwrap.fill(each, 45) for each in cases], size=8)
    axes.invert_yaxis()
    axes.set_xmargin(0.5)
    axes.set(title=name, xlabel="Speed relative to the fastest peer")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def draw(machines, path):
    """Returns whether there was anything to draw."""
    panels = {}
    for results in machines:
        if rows := {key: figures for key, figures in results.rows.items() if key[0] == MODELS}:
            panels[results.machine["name"]] = rows
    if not panels:
        return False
    figure = Figure(figsize=(8, 4.5 * len(panels)), layout="constrained")
    for i, (name, rows) in enumerate(panels.items()):
        _draw_machine(figure.add_subplot(len(panels), 1, i + 1), name, rows)
    # The same results then give the same file.
    with mpl.rc_context({"svg.hashsalt": "qops", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
    return True
