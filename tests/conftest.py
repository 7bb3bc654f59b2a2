"""Chooses where tests run: each native instruction set and CUDA, or the Triton interpreter."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from qops.native import library

pytest.register_assert_rewrite("tests.contract")

# Inductor's own loops are not under test. Without vectors it probes no compiler and builds sooner.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CUDA = ["cuda"] if torch.cuda.is_available() and not INTERPRETED else []

settings.register_profile(
    "qops",
    derandomize=True,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    # Triton interprets or compiles each example, and both are slow.
    max_examples=10 if INTERPRETED or CUDA else 100,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("qops")


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also test more than 2**31 elements")


def pytest_configure(config):
    for marker in (
        "cuda: runs on the GPU and needs no native build",
        "native: runs on the native kernels alone",
        "compiled: is left out in the interpreter, for time",
        "huge: needs --huge and about 10 GB of memory",
    ):
        config.addinivalue_line("markers", marker)


def _providers():
    if INTERPRETED:
        return ["interpreter"]
    try:
        return [*library.supported_isas(), *CUDA]
    except RuntimeError:
        # These tests then fail with the loader's message, and `-m cuda` can still be collected.
        return [library.ISAS[0], *CUDA]


def pytest_generate_tests(metafunc):
    for fixture, names in (("provider", _providers), ("device", lambda: ["cpu", *CUDA])):
        if fixture in metafunc.fixturenames:
            cases = [pytest.param(n, marks=pytest.mark.cuda) if n in CUDA else n for n in names()]
            metafunc.parametrize(fixture, cases, indirect=True)


def _applies(item):
    provider = item.callspec.params.get("provider") if hasattr(item, "callspec") else None
    if item.get_closest_marker("native") and (INTERPRETED or provider == "cuda"):
        return False
    if item.get_closest_marker("compiled") and INTERPRETED:
        return False
    if item.get_closest_marker("huge"):
        return item.config.getoption("huge") and not INTERPRETED
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item)])
    items[:] = filter(_applies, items)


def _reference_device(name, monkeypatch):
    if name == "cuda":
        # TF32 would leave the eager reference less exact than what it judges.
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@pytest.fixture
def provider(request, monkeypatch):
    """Selects one set of kernels, and is the device whose tensors reach them."""
    if request.param in library.ISAS:
        monkeypatch.setenv("QOPS_MAX_ISA", request.param)
    library.context.cache_clear()
    yield _reference_device(request.param, monkeypatch)
    library.context.cache_clear()


@pytest.fixture
def device(request, monkeypatch):
    """The CPU with its default kernels, and CUDA where there is one."""
    return _reference_device(request.param, monkeypatch)


@pytest.fixture
def three_threads():
    """An odd count, so that work never splits evenly."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


_ON_GPU = [pytest.mark.cuda, pytest.mark.skipif(not CUDA, reason="needs a GPU")]


@pytest.fixture(
    params=[
        pytest.param("cpu", id="interpreter")
        if INTERPRETED
        else pytest.param("cuda", marks=_ON_GPU)
    ]
)
def triton_device(request, monkeypatch):
    """The type of device whose tensors reach the Triton kernels."""
    return _reference_device(request.param, monkeypatch).type


@pytest.fixture(autouse=INTERPRETED)
def _quick_helper_calls(monkeypatch):
    """The interpreter patches `tl` anew on each call of a helper, though its launch has done so."""
    from triton.runtime.interpreter import InterpretedFunction

    call = InterpretedFunction.__call__

    def quick(helper, *arguments, **keywords):
        if helper.fn.__module__.startswith("qops."):
            return helper.rewrite()(*arguments, **keywords)
        return call(helper, *arguments, **keywords)

    monkeypatch.setattr(InterpretedFunction, "__call__", quick)
