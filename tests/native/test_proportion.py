"""Unusual arguments cost in proportion to their size, and use PyTorch's own threads."""

import os
import subprocess
import sys

import pytest
import torch

import qops
from qops import FLOAT, QParams, QTensor
from qops.native import library, replay, weight_cache
from tests.contract import dequantize

pytestmark = pytest.mark.native

Q = QParams(0.5, 1)


def operand(*shape):
    return QTensor(torch.randint(-128, 128, shape, dtype=torch.int8), Q)


def test_overlapping_weights_share_a_few_caches():
    x, buffer = operand(8, 16), operand(300, 16)
    weights = [buffer.with_data(buffer.data[start:]) for start in range(200)]
    for weight in weights:
        assert torch.equal(qops.gemm(x, weight, out=FLOAT), dequantize(x) @ dequantize(weight).T)
    assert len({weight_cache.cache_for(weight.data) for weight in weights}) <= 3


def test_weights_side_by_side_get_a_cache_each():
    weights = operand(1000).data.split([100, 300, 100, 100, 400])
    assert len(set(map(weight_cache.cache_for, weights))) == 5


def test_cat_of_thousands_does_not_compare_each_part_with_each(monkeypatch):
    monkeypatch.setattr(replay, "_holds", lambda *_: pytest.fail("it was recorded"))
    parts = [operand(2, 3) for _ in range(5000)]
    assert torch.equal(qops.cat(parts, out=Q), torch.cat([part.data for part in parts]))


@pytest.mark.parametrize("shape", [(5000, 2, 2, 2, 2), (2, 3, 700, 2, 3, 2), (2,) * 16])
def test_dimensions_that_do_not_merge_take_few_calls(shape, monkeypatch):
    calls, call_at = [], library.call_at
    monkeypatch.setattr(library, "call_at", lambda *a: calls.append(call_at(*a)))
    x, factor = operand(*shape), operand(*(1 if i % 2 else n for i, n in enumerate(shape)))
    for _ in range(2):
        factor.data.random_(-128, 128)
        assert torch.equal(qops.pointwise(x, factor, out=FLOAT), dequantize(x) * dequantize(factor))
    assert len(calls) <= 8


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
