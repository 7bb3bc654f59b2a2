"""Whole networks. Every contender takes the same float image and returns float results."""

import copy
import importlib.util
import re
import time

import pytest
import torch
from torch._inductor import config as inductor_config
from torch._inductor.utils import fresh_cache, run_and_get_code

import inductor_patterns
from bench import peers, timing
from bench.harness import ONNX_RUNTIME, QOPS, inductor, shape_label
from bench.store import MEMORY, MODELS, UNFROZEN
from qops import quantize
from tests import models

# Only that the work is the same. A net that lost a layer would score about 0 dB.
MIN_SQNR = 10
TENFOLD = (854, 1518)


def frozen(model, image, **settings):
    """Stock Inductor at its fastest for inference, and the code that it generated."""
    call = inductor(model, image)
    with inductor_config.patch(freezing=True, cpp_wrapper=True, **settings):
        _, code = run_and_get_code(call)
    return call, "\n".join(code)


def x86_quantized(model, calibration, image):
    """The model, and the setting that Inductor needs for it."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    # The import sets a pass for the whole process, which must not reach the other contenders.
    before = inductor_config.pre_grad_custom_pass
    x86 = importlib.import_module("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    inductor_config.pre_grad_custom_pass = before

    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    model = copy.deepcopy(model)
    for block in list(model.modules()):
        # It fails on torchvision's residual blocks, which call one ReLU module twice.
        if hasattr(block, "downsample") and hasattr(block, "relu"):
            del block.relu
            block.relu = torch.nn.functional.relu
    prepared = prepare_pt2e(torch.export.export(model, (image,)).module(), quantizer)
    for batch in calibration:
        prepared(batch)
    return convert_pt2e(prepared), {"pre_grad_custom_pass": x86.quant_lift_up}


def inductor_int8(model, calibration, image):
    quantized, settings = x86_quantized(model, calibration, image)
    call, code = frozen(quantized, image, **settings)
    assert "qconv" in code, "Inductor runs no int8 convolution"
    assert not re.search(r"convolution\w*\(", code), "Inductor left a convolution in float"
    return call


def onnx_int8(model, calibration, image, directory):
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter(calibration)

        def get_next(self):
            return next(({"image": batch.numpy()} for batch in self.batches), None)

    exported, folded, quantized, optimized = (directory / f"{step}.onnx" for step in range(4))
    torch.onnx.export(model, (image,), exported, input_names=["image"], external_data=False)
    model_file = onnx.load(exported)
    for node in model_file.graph.node:
        # Every mean in these nets is a global average pool, which it has an int8 kernel for.
        if node.op_type == "ReduceMean":
            node.CopyFrom(onnx.helper.make_node("GlobalAveragePool", node.input[:1], node.output))
    onnx.save(model_file, exported)
    quantization.quant_pre_process(exported, folded, skip_symbolic_shape=True)
    # Unsigned activations with signed weights are its fast pairing on x86.
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        folded, quantized, Reader(), per_channel=True, activation_type=unsigned
    )
    session = peers.onnx_session(quantized, optimized)
    kinds = {node.op_type for node in onnx.load(optimized).graph.node}
    assert "QLinearConv" in kinds, "ONNX Runtime runs no int8 convolution"
    assert not kinds & {"Conv", "FusedConv"}, "ONNX Runtime left a convolution in float"
    feed = {"image": image.numpy()}
    return lambda: [torch.from_numpy(array) for array in session.run(None, feed)]


def load(bench, name, size):
    if not (bench.on_cuda or importlib.util.find_spec("torchao")):
        pytest.skip("Inductor's int8 model needs torchao")
    small = bench.is_rehearsal
    size = None if small else size
    model, calibration = models.build(name, small), models.calibration(name, small, size)
    image = models.inputs(name, small, size=size)[0]
    if bench.on_cuda:
        image = image.repeat(bench.batch, 1, 1, 1).contiguous(memory_format=torch.channels_last)
    return model.to(bench.device), [b.to(bench.device) for b in calibration], image.to(bench.device)


def qops_and_float(bench, model, calibration, image, **settings):
    quantized = quantize(model, calibration)
    ours = inductor(quantized, image, backend=inductor_patterns.backend, **settings)
    if not bench.on_cuda:
        return {QOPS: ours, "float Inductor": frozen(model, image)[0]}
    half = copy.deepcopy(model).half().to(memory_format=torch.channels_last)
    theirs = inductor(half, image.half(), **settings)
    promised = inductor(
        copy.deepcopy(quantized), image, backend=inductor_patterns.backend, **settings
    )
    with inductor_config.patch(freezing=True):
        theirs()
        promised()
    return {QOPS: promised, "fp16 Inductor": theirs, UNFROZEN: ours}


@pytest.mark.parametrize(
    ("name", "size"), [*((name, None) for name in models.NAMES), ("espcn", TENFOLD)], ids=str
)
def test_time(bench, name, size, tmp_path):
    model, calibration, image = load(bench, name, size)
    settings = {"mode": "reduce-overhead"} if bench.on_cuda else {}
    contenders = qops_and_float(bench, model, calibration, image, **settings)
    if not bench.on_cuda:
        contenders["int8 Inductor"] = inductor_int8(model, calibration, image)
        contenders[ONNX_RUNTIME] = onnx_int8(model, calibration, image, tmp_path)
    expected = models.flatten(model(image))
    kind = ", random weights" if models.lacks_its_weights(name) else ""
    for contender, call in list(contenders.items()):
        for _ in range(2):
            call()  # CUDA graphs are recorded on the second call.
        sqnr = 20 * (expected.norm() / (models.flatten(call()) - expected).norm()).log10()
        if not sqnr > MIN_SQNR:
            assert contender in ("int8 Inductor", ONNX_RUNTIME), f"{contender} has {sqnr:.1f} dB"
            # Its time says nothing if its result is useless, as for a trained MobileNetV3.
            kind += f", without {contender}"
            del contenders[contender]
    bench.time(MODELS, f"{name}, {shape_label(image)}{kind}", contenders, budget=0.2)


@pytest.mark.parametrize(
    ("name", "size"),
    [("edsr", None), ("compact", None), ("unet", None), ("espcn", None), ("espcn", TENFOLD)],
    ids=str,
)
def test_peak_memory(bench, name, size):
    model, calibration, image = load(bench, name, size)
    contenders = qops_and_float(bench, model, calibration, image)
    peaks = {key: timing.peak_bytes(call, bench.device) / 1e6 for key, call in contenders.items()}
    bench.record(MEMORY, f"{name}, {shape_label(image)}", peaks)


def cold_compile_seconds(model, image, config=(), **settings):
    torch.compiler.reset()
    with fresh_cache(), inductor_config.patch(dict(config)):
        start = time.perf_counter()
        inductor(model, image, **settings)()
        return time.perf_counter() - start


def test_cold_compile(bench):
    model, calibration, image = load(bench, "resnet50", None)
    # Imports and the probing of the compiler would fall on whoever went first.
    cold_compile_seconds(lambda x: x.sin(), image)
    quantized = quantize(model, calibration)
    seconds = {QOPS: cold_compile_seconds(quantized, image, backend=inductor_patterns.backend)}
    if bench.on_cuda:
        half = model.half().to(memory_format=torch.channels_last)
        seconds["fp16 max-autotune"] = cold_compile_seconds(half, image.half(), mode="max-autotune")
    else:
        theirs, settings = x86_quantized(model, calibration, image)
        seconds["int8 Inductor"] = cold_compile_seconds(
            theirs, image, {"freezing": True, **settings}
        )
    bench.record("Cold compile", "resnet50", {name: 1e6 * s for name, s in seconds.items()})
