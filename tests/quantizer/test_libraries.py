"""The result stands in for the float model in the libraries that people take theirs from."""

import io

import pytest
import skimage.data
import torch

import qops
from inductor_patterns import explain
from qops.native import library
from tests.quantizer import stored
from tests.quantizer.graphs import sqnr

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


@pytest.mark.parametrize("name", ["Residual", "Boxes"])
@pytest.mark.long
def test_onnx_export(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = getattr(stored, name)().eval(), photo(16, 16).repeat(2, 1, 1, 1)
    quantized = qops.quantize(model, [photo(128, 128)])
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    exported = torch.onnx.export(quantized, (x,), dynamic_shapes=(free,)).model_proto
    assert {"QuantizeLinear", "DequantizeLinear"} < {node.op_type for node in exported.graph.node}
    options = onnxruntime.SessionOptions()
    if "avx512_vnni" not in library.supported_isas():  # There its int8 products saturate.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
    results = session.run(None, {session.get_inputs()[0].name: photo(20, 30).numpy()})
    assert sqnr(quantized(photo(20, 30)), list(map(torch.from_numpy, results))) > 40
