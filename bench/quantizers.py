"""Each quantizes a trial's model, and gives a function that starts it on the current threads."""

import os
import tempfile
from pathlib import Path

import torch
from torch._inductor import config as inductor_config

import qops


def frozen_inductor(model, x, **settings):
    """Dynamo reads `freezing` too, so it has to be set around the first call."""
    compiled = torch.compile(model, dynamic=False, **settings)
    with inductor_config.patch(freezing=True):
        compiled(x)
    return compiled


def with_qops(trial, frozen=False, **options):
    quantized = qops.quantize(trial.model, trial.calibration, **options)
    if frozen:
        return lambda: frozen_inductor(quantized, trial.judged[0], backend="qops")
    return lambda: torch.compile(quantized, backend="qops")


def with_nncf(trial, sizes=None):
    """`sizes` has -1 for each size that is to stay free."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Both would report their use to Intel.
    import nncf
    import openvino

    example = trial.calibration[0]
    sizes = sizes or [*example.shape]
    converted = openvino.convert_model(trial.model, example_input=example, input=sizes)
    quantized = nncf.quantize(
        converted,
        nncf.Dataset([each.numpy() for each in trial.calibration]),
        subset_size=len(trial.calibration),
        model_type=nncf.ModelType.TRANSFORMER if trial.is_transformer else None,
    )

    def start(shape=None):
        if shape:
            quantized.reshape([*shape])
        threads = torch.get_num_threads()
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        compiled = openvino.compile_model(quantized, "CPU", settings)
        return lambda x: torch.from_numpy(compiled(x.numpy())[0])

    return start


def with_onnx_runtime(trial, fused=False, free_dims=()):
    """Its int8 sums saturate without VNNI, so unless `fused` it runs in float to spare them."""
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = ({"x": each.numpy()} for each in trial.calibration)

        def get_next(self):
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        exported, folded, quantized = (Path(folder, f"{step}.onnx") for step in range(3))
        example = (trial.calibration[0],)
        free = [dict.fromkeys(free_dims, torch.export.Dim.DYNAMIC)] if free_dims else None
        torch.onnx.export(
            trial.model,
            example,
            exported,
            input_names=["x"],
            external_data=False,
            dynamic_shapes=free,
        )
        quantization.quant_pre_process(exported, folded, skip_symbolic_shape=True)
        # Unsigned activations with signed weights are its fast pairing on x86.
        codes = quantization.QuantType.QUInt8 if fused else quantization.QuantType.QInt8
        quantization.quantize_static(
            folded, quantized, Reader(), per_channel=True, activation_type=codes
        )
        model = quantized.read_bytes()

    def start(shape=None):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.disable_quant_qdq", str(int(not fused)))
        session = onnxruntime.InferenceSession(model, options)
        return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    return start
