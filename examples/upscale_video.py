"""Upscales a video with an int8 net, from 8-bit frames to 8-bit frames, and keeps its sound.

The result is H.264, in the container that its name ends in.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import av
import nets
import torch
from av.video.reformatter import ColorRange, Colorspace, Interpolation
from tqdm import tqdm

Upscaler = Callable[[torch.Tensor], torch.Tensor]

# By default FFmpeg truncates, which darkens a frame, and repeats its colour samples.
CAREFULLY = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
HDR_CURVES = (16, 18)  # FFmpeg's numbers for PQ and HLG.


def upscaled(frame: av.VideoFrame, upscale: Upscaler) -> av.VideoFrame:
    """Upright, since a phone stores its frames sideways with an angle beside them."""
    if frame.color_trc in HDR_CURVES:
        raise ValueError("it is HDR, and the nets take ordinary 8-bit colours")
    pixels = torch.from_numpy(frame.to_ndarray(format="rgb24", interpolation=CAREFULLY))
    large = upscale(pixels.rot90(round(frame.rotation / 90)).contiguous())
    height, width = (size // 2 * 2 for size in large.shape[:2])  # H.264 needs even sizes.
    result = av.VideoFrame.from_ndarray(large[:height, :width].contiguous().numpy(), "rgb24")
    result = result.reformat(
        format="yuv420p",
        dst_colorspace=Colorspace.ITU709,
        dst_color_range=ColorRange.MPEG,
        interpolation=CAREFULLY,
    )
    result.pts, result.time_base = frame.pts, frame.time_base
    return result


def add_video(output, source, first: av.VideoFrame, is_turned: bool):
    """A stream for frames like `first`."""
    stream = output.add_stream("libx264", source.guessed_rate, {"crf": "18"})
    stream.width, stream.height, stream.time_base = first.width, first.height, source.time_base
    context, aspect = stream.codec_context, source.sample_aspect_ratio or Fraction(1)
    context.time_base = source.time_base
    context.colorspace, context.color_range = first.colorspace, first.color_range
    context.sample_aspect_ratio = 1 / aspect if is_turned else aspect
    return stream


def convert(given, output, upscale: Upscaler) -> int:
    """Gives the number of frames."""
    source, video, waiting = given.streams.best("video"), None, []
    sounds = {each.index: output.add_stream_from_template(each) for each in given.streams.audio}
    with tqdm(desc="Upscaling", total=source.frames or None, unit="frame") as progress:
        for packet in given.demux(source, *given.streams.audio):
            if packet.stream.index in sounds:
                if packet.size:
                    packet.stream = sounds[packet.stream.index]
                    waiting.append(packet)
                continue
            for frame in packet.decode():
                large = upscaled(frame, upscale)
                video = video or add_video(output, source, large, abs(frame.rotation) == 90)
                # The first packet writes the file's header, which needs every stream.
                output.mux([*waiting, *video.encode(large)])
                waiting.clear()
                progress.update()
        if video is None:
            raise ValueError("it holds no frame")
        output.mux([*waiting, *video.encode()])
        return progress.n


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("output", type=Path, help="such as large.mp4 or large.mkv")
    nets.add_option(parser)
    arguments = parser.parse_args()
    video, target = arguments.video.resolve(), arguments.output.resolve()
    if video == target:
        parser.error("the output must be another file than the video")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        # The output gets its name only once it is whole.
        with av.open(video) as given, tempfile.TemporaryDirectory(dir=target.parent) as folder:
            if not given.streams.video:
                raise ValueError("it holds no picture")
            with av.open(draft := Path(folder, target.name), "w") as output:
                net = nets.quantized_for_frames(nets.load(arguments.checkpoint)[0]).to(device)
                start = time.perf_counter()
                count = convert(given, output, lambda frame: net(frame.to(device)).cpu())
            draft.replace(target)
    except nets.NetError as error:
        parser.error(str(error))
    except (av.FFmpegError, OSError, ValueError) as error:
        parser.error(f"cannot turn {arguments.video} into {arguments.output}: {error}")
    rate = count / (time.perf_counter() - start)
    print(f"Wrote {arguments.output}: {count} frames, at {rate:.1f} frames a second")


if __name__ == "__main__":
    main()
