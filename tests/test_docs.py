"""Runs the Python examples of each page of the manual, in order, as one program."""

import inspect
import re
import runpy
import textwrap
from pathlib import Path

import pytest
import skimage.data
import torch
from PIL import Image

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
# These download a trained model, or call a compiler.
COSTLY = (
    "detecting.md",
    "language-models.md",
    "exporting.md",
    "gpu-kernels.md",
    "executorch.md",
    "phones.md",
)


def blocks(page, language):
    text = PAGES[page].read_text(encoding="utf-8")
    return [textwrap.dedent(each) for each in re.findall(rf"```{language}\n(.*?)```", text, re.S)]


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    """What the pages expect in the current folder: a checkpoint, photos and some text."""
    from spandrel.architectures.Compact import Compact

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.save(Compact(num_feat=8, num_conv=2, upscale=2).state_dict(), "upscaler.pth")
    Path("photos").mkdir()
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        Image.fromarray(getattr(skimage.data, name)()).reduce(2).save(f"photos/{name}.png")
    Path("corpus.txt").write_text(" ".join(inspect.getdoc(re).split()), encoding="utf-8")


def without_figures(text):
    return re.sub(r"[\d.]+ dB", "dB", text).split()


@pytest.mark.slow
@pytest.mark.usefixtures("users_files")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.long] if page in COSTLY else [])
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_the_examples_run_and_print_what_the_page_shows(page, capsys):
    Path(script := "examples.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    runpy.run_path(script)
    printed = " ".join(without_figures(capsys.readouterr().out))
    for shown in blocks(page, "text"):
        assert " ".join(without_figures(shown)) in printed


def table_rows(page):
    lines = PAGES[page].read_text(encoding="utf-8").splitlines()
    return [line[2:].split(" | ", 1) for line in lines if line.startswith("| ")]


def test_the_readmes_figures_are_the_manuals():
    def figures(cells):
        return set(re.findall(r"\d[\d,]*\.?\d*(?<!,)", cells))

    manual = table_rows("speed.md") + table_rows("accuracy.md")
    timed = [(model, cells) for model, cells in table_rows("README.md") if " ms |" in cells]
    assert timed
    for model, cells in timed:
        assert figures(cells) <= figures(" ".join(row for name, row in manual if name == model))


def anchors(path):
    text = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.S)
    titles = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("path", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_every_link_leads_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
