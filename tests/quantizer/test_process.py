"""Quantizing leaves the process as it was, and a call disturbs nothing else that runs in it."""

import ast
import gc
import logging
import multiprocessing
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch
from torch import nn

import qops
from tests.quantizer import stored
from tests.quantizer.graphs import conv, norm, sqnr

pytestmark = pytest.mark.slow

QUANTIZER = Path(qops.__file__).with_name("quantizer")


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    model = stored.Padded().requires_grad_(False)
    return model, qops.quantize(model, [torch.rand(8, 3, 16, 16)], dynamic_shapes=False)


def test_threads_call_at_a_new_size_and_nothing_traces(pair, monkeypatch):
    model, quantized = pair
    monkeypatch.setattr(torch.export, "export", None)
    images = [torch.rand(1, 3, 9 + rows, 16) for rows in range(8)]
    with ThreadPoolExecutor(8) as threads:
        assert sqnr(list(map(model, images)), list(threads.map(quantized, images))) > 25


def test_two_threads_quantize(x):
    def settings():
        own = vars(nn.Module).get("__getattribute__")
        return sys.stderr, logging.root.manager.disable, torch.get_rng_state().tolist(), own

    models = [nn.Sequential(conv(), nn.ReLU(), conv()) for _ in range(2)]
    before = settings()
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda model: qops.quantize(model, [x]), models))
    assert settings() == before
    assert all(sqnr(a(x), b(x)) > 30 for a, b in zip(models, results, strict=True))


def test_a_first_call_leaves_the_random_state_alone(pair, monkeypatch):
    monkeypatch.setattr(torch, "set_rng_state", None)
    monkeypatch.setattr(torch.random, "set_rng_state", None)
    model, quantized = pair
    for x in (torch.rand(8, 3, 16, 16), torch.rand(1, 3, 21, 8)):
        assert sqnr(model(x), quantized(x)) > 25


def test_a_first_call_in_a_fork(pair):
    model, quantized = pair

    def call():
        torch.set_num_threads(1)
        sys.exit(sqnr(model(x := torch.rand(1, 3, 19, 8)), quantized(x)) < 25)

    (child := multiprocessing.get_context("fork").Process(target=call, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0


def test_nothing_keeps_a_model_alive(x):
    def large():
        found = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
        return sum(each.shape[:2] == (41, 4) and not each.is_meta for each in found)

    quantized = qops.quantize(model := nn.Sequential(conv(4, 41), norm(41), conv(41, 4)), [x])
    quantized(x), quantized(x[:1])
    references = weakref.ref(model), weakref.ref(quantized)
    del model, quantized
    gc.collect()
    assert [each() for each in references] == [None, None]
    assert large() == 0


def test_a_loaded_model_needs_no_tracer_and_no_compiler(tmp_path):
    model, x = stored.Gated().eval(), torch.rand(1, 3, 13, 9)
    qops.save(quantized := qops.quantize(model, [torch.rand(2, 3, 8, 8)]), tmp_path / "model.qops")
    torch.save(x, tmp_path / "x.pt")
    program = (
        "import sys, qops, torch\n"
        "torch.save(qops.load('model.qops')(torch.load('x.pt')), 'y.pt')\n"
        "assert not {'sympy', 'torch._dynamo', 'torch._inductor', 'torchao'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert torch.equal(torch.load(tmp_path / "y.pt"), quantized(x))


def test_the_quantizer_has_no_import_circle():
    def name(path):
        return ".".join(path.relative_to(QUANTIZER.parents[1]).with_suffix("").parts)

    imports = {}
    for path in QUANTIZER.rglob("[!_]*.py"):
        found = (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom))
        pairs = ((node.module, each.name) for node in found for each in node.names)
        imports[name(path)] = {m for home, own in pairs for m in (home, f"{home}.{own}")}
    assert set(TopologicalSorter(imports).static_order()) > imports.keys()
