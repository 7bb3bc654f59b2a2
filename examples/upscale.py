"""Upscales a photo with a quantized super-resolution net, compiled with backend="qops".

The photo is first reduced, so that the original can judge each way of enlarging it again.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import espcn
import nets
import photos
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

import inductor_patterns
import qops

SECONDS_PER_TIMING = 1.0

Upscaler = Callable[[torch.Tensor], torch.Tensor]


def to_tensor(photo: Image.Image, scale: int = espcn.SCALE) -> torch.Tensor:
    """[1, 3, H, W] in 0..1, without the last rows and columns that `scale` does not divide."""
    height, width = (size - size % scale for size in (photo.height, photo.width))
    return photos.to_tensor(photo)[:, :, :height, :width].contiguous()


def fastest_call(upscale: Upscaler, small: torch.Tensor) -> float:
    """In milliseconds."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS_PER_TIMING:
        start = time.perf_counter()
        upscale(small)
        if small.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def side_by_side(panels: dict[str, torch.Tensor]) -> Image.Image:
    images = [photos.to_image(tensor) for tensor in panels.values()]
    (width, height), bar = images[0].size, 28
    sheet = Image.new("RGB", (width * len(images), height + bar), "white")
    for i, (caption, image) in enumerate(zip(panels, images, strict=True)):
        sheet.paste(image, (i * width, bar))
        ImageDraw.Draw(sheet).text((i * width + 6, 4), caption, fill="black", font_size=18)
    return sheet


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="default: NASA's astronaut portrait")
    parser.add_argument("--output", type=Path, default=Path("upscaled.png"))
    nets.add_option(parser)
    arguments = parser.parse_args()
    try:
        photo = photos.read(arguments.photo) if arguments.photo else photos.sample("astronaut")
        photos.require_writable(arguments.output)
        model, scale = nets.load(arguments.checkpoint)
    except (photos.PhotoError, nets.NetError) as error:
        parser.error(str(error))
    if min(photo.size) < scale:
        parser.error(f"the photo must be at least {scale} pixels wide and high")

    calibration = [each.permute(2, 0, 1)[None] / 255 for each in nets.calibration_frames()]
    quantized = qops.quantize(model, calibration)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, quantized = model.to(device), quantized.to(device)
    truth = to_tensor(photo, scale).to(device)
    small = espcn.downscale(truth, scale)
    print(inductor_patterns.explain(quantized, small))

    upscalers: dict[str, Upscaler] = {
        "bicubic": partial(F.interpolate, scale_factor=scale, mode="bicubic"),
        "float": torch.compile(model),
        "int8": torch.compile(quantized, backend="qops"),
    }
    print(f"\nCompiling, then upscaling {small.shape[3]}×{small.shape[2]} pixels on {device.type}")
    panels, times = {"original": truth}, {}
    for name, upscale in upscalers.items():
        result = upscale(small)
        psnr, times[name] = espcn.psnr(result, truth), fastest_call(upscale, small)
        panels[f"{name}, {psnr:.2f} dB"] = result
        print(f"  {name:8}{psnr:7.2f} dB{times[name]:9.2f} ms")
    print(f"int8 runs at {times['float'] / times['int8']:.1f}× the speed of compiled float")
    side_by_side(panels).save(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
