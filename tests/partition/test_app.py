"""A C++ app that links the CMake target."""

import subprocess
from pathlib import Path

import cmake
import executorch.runtime
import pytest
import torch

import partition
from qops.native import library
from tests.partition.cases import inputs
from tests.partition.harness import FIXTURES, Pte

CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")


def configure(build, *options):
    folders = (
        f"-DQOPS_DIR={Path(partition.__file__).parents[1]}",
        f"-DCMAKE_PREFIX_PATH={Path(executorch.runtime.__file__).parents[1]}",
    )
    source = Path(__file__).with_name("csrc")
    subprocess.run([CMAKE, "-S", source, "-B", build, *folders, *options], check=True)


@pytest.mark.slow
def test_an_app_gets_python_s_results_and_allocates_nothing_per_call(tmp_path):
    configure(tmp_path, f"-DQOPS_KERNELS={library.path()}")
    subprocess.run([CMAKE, "--build", tmp_path], check=True)
    batch = inputs(128, 128, 4096)  # Large enough for the thread pool.
    for number, tensor in enumerate(batch):
        tensor.numpy().tofile(tmp_path / f"input{number}")
    for fixture in (FIXTURES[1], FIXTURES[2]):  # These take any size.
        printed = subprocess.check_output([tmp_path / "app", fixture, tmp_path])
        first, *later = map(int, printed.split())
        assert first > 0  # It reshapes, which shows that the counter works.
        assert max(later) == 0
        for number, expected in enumerate(Pte(fixture.read_bytes())(*batch)):
            written = bytearray((tmp_path / f"output{number}").read_bytes())
            result = torch.frombuffer(written, dtype=expected.dtype)
            assert torch.equal(result.as_strided(expected.shape, expected.stride()), expected)


def test_the_target_brings_the_kernels_as_a_static_library(tmp_path):
    configure(tmp_path, "-G", "Unix Makefiles")
    assert "libqops_native.a" in (tmp_path / "CMakeFiles/app.dir/link.txt").read_text()
