"""A scale for each token, and embeddings in int8."""

import io
import pickle

import pytest
import torch
from torch import nn

import inductor_patterns
import qops
from tests.contract import unfused
from tests.quantizer.graphs import sqnr
from tests.quantizer.stored import Words


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.native
def test_a_loud_token_leaves_the_others_their_precision():
    model, x = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 8)), torch.randn(2, 7, 32)
    x[0, 0] *= 1000
    quantized = qops.quantize(model, x, dynamic=True)
    report = inductor_patterns.explain(quantized, x)
    assert [each.op for each in report.fused] == ["dynamic_gemm"] * 2
    assert not report.skipped
    assert sqnr(model(x)[1], quantized(x)[1]) > 35
    torch.testing.assert_close(
        torch.compile(quantized, backend="qops")(x), unfused(quantized, x), rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_embedding_is_stored_once_in_int8(dynamic):
    model, words = Words().eval(), torch.randint(1024, (4, 10))
    quantized = qops.quantize(model, words, dynamic=dynamic)
    large = [t for t in quantized.state_dict().values() if t.numel() >= 1024 * 64]
    assert [t.dtype for t in large] == [torch.int8]
    assert quantized.kinds.weight.dtype == torch.float32
    assert sqnr(model.words.weight, quantized.words.weight) > 38
    qops.save(quantized, file := io.BytesIO())
    for each in (quantized, qops.load(file, model), pickle.loads(pickle.dumps(quantized))):
        for length in (10, 3):  # The second takes another branch.
            assert sqnr(model(words[:, :length]), each(words[:, :length])) > 25
    assert qops.compare(model, quantized, words).sqnr > 25


@pytest.mark.native
def test_only_the_rows_that_are_read_are_dequantized():
    model, words = nn.Embedding(1024, 64), torch.randint(1024, (4, 10))
    with pytest.warns(qops.QuantizationWarning, match="nothing was quantized"):
        quantized = qops.quantize(model, words)
    assert "dequantize" not in quantized.code
    for each in (quantized, torch.compile(quantized, backend="qops")):
        torch.testing.assert_close(each(words), quantized.weight[words])
