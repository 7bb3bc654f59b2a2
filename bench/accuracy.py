"""Compares the accuracy of qops's defaults with other int8 quantizers', on trained models."""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import inductor_patterns
import qops
from bench import trained

MODELS = {
    "EfficientNet-B0": partial(trained.classifier, "efficientnet_b0.ra_in1k"),
    "MobileNetV3-Large": partial(trained.classifier, "mobilenetv3_large_100.ra_in1k"),
    "ConvNeXt-Atto": partial(trained.classifier, "convnext_atto.d2_in1k"),
    "ResNet-50": partial(trained.classifier, "resnet50.a1_in1k"),
    "ViT-S": partial(trained.classifier, "vit_small_patch16_224.augreg_in21k_ft_in1k"),
    "Whisper-tiny's encoder": trained.whisper,
    "DistilBERT": trained.distilbert,
    "ESPCN": trained.upscaler,
}


def with_qops(trial):
    quantized = qops.quantize(trial.model, trial.calibration)
    return torch.compile(quantized, backend=inductor_patterns.backend)


def with_nncf(trial):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Both would report their use to Intel.
    import nncf
    import openvino

    converted = openvino.convert_model(trial.model, example_input=trial.calibration[0])
    quantized = nncf.quantize(
        converted,
        nncf.Dataset([each.numpy() for each in trial.calibration]),
        subset_size=len(trial.calibration),
        model_type=nncf.ModelType.TRANSFORMER if trial.is_transformer else None,
    )
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.compile_model(quantized, "CPU", settings)
    return lambda x: torch.from_numpy(compiled(x.numpy())[0])


def with_onnx_runtime(trial):
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = ({"x": each.numpy()} for each in trial.calibration)

        def get_next(self):
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        exported, folded, quantized = (Path(folder, f"{step}.onnx") for step in range(3))
        example = (trial.calibration[0],)
        torch.onnx.export(trial.model, example, exported, input_names=["x"], external_data=False)
        quantization.quant_pre_process(exported, folded, skip_symbolic_shape=True)
        quantization.quantize_static(folded, quantized, Reader(), per_channel=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Its int8 sums saturate without VNNI, which is no fault of its quantizer.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        session = onnxruntime.InferenceSession(quantized, options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


QUANTIZERS = {"qops": with_qops, "NNCF": with_nncf, "ONNX Runtime": with_onnx_runtime}


def results(run, trial):
    return torch.cat([run(x) for x in trial.judged])


def sqnr(exact, found):
    return f"{20 * (exact.norm() / (found - exact).norm()).log10():.1f} dB"


@torch.no_grad()
def row(name, options):
    trial = MODELS[name](options.photos)
    exact = results(trial.model, trial)
    cells = [name, trial.score(exact)]
    for quantizer in options.quantizer:
        start = time.perf_counter()
        run = QUANTIZERS[quantizer](trial)
        seconds = time.perf_counter() - start
        found = results(run, trial)
        figures = trial.score(found), sqnr(exact, found), f"{seconds:.0f} s"
        cells.append(", ".join(filter(None, figures)))
    return cells


def print_table(header, rows):
    done = [header, ["---", *["--:"] * (len(header) - 1)]]
    for cells in rows:
        done.append(cells)
        print(*cells, sep=" | ", flush=True)
    print("".join(f"\n| {' | '.join(cells)} |" for cells in done))


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=trained.__doc__.split("\n\n")[1])
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--quantizer", nargs="+", choices=QUANTIZERS, default=QUANTIZERS)
    parser.add_argument("--judged", type=int, default=trained.JUDGED, help="photos, up to 936")
    options = parser.parse_args()
    trained.JUDGED = options.judged
    rows = (row(name, options) for name in options.model)
    print_table(["Model", "Float", *options.quantizer], rows)


if __name__ == "__main__":
    main()
