"""Lowers quantized programs to ExecuTorch, whose runtime then calls qops's native kernels."""

from inductor_patterns.declining import Declined
from partition import op_configs
from partition.checking import check
from partition.defaults import default_configs
from partition.op_configs import *  # noqa: F403
from partition.partitioner import QopsPartitioner
from partition.runtime import load_runtime

__all__ = ["Declined", "QopsPartitioner", "check", "default_configs", "load_runtime"]
__all__ += op_configs.__all__
