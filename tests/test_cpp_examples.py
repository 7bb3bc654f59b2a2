"""The C++ examples, built and run as the manual says, with no Python in their process."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from examples import espcn
from qops.native import library

cmake = pytest.importorskip("cmake")
pytestmark = [pytest.mark.native, pytest.mark.slow]

EXAMPLES = Path(espcn.__file__).parent
CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")
ARM_RUNNER = EXAMPLES.parent / "build" / "aarch64" / "upscale" / "upscale"


@pytest.fixture
def export(tmp_path, monkeypatch):
    def run(script, name, *options):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [script, str(tmp_path / name), *options])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return tmp_path / name

    return run


def build(name, folder, *options):
    subprocess.run([CMAKE, "-S", EXAMPLES / "cpp" / name, "-B", folder, *options], check=True)
    subprocess.run([CMAKE, "--build", folder], check=True)
    assert "python" not in subprocess.getoutput(f"ldd {folder}/upscale | cut -d'=' -f1")
    return folder / "upscale"


def check_upscales(*command):
    """At another size than the exported one, and as well as the float net does."""
    truth, folder = espcn.sample("chelsea")[:, :, :200], command[-1].parent
    small = (espcn.downscale(truth) * 255).round()
    Image.fromarray(small[0].permute(1, 2, 0).byte().numpy()).save(folder / "in.ppm")
    subprocess.run([*command, folder / "in.ppm", folder / "out.ppm"], check=True)
    result = torch.tensor(np.array(Image.open(folder / "out.ppm"))).permute(2, 0, 1)[None] / 255
    assert espcn.psnr(result, truth) > espcn.psnr(espcn.load()(small / 255), truth) - 0.4 > 28

    (folder / "in.ppm").write_bytes(b"P6 4 4 255 short")
    refused = subprocess.run([*command, folder / "in.ppm", os.devnull], capture_output=True)
    assert (refused.returncode, b"not a whole binary PPM" in refused.stderr) == (1, True)


@pytest.mark.long
def test_aot_inductor(export, tmp_path):
    folders = (
        f"-DTORCH_DIR={Path(torch.__file__).parent}",
        f"-DQOPS_DIR={library.path().parents[2]}",
    )
    runner = build("aot_inductor", tmp_path / "build", *folders)
    check_upscales(runner, export("export_aot_inductor.py", "espcn.pt2"))


@pytest.mark.long
def test_executorch(export, tmp_path):
    package = Path(pytest.importorskip("executorch.runtime").__file__).parents[1]
    options = f"-DCMAKE_PREFIX_PATH={package}", f"-DQOPS_KERNELS={library.path()}"
    runner = build("executorch", tmp_path / "build", *options)
    check_upscales(runner, export("export_executorch.py", "espcn.pte"))


@pytest.mark.skipif(not ARM_RUNNER.exists(), reason="needs the runner that .ci/aarch64 builds")
@pytest.mark.parametrize("target", ["arm64", "x86_64"])
@pytest.mark.long(but=["arm64"])
def test_executorch_on_arm(export, target):
    """A file for the other target is slower there, but just as right."""
    # A phone's core. On QEMU 7.2's default one, XNNPACK's SME kernels give wrong results.
    emulator = "qemu-aarch64", "-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu"
    check_upscales(
        *emulator, ARM_RUNNER, export("export_executorch.py", "espcn.pte", "--target", target)
    )
