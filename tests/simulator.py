"""Ties qops to ptxsim, which runs Triton's PTX on CPU tensors and is no part of this project."""

import contextlib
import importlib.util
from unittest import mock

from qops.native import library
from qops.ops import kernels, replay

TARGETS = ("sm_80", "sm_90")
IS_PRESENT = importlib.util.find_spec("ptxsim") is not None
WHY_NOT = "needs the PTX simulator: put the folder that holds ptxsim on PYTHONPATH"


@contextlib.contextmanager
def simulating(target):
    """Sends CPU tensors down CUDA's path, compiled for `target`. Gives the simulator's driver."""
    import ptxsim

    from qops.triton import devices

    gpu = {"sm_80": devices.A100, "sm_90": devices.H100}[target]
    with contextlib.ExitStack() as stack:
        if library.is_serving:
            library.serve(False)
        replay.forget()
        stack.callback(replay.forget)
        stack.enter_context(mock.patch.object(kernels, "_TRITON_DEVICES", ("cuda", "cpu")))
        stack.enter_context(mock.patch.object(devices, "describe", return_value=gpu))
        yield stack.enter_context(ptxsim.simulating(gpu.architecture))
