"""Lowers the int8 super-resolution net to a .pte file, and runs that file in ExecuTorch."""

import argparse
from pathlib import Path

import espcn
import skimage.data
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

import partition
import qops


def sample(name: str) -> torch.Tensor:
    pixels = getattr(skimage.data, name)()[:256, :256]
    return torch.tensor(pixels).permute(2, 0, 1)[None].contiguous() / 255


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .pte file to write")
    path = parser.parse_args().output

    calibration = [espcn.downscale(sample(name)) for name in ("astronaut", "coffee", "rocket")]
    quantized = qops.quantize(espcn.load(), calibration)
    # ExecuTorch plans memory for the largest image, so each free size needs a bound.
    free = {2: torch.export.Dim("height", max=512), 3: torch.export.Dim("width", max=512)}
    program = torch.export.export(quantized, (calibration[0],), dynamic_shapes=(free,))

    ours = partition.QopsPartitioner()
    lowered = to_edge_transform_and_lower(program, partitioner=[ours, XnnpackPartitioner()])
    path.write_bytes(lowered.to_executorch().buffer)
    print(ours.report)

    partition.load_runtime()
    forward = Runtime.get().load_program(path).load_method("forward")
    truth = sample("chelsea")[:, :, :200]
    image = espcn.downscale(truth)
    for name, result in (("PyTorch", quantized(image)), ("ExecuTorch", *forward.execute([image]))):
        print(f"{name}: {espcn.psnr(result, truth):.2f} dB")


if __name__ == "__main__":
    main()
