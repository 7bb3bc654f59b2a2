"""Quantizing with the quantizers of torchao and ExecuTorch, which are imported on first use."""

from dataclasses import replace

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


def sixteen_by_eight():
    """XNNPACK's rules with 16-bit activations, as the quantizers for NPUs offer them."""
    from torchao.quantization.pt2e import MinMaxObserver

    quantizer = xnnpack()
    codes = {"dtype": torch.int16, "quant_min": -32768, "quant_max": 32767}
    observer = MinMaxObserver.with_args(eps=2**-24)
    config = quantizer.global_config
    wide = replace(config.input_activation, **codes, observer_or_fake_quant_ctr=observer)
    return quantizer.set_global(replace(config, input_activation=wide, output_activation=wide))


def quantize(quantizer, model, calibration):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(torch.export.export(model, (calibration[0],)).module(), quantizer)
    for batch in calibration:
        prepared(batch)
    return convert_pt2e(prepared)
