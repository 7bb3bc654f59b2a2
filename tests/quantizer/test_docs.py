import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "quantizing.md"


def test_the_manual_runs_and_prints_its_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = PAGE.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})

    def without_figures(table):
        return re.sub(r"[\d.]+ dB", "dB", table).split()

    (shown,) = re.findall(r"```text\n(.*?)```", text, re.DOTALL)
    assert without_figures(capsys.readouterr().out) == without_figures(shown)
