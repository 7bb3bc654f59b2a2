import subprocess
import sys

import pytest
import torch

from qops import doctor
from qops.doctor import checks
from qops.triton.tools.cases import kernel_names

CPU = torch.device("cpu")


@pytest.mark.native
@pytest.mark.slow
def test_the_command_checks_and_times_this_machine():
    done = subprocess.run([sys.executable, "-m", "qops", "doctor"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" ok\n") == len(checks.CHECKS) * (1 + torch.cuda.is_available())
    for words in (f"torch {torch.__version__.split('+')[0]}", "of a copy's", "as fast as eager"):
        assert words in done.stdout


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_passes(capsys):
    assert doctor.examine(torch.device("cuda", 0)), capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.long
def test_it_reaches_every_kernel_of_the_gpu(simulated, capsys):
    assert doctor.examine(CPU, times=False), capsys.readouterr().out
    assert kernel_names() - {each.kernel for each in simulated.launches} <= {"pairs_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "verdict"),
    [(("max.s", "min.s"), "WRONG: a code is off"), (("max.s", "odd.s"), "FAILED, Unsupported")],
)
def test_a_planted_fault_fails_the_command(simulated, monkeypatch, capsys, fault, verdict):
    kept = {name: checks.CHECKS[name] for name in ("max pool", "pixel shuffle")}
    monkeypatch.setattr(checks, "CHECKS", kept)
    monkeypatch.setattr(doctor.speed, "TIMINGS", {})
    assert doctor.main() == 0
    simulated.edit = lambda ptx: ptx.replace(*fault)
    assert doctor.main() == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any(line.startswith(f"max pool {verdict}") for line in lines)
    assert lines.count("pixel shuffle ok") == 2
