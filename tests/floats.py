"""Operands and the accuracy bound for the float GEMMs."""

import torch


def randn(shape, dtype, device):
    random = torch.Generator().manual_seed(sum(shape) + len(shape))
    return torch.randn(shape, generator=random).to(device, dtype)


def assert_rounded_once(actual, exact, dtype, terms):
    """Within one unit in the last place, beyond float32's error on `terms` products near 1."""
    assert actual.dtype == dtype
    rtol, atol = torch.finfo(dtype).eps, 2e-6 * terms
    torch.testing.assert_close(actual.double(), exact, rtol=rtol, atol=atol)
