"""Creating, reshaping and running damaged programs, under AddressSanitizer and UBSan."""

import os
import subprocess
from pathlib import Path

import pytest

from qops.native import library
from tests.partition.harness import FIXTURES, Pte

pytestmark = [pytest.mark.slow, pytest.mark.sanitized]

SEED, ROUNDS = os.environ.get("QOPS_FUZZ", "0:8000").split(":")
SOURCES = Path(library.__file__).with_name("csrc")
MAIN = Path(__file__).parents[1] / "native" / "csrc" / "fuzz.cpp"


# Alone it compiles the programs under the sanitizers. `.ci/native` runs it on a build that has.
@pytest.mark.long
def test_damaged_blobs_are_refused_or_run_in_bounds(tmp_path):
    sources = [each for each in (SOURCES / "program").rglob("*.cpp") if each.stem != "isas"]
    kernels = ["-DSTAND_IN"]
    if "QOPS_NATIVE_LIBRARY" in os.environ:  # `make sanitize` has built the real ones.
        sources = [each for each in sources if each.stem in ("blob", "version_1", "view")]
        kernels = [library.path(), f"-Wl,-rpath,{library.path().parent}"]
    command = [
        *("c++", "-std=c++17", "-g1", "-fno-sanitize-recover=all"),
        "-fsanitize=address,undefined,float-cast-overflow",
        *(f"-I{SOURCES / folder}" for folder in ("include", "kernels", "program")),
        # One translation unit compiles several times as fast.
        *(f"-include{each}" for each in sources),
    ]
    subprocess.run([*command, MAIN, *kernels, "-o", tmp_path / "fuzz"], check=True)
    seeds = [blob for fixture in FIXTURES.values() for blob in Pte(fixture.read_bytes()).blobs]
    paths = [tmp_path / f"blob{number}" for number in range(len(seeds))]
    for path, seed in zip(paths, seeds, strict=True):
        path.write_bytes(seed)

    options = f"{os.environ.get('ASAN_OPTIONS', '')}:allocator_may_return_null=1"
    fuzz = [tmp_path / "fuzz", SEED, ROUNDS, *paths]
    printed = subprocess.check_output(fuzz, env=os.environ | {"ASAN_OPTIONS": options})
    # Refused blobs, refused calls, and runs.
    assert min(map(int, printed.split())) >= 500, printed
