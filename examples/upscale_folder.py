"""Upscales every photo in a folder with an int8 net, in any number of processes.

    torchrun --standalone --nproc-per-node 2 examples/upscale_folder.py photos/ upscaled/

The first process quantizes the net and sends it to the others as a pickle.
"""

import argparse
import os
import sys
from pathlib import Path

import nets
import photos
import torch
import torch.distributed as dist
from PIL import Image


def shared_net(net: torch.nn.Module) -> tuple[torch.nn.Module, int, int]:
    """The int8 net, this process's rank, and the number of processes."""
    if not dist.is_torchelastic_launched():
        return nets.quantized_for_frames(net), 0, 1
    dist.init_process_group("gloo")
    rank, count = dist.get_rank(), dist.get_world_size()
    parcel = [nets.quantized_for_frames(net) if rank == 0 else None]
    dist.broadcast_object_list(parcel)
    dist.barrier()
    dist.destroy_process_group()
    return parcel[0], rank, count


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("output", type=Path, help="a.jpg becomes a.jpg.png here, and a.png a.png")
    nets.add_option(parser)
    arguments = parser.parse_args()
    if not arguments.photos.is_dir():
        parser.error(f"{arguments.photos} is not a folder")
    if arguments.output.resolve() == arguments.photos.resolve():
        parser.error("the output must be another folder than the photos'")
    known = Image.registered_extensions()
    paths = sorted(path for path in arguments.photos.iterdir() if path.suffix.lower() in known)
    if not paths:
        parser.error(f"{arguments.photos} holds no photos")
    try:
        net, _ = nets.load(arguments.checkpoint)
    except nets.NetError as error:
        parser.error(str(error))
    arguments.output.mkdir(parents=True, exist_ok=True)

    net, rank, count = shared_net(net)
    gpus = torch.cuda.device_count()
    device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu"
    upscale = net.to(device)
    for path in paths[rank::count]:
        try:
            small = photos.to_frame(photos.read(path))
        except photos.PhotoError as error:
            print(f"Skipped: {error}", file=sys.stderr)
            continue
        target = arguments.output / f"{path.name.removesuffix('.png')}.png"
        Image.fromarray(upscale(small.to(device)).cpu().numpy()).save(target)
        print(f"Process {rank} wrote {target}\n", end="", flush=True)


if __name__ == "__main__":
    main()
