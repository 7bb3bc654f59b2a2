"""The example programs, run as a user runs them."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

pytest.importorskip("torchao")
pytestmark = pytest.mark.native

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        torch.compiler.reset()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(EXAMPLES)
    return run


def test_demo_beats_bicubic_on_an_odd_sized_rgba_photo(run, tmp_path):
    photo, sheet = tmp_path / "photo.png", tmp_path / "sheet.png"
    Image.fromarray(skimage.data.astronaut()[:201, 100:351]).convert("RGBA").save(photo)
    printed = run("upscale.py", photo, "--output", sheet)
    psnr = {name: float(figure) for name, figure in re.findall(r"(\w+) +([\d.]+) dB", printed)}
    assert psnr["bicubic"] + 1 < psnr["int8"]
    assert psnr["float"] - 0.3 < psnr["int8"]
    assert "pixel_shuffle" in printed
    assert Image.open(sheet).width == 4 * 250


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16"])
def test_demo_reads_every_kind_of_photo(mode, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    to_tensor = runpy.run_path(str(EXAMPLES / "upscale.py"))["to_tensor"]
    grey = skimage.data.camera()[100:133, 200:251]
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    photo = deep if mode == "I;16" else Image.fromarray(grey).convert(mode)
    expected = torch.tensor(grey[:32, :50]).expand(1, 3, -1, -1) / 255
    assert torch.equal(to_tensor(photo), expected)


@pytest.mark.parametrize("name", ["upscale.py", "classify.py"])
def test_unreadable_photo_is_a_usage_error(run, name, capsys):
    with pytest.raises(SystemExit):
        run(name, __file__)
    assert "cannot read the photo" in capsys.readouterr().err


def test_classifier_sees_a_cat_in_int8(run):
    best = re.search(r"^int8\n(.*)", run("classify.py"), re.MULTILINE)[1]
    assert re.search(r"\bcat\b", best)
