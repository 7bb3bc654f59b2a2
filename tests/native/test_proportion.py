"""Unusual arguments cost in proportion to their size, and use PyTorch's own threads."""

import os
import subprocess
import sys

import pytest
import torch

import qops
from qops import FLOAT, QParams, QTensor
from qops.native import library
from tests.contract import dequantize

pytestmark = pytest.mark.native

Q = QParams(0.5, 1)


def operand(*shape):
    return QTensor(torch.randint(-128, 128, shape, dtype=torch.int8), Q)


def packed_copies_kept(weights):
    for weight in weights:
        x = operand(8, weight.data.shape[1])
        assert torch.equal(qops.gemm(x, weight, out=FLOAT), dequantize(x) @ dequantize(weight).T)
    return len(library._watched[weights[0].data.untyped_storage()])


def test_overlapping_weights_keep_a_few_packed_copies():
    buffer = operand(300, 16)
    assert packed_copies_kept([buffer.with_data(buffer.data[t:].T) for t in range(200)]) <= 3


def test_weights_side_by_side_keep_a_copy_each():
    buffer = operand(100, 10)
    weights = [buffer.with_data(part.T) for part in buffer.data.split([10, 30, 10, 10, 40])]
    assert packed_copies_kept(weights) == 5


def test_cat_of_thousands():
    parts = [operand(2, 3) for _ in range(5000)]
    assert torch.equal(qops.cat(parts, out=Q), torch.cat([part.data for part in parts]))


@pytest.mark.parametrize("shape", [(5000, 2, 2, 2, 2), (2, 3, 700, 2, 3, 2), (2,) * 16])
def test_dimensions_that_do_not_merge(shape):
    x, factor = operand(*shape), operand(*(1 if i % 2 else n for i, n in enumerate(shape)))
    assert torch.equal(qops.pointwise(x, factor, out=FLOAT), dequantize(x) * dequantize(factor))


RUNTIME = """
#include <stdio.h>
#include <dlfcn.h>
void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags) {
  puts("parallel");
  fflush(stdout);
  typeof(GOMP_parallel)* real = dlsym(dlopen("libgomp.so.1", RTLD_NOW), "GOMP_parallel");
  real(work, data, threads, flags);
}
"""
PROGRAM = """
import torch, qops
torch.set_num_threads(2)
x = qops.QTensor(torch.empty(1 << 22))
print("start", flush=True)
qops.pointwise(x, out=qops.QParams(0.5))
"""


def test_a_preloaded_openmp_runs_the_kernels_in_a_new_process(tmp_path):
    shim = tmp_path / "libomp.so"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim]
    subprocess.run(build, input=RUNTIME, text=True, check=True)
    preloads = f"{os.environ.get('LD_PRELOAD', '')} {shim}"
    command, env = [sys.executable, "-c", PROGRAM], os.environ | {"LD_PRELOAD": preloads}
    assert "start\nparallel" in subprocess.check_output(command, env=env, text=True)
