"""Compares results with the committed ones, or writes them into the performance page."""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

from bench import store

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
START, END = "<!-- results:start -->", "<!-- results:end -->"
LEGEND = (
    "In a column “peer ÷ qops” more is better, and **bold** marks a loss. "
    "In a column “qops ÷ copy” less is better."
)
TOLERANCE = 1.25
# These do less than the op does, so trailing them is no loss.
YARDSTICKS = ("copy", "copy of the output", "ATen", store.UNFROZEN, store.PLAIN_CALL)


def slowdowns(baseline, run):
    """For each row measured again, how much the ratio of qops to its peers has grown.

    A slower machine moves every contender alike, and the median forgives one noisy peer.
    """
    growth = {}
    for key, now in run.rows.items():
        then = baseline.rows.get(key, now)
        peers = (now.keys() & then.keys()) - {"qops"}
        if now != then and peers and "qops" in now and key[0] != store.LOSSES:
            ratios = (now["qops"] / now[peer] / (then["qops"] / then[peer]) for peer in peers)
            growth[key] = statistics.median(ratios)
    return growth


def _committed(name, revision):
    path = store.DIRECTORY.relative_to(ROOT) / name
    shown = subprocess.run(["git", "show", f"{revision}:{path}"], cwd=ROOT, capture_output=True)
    return None if shown.returncode else store.Results.parse(shown.stdout.decode())


def compare(directory, revision):
    """Returns an exit status: 1 for a regression, and 2 if there was nothing to compare."""
    growth = {}
    for path in sorted(directory.glob("*.jsonl")):
        baseline = _committed(path.name, revision)
        if baseline is None:
            print(f"{path.name} has no baseline in {revision}. Commit it to make it one.")
            continue
        for key, ratio in slowdowns(baseline, store.read(path)).items():
            growth[(path.stem, *key)] = ratio
    for key, ratio in sorted(growth.items(), key=lambda item: item[1]):
        print(f"{ratio:5.2f}× {'REGRESSED ' if ratio > TOLERANCE else ''}{' | '.join(key)}")
    if not growth:
        print("No row with a baseline has been measured again.")
        return 2
    return int(max(growth.values()) > TOLERANCE)


def _rounded(number):
    return f"{number:.0f}" if number >= 100 else f"{number:#.3g}".rstrip(".")


def _amount(table, figure):
    if table in (store.MEMORY, store.MEMORY_BEYOND):
        return f"{_rounded(figure)} MB"
    if figure >= 1e6:
        return f"{_rounded(figure / 1e6)} s"
    return f"{_rounded(figure)} µs" if figure < 1000 else f"{_rounded(figure / 1000)} ms"


def _ratio(peer, figures):
    if peer not in figures:
        return ""
    if peer in YARDSTICKS:
        return f"{_rounded(figures['qops'] / figures[peer])}×"
    gain = figures[peer] / figures["qops"]
    return f"{_rounded(gain)}×" if gain >= 1 else f"**{gain:.2f}×**"


def _markdown(title, lines):
    rule = ["---", "---", *["--:"] * (len(lines[0]) - 2)]
    rows = (f"| {' | '.join(cells)} |" for cells in (lines[0], rule, *lines[1:]))
    return f"#### {title}\n\n" + "\n".join(rows)


def _table(title, rows):
    if form := {store.OUTSIDE: "{:.1f}%", store.LOSSES: "{:.2f} dB"}.get(title):
        shares = [[*key[1:], *map(form.format, figures.values())] for key, figures in rows]
        return _markdown(title, [["Case", "On", *rows[0][1]], *shares])
    peers = list(dict.fromkeys(name for _, figures in rows for name in figures if name != "qops"))
    headings = [f"qops ÷ {peer}" if peer in YARDSTICKS else f"{peer} ÷ qops" for peer in peers]
    lines = [["Case", "On", "qops", *headings]]
    for (_, case, target), figures in rows:
        ratios = [_ratio(peer, figures) for peer in peers]
        lines.append([case, target, _amount(title, figures["qops"]), *ratios])
    return _markdown(title, lines)


def render(machines):
    blocks = [LEGEND]
    for device, heading in (("cpu", "CPU"), ("cuda", "CUDA")):
        measured = [results for results in machines if results.machine["device"] == device]
        if not measured:
            blocks += [f"### {heading}", "Not measured."]
        for results in measured:
            machine = results.machine
            versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
            blocks += [f"### {heading}: {machine['name']}", f"{machine['details']}; {versions}."]
            tables = {}
            for key in sorted(results.rows):
                tables.setdefault(key[0], []).append((key, results.rows[key]))
            blocks += [_table(title, rows) for title, rows in tables.items()]
    return "\n\n".join(blocks)


def write_page(directory, page):
    from bench import chart  # Only this command needs matplotlib.

    machines = [store.read(path) for path in sorted(directory.glob("*.jsonl"))]
    tables, picture = render(machines), page.with_suffix(".svg")
    if chart.draw(machines, picture):
        tables = f"![Whole models beside their fastest peer]({picture.name})\n\n{tables}"
    pattern = re.compile(f"{START}.*{END}", re.DOTALL)
    text, count = pattern.subn(lambda _: f"{START}\n\n{tables}\n\n{END}", page.read_text("utf-8"))
    if not count:
        raise SystemExit(f"{page} needs the lines {START} and {END}")
    page.write_text(text, "utf-8")


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("command", choices=["compare", "page"])
    parser.add_argument("--results", type=Path, default=store.DIRECTORY)
    parser.add_argument("--baseline", default="HEAD", help="the git revision to compare with")
    arguments = parser.parse_args()
    if arguments.command == "compare":
        sys.exit(compare(arguments.results, arguments.baseline))
    write_page(arguments.results, PAGE)


if __name__ == "__main__":
    main()
