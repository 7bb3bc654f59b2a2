"""Compiles the int8 super-resolution net into a package that a C++ program can run."""

import argparse

import espcn
import torch

import inductor_patterns
import qops


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the .pt2 file to write")
    path = parser.parse_args().output

    calibration = [espcn.downscale(espcn.sample(n)) for n in ("astronaut", "coffee", "rocket")]
    quantized = qops.quantize(espcn.load(), calibration)
    free = {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}
    program = torch.export.export(quantized, (calibration[0],), dynamic_shapes=(free,))

    frozen = inductor_patterns.fuse(program, freeze=True)
    torch._inductor.aoti_compile_and_package(frozen, package_path=path)


if __name__ == "__main__":
    main()
