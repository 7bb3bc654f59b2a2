"""Writes the files that follow from the ops' descriptions in `qops/ops` and `qops/spec`."""

import subprocess
import sys
from pathlib import Path

from tools.generate import headers, manual, modules
from tools.generate.sources import ROOT


def _formatted(path: Path, text: str) -> str:
    """Python as the linters want it, with sorted imports."""
    if path.suffix != ".py":
        return text
    for command in (["check", "--select=I,RUF022", "--fix-only"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--quiet", f"--stdin-filename={path}"]
        text = subprocess.check_output(ruff, input=text, encoding="utf-8", cwd=ROOT)
    return text


def generate(write: bool) -> list[Path]:
    """The files that were out of date. If `write`, they no longer are."""
    stale = []
    # The manual is made from the public names, so it comes after the modules that export them.
    for maker in (modules, headers, manual):
        for name, text in maker.files().items():
            path = ROOT / name
            wanted = _formatted(path, text)
            if not path.exists() or path.read_text(encoding="utf-8") != wanted:
                stale.append(path)
                if write:
                    path.write_text(wanted, encoding="utf-8")
    return stale
