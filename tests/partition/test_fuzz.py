"""The blob reader and the checks of a call, under AddressSanitizer and UBSan."""

import os
import subprocess
from pathlib import Path

from partition import blob
from partition.runtime import NATIVE_HEADER, SOURCES
from qops.native import library
from tests.partition.harness import FIXTURE, Pte

SEED, ROUNDS = os.environ.get("QOPS_FUZZ", "0:50000").split(":")


def test_damaged_blobs_are_refused_or_run_in_bounds(tmp_path):
    # One translation unit compiles in half the time.
    sources = [each for each in SOURCES.glob("*.cpp") if each.name != "backend.cpp"]
    kernels = Path(library.load()._name).resolve()
    command = [
        *("c++", "-std=c++17", "-g1", "-fno-sanitize-recover=all"),
        "-fsanitize=address,undefined,float-cast-overflow",
        *(f"-I{SOURCES}", f"-I{NATIVE_HEADER.parent}", *(f"-include{each}" for each in sources)),
        Path(__file__).with_name("csrc") / "fuzz.cpp",
        *(kernels, f"-Wl,-rpath,{kernels.parent}", *(f"-Wl,--wrap=qops_{op}" for op in blob.OPS)),
    ]
    subprocess.run([*command, "-o", tmp_path / "fuzz"], check=True)
    seeds = Pte(FIXTURE.read_bytes()).blobs
    paths = [tmp_path / f"blob{number}" for number in range(len(seeds))]
    for path, seed in zip(paths, seeds, strict=True):
        path.write_bytes(seed)

    printed = subprocess.check_output([tmp_path / "fuzz", SEED, ROUNDS, *paths])
    # Refused blobs, refused calls, and the runs of each op.
    assert min(map(int, printed.split())) >= 100, printed
