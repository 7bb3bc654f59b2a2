"""What users see of qops besides its results: the command, `print`, `dir` and stderr."""

import importlib.metadata
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

import qops
from qops.command import main


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def quantized():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 5))
    return qops.quantize(model, [torch.rand(4, 3, 4, 4)], precision="int8")


def test_the_version_is_the_package_s(capsys):
    assert qops.__version__ == importlib.metadata.version("qops")
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"qops {qops.__version__}\n"


def test_dir_lists_every_public_name():
    assert {"quantize", "QopsQuantizer", "conv2d", "QParams", "unfused"} <= set(qops.__all__)
    assert set(qops.__all__) <= set(dir(qops))
    assert all(hasattr(qops, name) for name in dir(qops))


def test_print_shows_each_layer_s_shape_and_width(quantized, tmp_path):
    convolution = "weight=int8[8, 3, 3, 3], input=int8)"
    assert f"Conv2d(3, 8, kernel_size=(3, 3), stride=(1, 1), {convolution}" in str(quantized)
    qops.save(quantized, tmp_path / "model.qops")
    assert f"(0): Module({convolution}" in str(qops.load(tmp_path / "model.qops"))
    dynamic = qops.quantize(nn.Linear(8, 4), torch.rand(2, 8), dynamic=True)
    assert str(dynamic).endswith("weight=int8[4, 8], input=dynamic int8)")


def inspected(path, capsys):
    assert main(["inspect", str(path)]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_inspect(quantized, tmp_path, capsys):
    qops.save(quantized, tmp_path / "model.qops")
    lines = inspected(tmp_path / "model.qops", capsys)
    assert {"format version 3", "their inputs 2 int8", "3 int8[5, 32] int8 0.2 kB"} <= set(lines)


@pytest.mark.parametrize("content", [None, b"", b"PK no archive"])
def test_inspect_says_what_is_wrong_with_a_file(tmp_path, content):
    if content is not None:
        (tmp_path / "model.qops").write_bytes(content)
    with pytest.raises(SystemExit, match="No such file" if content is None else "damaged"):
        main(["inspect", str(tmp_path / "model.qops")])


@pytest.mark.parametrize("tool", ["tune", "report"])
def test_the_gpu_s_tools_get_their_arguments(tool, capsys):
    with pytest.raises(SystemExit):
        main([tool, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: qops {tool}")


def test_progress_is_shown_on_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    qops.quantize(nn.Linear(3, 2), [torch.rand(4, 3)])
    assert "Calibrating" in sys.stderr.getvalue()


@pytest.mark.slow
@pytest.mark.oldest
def test_quantizing_into_a_pipe_prints_nothing():
    program = (
        "import sys, torch, qops\n"
        "model, x = torch.nn.Conv2d(3, 8, 3), torch.rand(2, 3, 8, 8)\n"
        "qops.quantize(model, [x])(x)\n"
        "assert 'torchao' not in sys.modules\n"
        "qops.quantize(model, [x], observer='histogram')(x)"
    )
    command = [sys.executable, "-W", "default::DeprecationWarning", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout + done.stderr == ""
