"""Where tests run: each instruction set and CUDA, Triton's interpreter, or the PTX simulator."""

import contextlib
import os
from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import HealthCheck, settings

from qops.native import library
from tests import simulator

pytest.register_assert_rewrite("tests.contract")

# Inductor's own loops are not under test. Without vectors it probes no compiler and builds sooner.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CUDA = ["cuda"] if torch.cuda.is_available() and not INTERPRETED else []


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")
    parser.addoption("--huge", action="store_true", help="also test more than 2**31 elements")
    parser.addoption(
        "--ptx",
        action="append",
        default=[],
        choices=simulator.TARGETS,
        help="run the kernels' tests, and no others, as PTX for this target in the simulator",
    )


def pytest_configure(config):
    for marker in (
        "cuda: runs on the GPU and needs no native build",
        "native: runs on the native kernels alone",
        "compiled: is left out in the interpreter, for time",
        "slow: is left out of `make quick`",
        "long(but): needs --long or --ptx, but for the cases whose ids match these patterns",
        "oldest: also runs on the oldest supported PyTorch, Triton and torchao",
        "sampled: stands for its op there in the interpreter",
        "sanitized: also runs under the sanitizers in CI",
        "interpreted: runs in Triton's interpreter. Its fixture gives it this marker.",
        "repeated: runs on a further instruction set or GPU. Its fixture gives it this marker.",
        "huge: needs --huge and about 10 GB of memory",
    ):
        config.addinivalue_line("markers", marker)
    settings.register_profile(
        "qops",
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        # Triton interprets or compiles each example, and both are slow.
        max_examples=10 if INTERPRETED or CUDA or config.getoption("ptx") else 100,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("qops")


def _providers():
    if INTERPRETED:
        return ["interpreter"]
    try:
        return [*library.supported_isas(), *CUDA]
    except RuntimeError:
        # These tests then fail with the loader's message, and `-m cuda` can still be collected.
        return ["portable", *CUDA]


# Where each fixture runs, unless `--ptx` says otherwise.
_PLACES = {
    "provider": _providers,
    "device": lambda: ["cpu", *CUDA],
    "triton_device": lambda: ["interpreter" if INTERPRETED else "cuda"],
    "simulated": lambda: simulator.USUAL,
}
_ON_GPU = [pytest.mark.cuda, pytest.mark.skipif(not CUDA, reason="needs a GPU")]


def _marks(place, newest):
    if place == "cuda":
        return _ON_GPU
    if place == "interpreter":
        return [pytest.mark.interpreted]
    return [] if place in newest else [pytest.mark.repeated]


def pytest_generate_tests(metafunc):
    for fixture in sorted(_PLACES.keys() & metafunc.fixturenames):
        if any(mark.args[0] == fixture for mark in metafunc.definition.iter_markers("parametrize")):
            continue
        names = metafunc.config.getoption("ptx") or _PLACES[fixture]()
        on_cpu = [name for name in names if name != "cuda"]
        cases = [pytest.param(name, marks=_marks(name, on_cpu[-1:])) for name in names]
        metafunc.parametrize(fixture, cases, indirect=True)


def _is_long(item):
    mark = item.get_closest_marker("long")
    kept = mark.kwargs.get("but", ()) if mark else ()
    return mark is not None and not any(fnmatchcase(item.callspec.id, each) for each in kept)


def _applies(item):
    if _is_long(item) and not (item.config.getoption("long") or item.config.getoption("ptx")):
        return False
    given = item.callspec.params if hasattr(item, "callspec") else {}
    places = {given[fixture] for fixture in _PLACES.keys() & given}
    is_simulated = not places.isdisjoint(simulator.TARGETS)
    if item.config.getoption("ptx") and not is_simulated:
        return False
    if item.get_closest_marker("native") and (INTERPRETED or is_simulated or "cuda" in places):
        return False
    if INTERPRETED and (is_simulated or item.get_closest_marker("compiled")):
        return False
    if item.get_closest_marker("huge"):
        return item.config.getoption("huge") and not (INTERPRETED or is_simulated)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item)])
    items[:] = filter(_applies, items)


@pytest.fixture
def simulated(request):
    """Runs the kernels as PTX for each target, and is the simulator's driver."""
    with simulator.simulating(request.param) as driver:
        yield driver


@contextlib.contextmanager
def _placed(name, monkeypatch):
    """The device whose tensors reach the kernels called `name`."""
    if name == "cuda":
        # TF32 would leave the eager reference less exact than what it judges.
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        with simulator.simulating(name) if name in simulator.TARGETS else contextlib.nullcontext():
            yield torch.device("cpu")


@pytest.fixture
def provider(request, monkeypatch):
    """Selects one set of kernels, and is the device whose tensors reach them."""
    if request.param not in ("cuda", "interpreter", *simulator.TARGETS):
        monkeypatch.setenv("QOPS_MAX_ISA", request.param)
        library.serve()
    with _placed(request.param, monkeypatch) as device:
        yield device
    if library.is_serving:
        library.serve(False)  # The next call then reads the environment again.


@pytest.fixture
def device(request, monkeypatch):
    """The CPU with its default kernels, and CUDA where there is one."""
    with _placed(request.param, monkeypatch) as device:
        yield device


@pytest.fixture
def triton_device(request, monkeypatch):
    """The type of device whose tensors reach the Triton kernels."""
    with _placed(request.param, monkeypatch) as device:
        yield device.type


@pytest.fixture
def three_threads():
    """An odd count, so that work never splits evenly."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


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
