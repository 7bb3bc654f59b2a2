"""Quantizing with the quantizers of torchao and ExecuTorch, which are imported on first use."""

import pytest
import torch


def x86(**options):
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as module

    config = module.get_default_x86_inductor_quantization_config(**options)
    return module.X86InductorQuantizer().set_global(config)


def xnnpack(is_per_channel=True, **options):
    module = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    config = module.get_symmetric_quantization_config(is_per_channel=is_per_channel, **options)
    return module.XNNPACKQuantizer().set_global(config)


def quantize(quantizer, model, calibration):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(torch.export.export(model, (calibration[0],)).module(), quantizer)
    for batch in calibration:
        prepared(batch)
    return convert_pt2e(prepared)
