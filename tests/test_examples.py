"""The example programs, run as a user runs them."""

import importlib
import re
import runpy
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

pytest.importorskip("torchao")
pytestmark = [pytest.mark.native, pytest.mark.slow]

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        torch.compiler.reset()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(EXAMPLES)
    return run


def test_demo_beats_bicubic_on_an_odd_sized_rgba_photo(run, tmp_path):
    photo, sheet = tmp_path / "photo.png", tmp_path / "sheet.png"
    Image.fromarray(skimage.data.astronaut()[:201, 100:351]).convert("RGBA").save(photo)
    printed = run("upscale.py", photo, "--output", sheet)
    psnr = {name: float(figure) for name, figure in re.findall(r"(\w+) +([\d.]+) dB", printed)}
    assert psnr["bicubic"] + 1 < psnr["int8"]
    assert psnr["float"] - 0.3 < psnr["int8"]
    assert "pixel_shuffle" in printed
    assert Image.open(sheet).width == 4 * 250


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16"])
def test_demo_reads_every_kind_of_photo(mode, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    to_tensor = runpy.run_path(str(EXAMPLES / "upscale.py"))["to_tensor"]
    grey = skimage.data.camera()[100:133, 200:251]
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    photo = deep if mode == "I;16" else Image.fromarray(grey).convert(mode)
    expected = torch.tensor(grey[:32, :50]).expand(1, 3, -1, -1) / 255
    assert torch.equal(to_tensor(photo), expected)


@pytest.mark.parametrize("name", ["upscale.py", "classify.py"])
def test_unreadable_photo_is_a_usage_error(run, name, capsys):
    with pytest.raises(SystemExit):
        run(name, __file__)
    assert "cannot read the photo" in capsys.readouterr().err


@pytest.mark.long
def test_classifier_sees_a_cat_in_int8(run):
    best = re.search(r"^int8\n(.*)", run("classify.py"), re.MULTILINE)[1]
    assert re.search(r"\bcat\b", best)


@pytest.fixture
def read(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return runpy.run_path(str(EXAMPLES / "photos.py"))["read"]


def _ink(grey):
    return Image.fromarray(np.stack([0 * grey] * 3 + [255 - grey], -1))


def _big_endian(grey):
    return Image.frombytes(
        "I;16B", grey.shape[::-1], (grey * np.uint16(257)).astype(">u2").tobytes()
    )


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("ink.png", _ink),
        ("ink_grey.png", lambda grey: _ink(grey).convert("LA")),
        ("deep.pgm", lambda grey: Image.fromarray(grey * np.uint16(257))),
        ("deep.tiff", _big_endian),
        ("float.tiff", lambda grey: Image.fromarray(grey / np.float32(255))),
    ],
)
def test_photos_are_read_as_a_viewer_shows_them(read, tmp_path, name, make):
    grey = skimage.data.camera()[100:133, 200:251]
    make(grey).save(tmp_path / name)
    assert np.array_equal(read(tmp_path / name), np.stack([grey] * 3, -1))


@pytest.mark.long
def test_the_output_has_the_format_of_its_name(run, tmp_path, capsys, monkeypatch):
    Image.fromarray(skimage.data.astronaut()[:32, :32]).save(photo := tmp_path / "photo.png")
    for output in ("sheet.what", "missing/sheet.png"):
        with pytest.raises(SystemExit):
            run("upscale.py", photo, "--output", tmp_path / output)
        assert "cannot write" in capsys.readouterr().err
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)  # For time.
    run("upscale.py", photo, "--output", tmp_path / "sheet.jpg")
    assert Image.open(tmp_path / "sheet.jpg").format == "JPEG"


@pytest.mark.long
def test_two_processes_share_a_folder(tmp_path):
    (source := tmp_path / "in").mkdir()
    truths = {
        "a.png": skimage.data.astronaut()[:120, 180:330],
        "b.png": skimage.data.cat()[:90, :70],
    }
    for name, truth in truths.items():
        Image.fromarray(truth).reduce(2).save(source / name)
    (source / "c.jpg").write_text("not a photo")
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    local = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = [
        sys.executable,
        *launch,
        *local,
        EXAMPLES / "upscale_folder.py",
        source,
        tmp_path / "out",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert sorted(re.findall(r"Process (\d) wrote", done.stdout)) == ["0", "1"]
    assert "cannot read the photo" in done.stderr
    for name, truth in truths.items():
        error = np.array(Image.open(tmp_path / "out" / name)) - truth.astype(float)
        assert np.sqrt(np.mean(error**2)) < 8


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def _checkpoint(path, channels):
    """Real-ESRGAN's compact net, which adds a little to its enlarged input."""
    net = pytest.importorskip("spandrel.architectures.Compact").Compact(
        num_in_ch=channels, num_out_ch=channels, num_feat=8, num_conv=1, upscale=3
    )
    net.body[-1].weight.data *= 0.3
    torch.save({"params": net.state_dict()}, path)
    return path


@pytest.mark.parametrize("channels", [3, pytest.param(1, marks=pytest.mark.long)])
@torch.no_grad()
def test_a_folder_takes_a_checkpoint_of_spandrel(run, examples, tmp_path, channels):
    (source := tmp_path / "in").mkdir()
    Image.fromarray(photo := skimage.data.astronaut()[50:83, 200:251]).save(source / "a.png")
    checkpoint = _checkpoint(tmp_path / "net.pth", channels)
    run("upscale_folder.py", source, tmp_path / "out", "--checkpoint", checkpoint)
    nets = examples("nets")
    expected = nets.Frames(nets.load(checkpoint)[0])(torch.tensor(photo)).numpy()
    assert expected.shape == (99, 153, 3)
    assert (
        np.abs(np.array(Image.open(tmp_path / "out" / "a.png")) - expected.astype(int)).mean() < 1
    )


def test_a_file_that_is_no_checkpoint_is_a_usage_error(run, capsys, tmp_path):
    pytest.importorskip("spandrel")
    torch.save({"weight": torch.ones(1)}, checkpoint := tmp_path / "net.pth")
    with pytest.raises(SystemExit):
        run("upscale.py", "--checkpoint", checkpoint, "--output", tmp_path / "sheet.png")
    assert "does not know its architecture" in capsys.readouterr().err


def _film(av, path, pictures, times):
    """As from a phone: turned sideways, at an uneven rate, with sound."""
    with av.open(path, "w") as file:
        video, sound = file.add_stream("libx264", 25, {"crf": "5"}), file.add_stream("aac", 8000)
        video.height, video.width = pictures[0].shape[:2]
        video.set_display_rotation(90)
        tone = np.sin(np.arange(4096, dtype=np.float32) / 5)[None]
        samples = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
        samples.sample_rate = 8000
        file.mux([*sound.encode(samples), *sound.encode()])
        for picture, time in zip(pictures, times, strict=True):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 25)
            file.mux(video.encode(frame))
        file.mux(video.encode())


def test_a_video_keeps_its_sound_its_times_and_its_colours(run, tmp_path):
    av, times = pytest.importorskip("av"), [0, 1, 2, 7, 8]
    pictures = [skimage.data.astronaut()[300 + 5 * t :, 60:][:48, :64].copy() for t in times]
    _film(av, small := tmp_path / "small.mp4", pictures, times)
    printed = run("upscale_video.py", small, large := tmp_path / "large.mp4")
    assert "5 frames, at" in printed

    def sound(path):
        with av.open(path) as file:
            return [bytes(packet) for packet in file.demux(audio=0)]

    assert sound(large) == sound(small)
    with av.open(large) as file:
        frames = list(file.decode(video=0))
    assert [round(25 * each.time) for each in frames] == times
    for frame, picture in zip(frames, pictures, strict=True):
        error = np.array(frame.to_image().reduce(2)) - np.rot90(picture).astype(float)
        assert np.abs(error).mean() < 5
        assert np.abs(error.mean((0, 1))).max() < 3


def test_a_bad_video_leaves_the_output_alone(run, tmp_path, capsys):
    pytest.importorskip("av")
    (output := tmp_path / "large.mp4").write_text("kept")
    with pytest.raises(SystemExit):
        run("upscale_video.py", __file__, output)
    assert "cannot turn" in capsys.readouterr().err
    assert [each.read_text() for each in tmp_path.iterdir()] == ["kept"]
