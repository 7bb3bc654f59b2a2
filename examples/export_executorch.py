"""Lowers the int8 super-resolution net to a .pte file, and runs that file in ExecuTorch."""

import argparse
from pathlib import Path

import espcn
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

import partition
import qops


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .pte file to write")
    parser.add_argument("--target", choices=["x86_64", "arm64"], help="by default this machine")
    options = parser.parse_args()
    path = options.output

    calibration = [espcn.downscale(espcn.sample(n)) for n in ("astronaut", "coffee", "rocket")]
    quantized = qops.quantize(espcn.load(), calibration)
    # ExecuTorch plans memory for the largest image, so each free size needs a bound.
    free = {2: torch.export.Dim("height", max=512), 3: torch.export.Dim("width", max=512)}
    program = torch.export.export(quantized, (calibration[0],), dynamic_shapes=(free,))

    ours = partition.QopsPartitioner(target=options.target)
    lowered = to_edge_transform_and_lower(program, partitioner=[ours, XnnpackPartitioner()])
    path.write_bytes(lowered.to_executorch().buffer)
    print(ours.report)

    partition.load_runtime()
    forward = Runtime.get().load_program(path).load_method("forward")
    truth = espcn.sample("chelsea")[:, :, :200]
    image = espcn.downscale(truth)
    for name, result in (("PyTorch", quantized(image)), ("ExecuTorch", *forward.execute([image]))):
        print(f"{name}: {espcn.psnr(result, truth):.2f} dB")


if __name__ == "__main__":
    main()
