import pytest
import torch
import torch.nn.functional as F

from tests.inductor_patterns.harness import (
    check_close,
    check_declined,
    check_exact,
    codes,
    dq,
    q,
    run,
)

MODELS = {
    "add": lambda x, y, gate: dq(x) + dq(y, 0.02, -9),
    "add with alpha": lambda x, y, gate: torch.add(dq(x), dq(y), alpha=0.5),
    "add relu": lambda x, y, gate: (dq(x) + dq(y)).relu_(),
    "add to itself": lambda x, y, gate: (values := dq(x)) + values,
    "gate": lambda x, y, gate: dq(gate, 0.004, -128) * dq(x),
    "gate and add": lambda x, y, gate: dq(x) * dq(gate, 0.004, -128) + dq(y),
    "scale and add": lambda x, y, gate: 0.2 * dq(x) + dq(y),
    "activation": lambda x, y, gate: F.hardswish(dq(x)),
}


@pytest.mark.parametrize("name", MODELS)
def test_stays_int8(name):
    inputs = codes(2, 3, 4, 5), codes(2, 3, 4, 5), codes(2, 3, 1, 1)
    check_close(MODELS[name], *inputs, fused=["pointwise"])


def test_permuted_strides_are_eager_s(device):
    def model(x, y):
        return dq(x).permute(2, 0, 1) + dq(y)

    inputs = codes(3, 4, 5, device=device), codes(5, 3, 4, device=device)
    check_close(model, *inputs, fused=["pointwise"], inductor=True)


def test_requantize_ties():
    x = torch.arange(-128, 128, dtype=torch.int8)
    check_exact(lambda x: q(dq(x, 0.1, 0), 0.2, 0), x, fused=["pointwise"])


def test_equal_requantize_still_gives_a_new_tensor():
    def model(x):
        y = q(dq(x, 0.1, 0), 0.1, 0)
        y += 1
        return y

    check_exact(model, codes(8), fused=["pointwise"])


def test_float_result_is_left_to_inductor():
    check_declined(lambda x: dq(x) + dq(x), codes(8), op="add", reason="result is not quantized")


@pytest.mark.parametrize("read", [dq, lambda x: dq(x.view(2, -1)), lambda x: dq(x.mT)])
def test_requantize_that_changes_only_the_layout_is_kept(read):
    def model(x):
        return read(q(dq(x).contiguous(), 0.05, 3))

    x = codes(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    check_exact(model, x, fused=run(model, x).fused)
    assert not run(model, x.contiguous()).fused
