"""The result stands in for the float model in the libraries that people take theirs from."""

import io

import pytest
import skimage.data
import torch

import qops
from inductor_patterns import explain
from tests.contract import unfused
from tests.quantizer import stored
from tests.quantizer.graphs import kernels_in, sqnr
from tests.quantizer.pictures import Upscaler

pytestmark = [pytest.mark.filterwarnings("ignore:these modules do not trace"), pytest.mark.slow]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def photo(height, width):
    pixels = torch.from_numpy(skimage.data.astronaut()[::4, ::4][:height, :width].copy())
    return pixels.permute(2, 0, 1)[None].contiguous() / 255


@pytest.mark.long
def test_a_transformers_pipeline():
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    original = transformers.pipeline("text-classification", name, device="cpu")
    texts = ["A joy to watch, from start to end.", "Dull, slow and far too long."]
    batch = original.tokenizer(texts, padding=True, return_tensors="pt")
    quantized = qops.quantize(original.model, [batch])
    ours = transformers.pipeline("text-classification", quantized, tokenizer=original.tokenizer)
    answers = ours(["I loved it.", "I want those two hours of my life back."])
    assert [answer["label"] for answer in answers] == ["POSITIVE", "NEGATIVE"]
    assert explain(quantized, **batch).int8_share > 0.95


@pytest.mark.long
def test_smp_predict():
    smp = pytest.importorskip("segmentation_models_pytorch")
    model = smp.Unet("resnet18", 3, None, decoder_channels=(32, 16, 8), classes=2).eval()
    quantized = qops.quantize(model, [photo(128, 128)])
    assert 20 < sqnr(model.predict(photo(48, 72)), quantized.predict(photo(48, 72))) < 60


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Compact", {"num_feat": 8, "num_conv": 2}),
        (
            "SwinIR",
            {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 8, "img_size": 16}
            | {"upscale": 2, "upsampler": "pixelshuffledirect"},
        ),
    ],
)
@pytest.mark.long(but=["*-options0"])
def test_a_spandrel_descriptor(name, options):
    spandrel = pytest.importorskip("spandrel")
    build = getattr(pytest.importorskip(f"spandrel.architectures.{name}"), name)
    descriptor = spandrel.ModelLoader().load_from_state_dict(build(**options).state_dict()).eval()
    expected = descriptor(x := photo(27, 42))
    descriptor._model = qops.quantize(descriptor.model, [photo(64, 64)])
    assert 30 < sqnr(expected, descriptor.to("cpu", torch.float32)(x)) < 70
    assert (descriptor.device.type, descriptor.dtype) == ("cpu", torch.float32)


@pytest.mark.long
def test_a_detector_from_images_to_boxes():
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 8
    anchors = detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),))
    sizes = {"min_size": 64, "max_size": 96, "box_detections_per_img": 5}
    model = detection.FasterRCNN(backbone, 3, rpn_anchor_generator=anchors, **sizes).eval()
    images = [photo(90, 70)[0], photo(50, 80)[0]]
    quantized = qops.quantize(model, [([photo(128, 128)[0]],), (images,)])
    qops.save(quantized, file := io.BytesIO())
    for each in (quantized, qops.load(file, model)):
        for ours, theirs in zip(each(images), model(images), strict=True):
            assert ours["boxes"].shape == (5, 4)
            assert 25 < sqnr(theirs["scores"], ours["scores"]) < 90
    assert explain(quantized, images).int8_share > 0.99


@pytest.mark.parametrize("name", ["Residual", "Boxes", "Upscaler"])
@pytest.mark.long
def test_onnx_export(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = getattr(stored, name, Upscaler)().eval(), photo(16, 16).repeat(2, 1, 1, 1)
    quantized = qops.quantize(model, [photo(128, 128)])
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    exported = torch.onnx.export(quantized, (x,), dynamic_shapes=(free,)).model_proto
    assert {"QuantizeLinear", "DequantizeLinear"} < {node.op_type for node in exported.graph.node}
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    results = session.run(None, {session.get_inputs()[0].name: photo(20, 30).numpy()})
    assert sqnr(unfused(quantized, photo(20, 30)), list(map(torch.from_numpy, results))) > 40


@pytest.mark.long
def test_onnx_runtime_multiplies_in_int8_and_does_not_saturate(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in "ab")), torch.rand(64, 128)
    exported = torch.onnx.export(qops.quantize(model, [x]), (x,)).model_proto
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "optimized.onnx")
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
    (result,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert b"QGemm" in path.read_bytes()
    assert sqnr(model(x), torch.from_numpy(result)) > 35


@pytest.mark.long
def test_an_exported_program_converts_to_onnx_with_its_input_check():
    pytest.importorskip("onnxscript")
    quantized = qops.quantize(torch.nn.Linear(8, 8), [x := torch.rand(4, 8)])
    exported = torch.onnx.export(torch.export.export(quantized, (x,))).model_proto
    ops = {node.op_type for node in exported.graph.node}
    assert {"QuantizeLinear", "ReduceMin", "Gather"} <= ops


@pytest.mark.long
def test_an_onnx_export_layer_by_layer_does_not_saturate():
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in "ab")), torch.rand(64, 128)
    (quantized := qops.quantize(model, [x]))[0].register_forward_hook(lambda *_: None)
    exported = torch.onnx.export(quantized, (x,)).model_proto
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    (result,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert sqnr(model(x), torch.from_numpy(result)) > 35


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.long
def test_an_export_can_be_unflattened(has_hook):
    model, x = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in "ab")), torch.rand(4, 8)
    quantized = qops.quantize(model, [x])
    if has_hook:
        quantized[0].register_forward_hook(lambda *_: None)
    module = torch.export.unflatten(torch.export.export(quantized, (x,)))
    assert torch.equal(module(x), unfused(quantized, x))


@pytest.mark.long
def test_a_strict_export_that_no_trace_fits_says_that_it_is_float():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()), torch.rand(4, 8)
    (quantized := qops.quantize(model, [x]))[1].register_forward_hook(lambda *_: None)
    with pytest.warns(qops.QuantizationWarning, match="has a hook.*strict=False"):
        program = torch.export.export(quantized, (x,), strict=True)
    assert sqnr(model(x), program.module()(x)) > 35


def test_generate_calibrates_and_then_runs_kernels(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=2048)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(2048, (2, 9))

    def generate(each):
        options = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
        return each.generate(ids, max_new_tokens=3, **options).logits

    quantized = qops.quantize(model, generate)
    assert kernels_in(generate, quantized).count("gemm") == 3 * 3
    assert 25 < sqnr(generate(model)[0], generate(quantized)[0]) < 60
    for each in (quantized, quantized.transformer):
        with pytest.raises(TypeError, match=r"qops\.save"):
            each.save_pretrained(tmp_path)


def test_a_new_classifier_for_a_timm_model():
    timm = pytest.importorskip("timm")
    model, x = timm.create_model("resnet10t", channels=(8, 8, 8, 16)).eval(), photo(64, 64)
    quantized = qops.quantize(model, [x], dynamic_shapes=False)
    assert "conv2d" in kernels_in(quantized.forward_features, x)
    for each in (model, quantized):
        each.reset_classifier(0)
    assert 25 < sqnr(model(x), quantized(x)) < 60


def test_attention_with_a_bias_runs_its_program_at_any_batch_size():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1}
    model = transformers.T5EncoderModel(transformers.T5Config(**sizes)).eval()
    calls = [
        {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape).long()}
        for shape in ((1, 9), (1, 12), (1, 7), (32, 5))
    ]
    quantized = qops.quantize(model, calls[:2])
    for call in calls:
        assert "program" in kernels_in(quantized, **call)
        assert sqnr(unfused(quantized, **call)[0], quantized(**call)[0]) > 30
