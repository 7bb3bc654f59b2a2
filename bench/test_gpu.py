"""The GPU's runner, on tests of its own that need no GPU."""

import time

import pytest

from bench import gpu

_TESTS = """
import pathlib, signal, time

def test_passes(): pass
def test_fails(): assert 1 + 1 == 3
def test_is_slow():
    {}
def test_comes_last(): pass
"""
_UNTIL_TOO_LATE = (
    "time.sleep(float(pathlib.Path(__file__).with_name('end').read_text()) - time.time() - 3)"
)


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        (_UNTIL_TOO_LATE, "1 failed, 2 passed, 1 unreached"),
        ("time.sleep(99)", "1 failed, 1 passed, 1 unfinished"),
        ("signal.signal(2, signal.SIG_IGN); time.sleep(99)", "1 failed, 1 passed, 1 unfinished"),
    ],
    ids=["deadline", "interrupted", "killed"],
)
def test_a_run_that_is_cut_still_reports(tmp_path, monkeypatch, body, counts):
    monkeypatch.setattr(gpu, "GRACE_SECONDS", 2)
    tests, log, end = tmp_path / "test_slow.py", tmp_path / "tests.log", time.time() + 10
    tests.write_text(_TESTS.format(body))
    (tmp_path / "end").write_text(str(end))
    assert not gpu.run_stage([str(tests)], end, log)
    assert counts in gpu.summary(log)
    assert "test_fails" in gpu.summary(log)
    assert "1 + 1" in log.read_text()
