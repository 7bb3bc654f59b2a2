"""The tools that keep and compare results. Nothing here is timed."""

import subprocess

import pytest

from bench import report, store

MACHINE = {"name": "Some CPU", "device": "cpu", "details": "2 cores", "versions": {"torch": "2"}}
KEY = ("GEMM", "a case", "1 thread")
BASELINE = {"qops": 10, "copy": 5, "oneDNN": 8, "eager": 100}


@pytest.fixture
def results(tmp_path, monkeypatch):
    """The results folder of a repository in which `BASELINE` is committed."""
    directory = tmp_path / "results"
    monkeypatch.setattr(report, "ROOT", tmp_path)
    monkeypatch.setattr(store, "DIRECTORY", directory)
    store.record(directory, MACHINE, KEY, BASELINE)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "baseline"]):
        subprocess.run([*git, *command], cwd=tmp_path, check=True, capture_output=True)
    return directory


@pytest.mark.parametrize(
    ("figures", "status"),
    [
        pytest.param({name: 2 * time for name, time in BASELINE.items()}, 0, id="slower-machine"),
        pytest.param({**BASELINE, "copy": 2}, 0, id="one-noisy-peer"),
        pytest.param({**BASELINE, "qops": 14}, 1, id="regression"),
        pytest.param(BASELINE, 2, id="not-measured-again"),
    ],
)
def test_compare(results, figures, status):
    store.record(results, MACHINE, KEY, figures)
    assert report.compare(results, "HEAD") == status


def test_rows_of_other_versions_are_dropped(results):
    other = ("GEMM", "another case", "1 thread")
    store.record(results, MACHINE, other, BASELINE)
    assert list(store.read(results / "some-cpu.jsonl").rows) == [KEY, other]
    store.record(results, {**MACHINE, "versions": {"torch": "3"}}, other, BASELINE)
    assert list(store.read(results / "some-cpu.jsonl").rows) == [other]


def test_page_shows_losses_and_what_was_not_measured(results, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"before\n{report.START}\nstale\n{report.END}\nafter\n")
    report.write_page(results, page)
    text = page.read_text("utf-8")
    assert "| a case | 1 thread | 10.0 µs | 2.00× | **0.80×** | 10.0× |" in text
    assert text.startswith(f"before\n{report.START}")
    assert text.endswith(f"### CUDA\n\nNot measured.\n\n{report.END}\nafter\n")
    assert "stale" not in text


def test_chart_names_the_fastest_peer(results, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"{report.START}{report.END}")
    store.record(results, MACHINE, (store.MODELS, "a net", "1 thread"), {"qops": 4, "A": 9, "B": 3})
    report.write_page(results, page)
    assert "(page.svg)" in page.read_text("utf-8")
    assert "0.75× B" in page.with_suffix(".svg").read_text("utf-8")
