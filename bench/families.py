"""One small member of each model family that `bench.sweep` tries."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import skimage.data
import torch
import torch.nn.functional as F
from torch import nn

PHOTOS = ("coffee", "chelsea", "rocket", "immunohistochemistry", "astronaut")
SENTENCES = (
    "The film was a delight from its first scene to its last, and the cast has never been better.",
    "Nobody in the room could say why the train was late again, so we all went home on foot.",
    "What a waste of an evening.",
    "Rain is expected in the north on Tuesday, with sunny spells later in the week!",
    "The soup was cold and the waiter was rude.",
)


@dataclass(frozen=True)
class Family:
    """`batch(i, unseen)` gives the arguments of call `i`, at the size that calibration lacks."""

    library: str
    build: Callable[[], nn.Module]
    batch: Callable[[int, bool], Any]
    trained: bool = False


def _photo(index: int, size: tuple[int, int], count: int = 1, channels: int = 3) -> torch.Tensor:
    pixels = torch.from_numpy(getattr(skimage.data, PHOTOS[index])()).permute(2, 0, 1)[None] / 255
    photo = F.interpolate(pixels, size, mode="bilinear", antialias=True)[:, :channels]
    return torch.cat([photo, photo.flip(3), photo.flip(2)][:count])


def _images(seen=64, other=(96, 128), channels=3, centred=False):
    """`other` is None for a model of one size, which then gets another batch size only."""

    def batch(index, unseen):
        # Calibration sees a smaller and a larger size: in random nets, ranges grow with the size.
        side = 2 * seen if other and index % 2 and seen < 224 else seen
        size = other if unseen and other else (side, side)
        photo = _photo(index, size, 3 if unseen and not other else 1, channels)
        return ((photo - 0.45) / 0.225 if centred else photo,)

    return batch


def _named(batch, name="pixel_values", **more):
    return lambda index, unseen: {name: batch(index, unseen)[0], **more}


def _text(name, **more):
    def batch(index, unseen):
        tokenizer = _make("transformers.AutoTokenizer.from_pretrained", name)
        return {**tokenizer(SENTENCES[index], return_tensors="pt"), **more}

    return batch


def _sound(index, unseen):
    time = torch.arange(12000 if unseen else 8000) / 16000
    return {"input_values": (time * (900 + 200 * index) * (1 + time)).sin()[None] * time.cos()}


def _make(path, *args, **options):
    first, *rest = path.split(".")
    found = importlib.import_module(first)
    for index, step in enumerate(rest, 2):
        if not hasattr(found, step):
            importlib.import_module(".".join(path.split(".")[:index]))
        found = getattr(found, step)
    return found(*args, **options)


def _timm(name, seen=64, other=(96, 128), trained=False, **options):
    build = partial(_make, "timm.create_model", name, pretrained=trained, **options)
    return name, Family("timm", build, _images(seen, other, centred=True), trained)


def _vision(name, batch=None, **options):
    build = partial(_make, "torchvision.models.get_model", name, **options)
    return name, Family("torchvision", build, batch or _images(centred=True))


def _segmenter(name):
    return _vision(name, weights_backbone=None, num_classes=5)


def _detector(name, **options):
    images = _images(128, (160, 112))
    options = {"weights_backbone": None, "num_classes": 4, **options}
    return _vision(name, lambda *which: (list(images(*which)[0]),), **options)


def _smp(name, encoder="resnet18", batch=None, **options):
    path = f"segmentation_models_pytorch.{name}"
    build = partial(_make, path, encoder, encoder_weights=None, classes=3, **options)
    return f"{name} ({encoder})", Family("smp", build, batch or _images(centred=True))


def _spandrel(name, seen=32, other=(44, 52), channels=3, **options):
    folder, _, cls = name.rpartition(".")
    build = partial(_make, f"spandrel.architectures.{folder or cls}.{cls}", **options)
    return cls, Family("spandrel", build, _images(seen, other, channels))


def _hub(task, name, batch, **options):
    build = partial(_make, f"transformers.AutoModel{task}.from_pretrained", name, **options)
    return name, Family("transformers", build, batch, trained=True)


def _config(name, task, batch=None, **options):
    def build():
        config = _make(f"transformers.{name}Config", **options)
        return _make(f"transformers.{name}{task}", config)

    return name, Family("transformers", build, _named(batch or _images(centred=True)))


_CLASSES, _SEGMENTS = "ForImageClassification", "ForSemanticSegmentation"
_SMALL = {"min_size": 128, "max_size": 192}
_FEW = {**_SMALL, "rpn_post_nms_top_n_test": 50, "box_detections_per_img": 10}
_SWIN = {"embed_dim": 24, "depths": [2], "num_heads": [2], "upscale": 2, "window_size": 8}
_SWIN |= {"img_size": 32, "upsampler": "pixelshuffle"}
_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_MINILM, _GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
_AT_224 = _images(224, (256, 288), centred=True)
_START = {"decoder_input_ids": torch.tensor([[0, 37, 19]])}

FAMILIES = dict(
    [
        _timm("resnet18.a1_in1k", 224, (256, 288), trained=True),
        *map(_timm, ("tf_efficientnet_lite0", "tf_efficientnetv2_b0", "tf_mobilenetv3_small_075")),
        *map(_timm, ("convnext_atto", "convnextv2_atto", "mobilenetv4_conv_small", "ghostnet_050")),
        *map(_timm, ("regnety_002", "repvgg_a0", "resnest14d", "dla46_c", "nf_regnet_b0")),
        *map(_timm, ("mixnet_s", "hrnet_w18_small", "poolformer_s12", "pvt_v2_b0", "fastvit_t8")),
        *map(
            _timm, ("edgenext_xx_small", "efficientvit_b0", "xcit_nano_12_p16_224", "repvit_m0_9")
        ),
        _timm("mobilevit_xxs", 64, (96, 160)),
        _timm("vit_tiny_patch16_224", 64, None, img_size=64, depth=4),
        _timm("swin_tiny_patch4_window7_224", 224, None, depths=(2, 2, 2, 2), embed_dim=24),
        _timm("levit_128s", 224, None),
        _timm("mixer_s32_224", 64, None, img_size=64),
        *map(_vision, ("mobilenet_v2", "shufflenet_v2_x0_5", "squeezenet1_1", "mnasnet0_5")),
        *map(_vision, ("efficientnet_b0", "densenet121", "swin_v2_t")),
        _vision("googlenet", aux_logits=False, init_weights=True),
        *map(_segmenter, ("lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large")),
        _detector("ssdlite320_mobilenet_v3_large"),
        _detector("fasterrcnn_mobilenet_v3_large_320_fpn", **_FEW),
        _detector("maskrcnn_resnet50_fpn", **_FEW),
        _detector("retinanet_resnet50_fpn", score_thresh=0.005, **_SMALL),
        _detector("fcos_resnet50_fpn", score_thresh=0.01, **_SMALL),
        *map(_smp, ("Unet", "UnetPlusPlus", "FPN", "PSPNet", "Linknet", "MAnet", "UPerNet")),
        _smp("DeepLabV3Plus", "mobilenet_v2"),
        _smp("PAN", batch=_images(128, (160, 256), centred=True)),
        _smp("Segformer", "mit_b0"),
        _spandrel("Compact", num_feat=24, num_conv=4),
        _spandrel("ESRGAN", num_filters=16, num_blocks=1),
        _spandrel("SPAN", num_in_ch=3, num_out_ch=3, feature_channels=16, norm=False),
        _spandrel("RCAN", n_resgroups=1, n_resblocks=2, n_feats=32),
        _spandrel("SwinIR", **_SWIN),
        _spandrel("Swin2SR", **_SWIN),
        _spandrel("HAT", squeeze_factor=6, **_SWIN),
        _spandrel("DAT", embed_dim=32, depth=[2], num_heads=[2], img_size=32),
        _spandrel("OmniSR", num_feat=16),
        _spandrel("SAFMN", dim=16, n_blocks=2),
        _spandrel("PLKSR.RealPLKSR", dim=16, n_blocks=2, dysample=True),
        _spandrel("NAFNet", enc_blk_nums=[1, 1], dec_blk_nums=[1, 1]),
        _spandrel("DnCNN", channels=1, nc=16, nb=5),
        _spandrel("SCUNet", 64, (70, 90), config=[1] * 7),
        _spandrel("FBCNN", nb=1),
        _spandrel("RealCUGAN.UpCunet2x", 48, (55, 62)),
        _hub(_CLASSES, "microsoft/resnet-50", _named(_AT_224)),
        _hub(_CLASSES, "google/vit-base-patch16-224", _named(_images(224, None, centred=True))),
        _hub("", "facebook/dinov2-small", _named(_AT_224)),
        _hub("ForObjectDetection", "facebook/detr-resnet-50", _named(_AT_224)),
        _hub("ForSequenceClassification", _SST2, _text(_SST2)),
        _hub("", _MINILM, _text(_MINILM)),
        _hub("ForCausalLM", _GPT2, _text(_GPT2)),
        _hub("ForSeq2SeqLM", "google-t5/t5-small", _text("google-t5/t5-small", **_START)),
        _hub("ForCTC", "facebook/wav2vec2-base-960h", _sound),
        _config("Segformer", _SEGMENTS, num_labels=5),
        _config("MobileViT", _SEGMENTS, num_labels=5),
        _config("Swin", _CLASSES, _AT_224, embed_dim=24, depths=[2, 2], num_heads=[2, 2]),
        _config("GLPN", "ForDepthEstimation"),
        _config(
            "Yolos", "ForObjectDetection", hidden_size=48, num_hidden_layers=2, image_size=[64, 64]
        ),
    ]
)
