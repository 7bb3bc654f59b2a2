"""Ties qops to `ptxsim/`, which runs Triton's PTX on CPU tensors."""

import contextlib
from unittest import mock

from qops.native import library
from qops.ops import providers, replay

TARGETS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120")
# One for each kind of tensor-core instruction. Every run of the tests takes these.
USUAL = ("sm_86", "sm_90")


@contextlib.contextmanager
def simulating(target):
    """Sends CPU tensors down CUDA's path, compiled for `target`. Gives the simulator's driver."""
    from qops.triton import devices
    from tests.ptxsim import driver

    gpu = devices.TYPICAL[int(target.removeprefix("sm_"))]
    with contextlib.ExitStack() as stack:
        if library.is_serving:
            library.serve(False)
        replay.forget()
        stack.callback(replay.forget)
        stack.enter_context(mock.patch.object(providers, "_TRITON_DEVICES", ("cuda", "cpu")))
        stack.enter_context(mock.patch.object(devices, "describe", return_value=gpu))
        yield stack.enter_context(driver.simulating(gpu.architecture))
