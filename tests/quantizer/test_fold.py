import pytest
import torch
from torch import nn

from tests.quantizer.graphs import Net, checked, conv, nodes, norm, outline


@pytest.mark.parametrize(
    ("layers", "name"),
    [
        (lambda: [conv(bias=False), norm()], "conv2d"),
        (lambda: [conv(), norm(affine=False), norm()], "conv2d"),
        (lambda: [nn.utils.parametrizations.weight_norm(conv()), norm()], "conv2d"),
        (lambda: [nn.ConvTranspose2d(4, 6, 2, 2, groups=2), norm(6)], "conv_transpose2d"),
        (lambda: [nn.Flatten(), nn.Linear(256, 5), norm(5, nn.BatchNorm1d)], "linear"),
        (lambda: [conv(), Net(lambda m, x: x * m.k.exp() + m.k, k=torch.rand(4, 1, 1))], "conv2d"),
    ],
)
def test_norms_are_folded(x, layers, name):
    assert outline(checked(nn.Sequential(*layers(), nn.ReLU()), x)).endswith(f"Q {name} relu")


def test_one_layer_before_two_norms(x):
    model = Net(lambda m, x: (m.b(m.a(x)), m.c(m.a(x)), m.a(x)), a=conv(), b=norm(), c=norm())
    assert not nodes(checked(model, x), "batch_norm")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(lambda m, x: (m.b(y := m.a(x)), y), a=conv(), b=norm()),
        lambda: nn.Sequential(conv(), norm(track_running_stats=False)),
        lambda: nn.Sequential(nn.Linear(8, 4), norm()),
    ],
    ids=["second reader", "batch statistics", "other dimension"],
)
def test_norms_that_cannot_be_folded_stay(x, make):
    assert len(nodes(checked(make(), x), "batch_norm")) == 1


def test_a_constant_along_the_width_is_not_taken_for_a_bias():
    model = Net(lambda m, x: m.a(x) + m.k, a=conv(), k=torch.arange(4.0))
    assert outline(checked(model, torch.randn(2, 4, 4, 4))) == "Q conv2d add"
