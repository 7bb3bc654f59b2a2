"""Building the delegate once. Every other test here loads the real build."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from partition import load_runtime, runtime


def test_builds_that_start_together_compile_once(tmp_path):
    target, log = tmp_path / "cache" / "delegate.so", tmp_path / "log"
    script = f'echo run >> "{log}"; printf half > "$2"; sleep 0.2; printf whole > "$2"'

    def build(_):
        runtime._build(["sh", "-c", script, "compiler"], target)
        return target.read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(build, range(4))) == ["whole"] * 4
    assert log.read_text() == "run\n"


@pytest.mark.parametrize(
    ("compiler", "message"),
    [("no-such-compiler", "No such file"), ("sh -c 'echo broken >&2; exit 1'", "broken")],
)
def test_a_failed_build_says_why_and_caches_nothing(tmp_path, monkeypatch, compiler, message):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(RuntimeError, match=rf"needs a C\+\+17 compiler.*{message}"):
        load_runtime.__wrapped__()
    assert not list(tmp_path.rglob("*.so"))
