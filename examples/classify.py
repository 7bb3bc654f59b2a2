"""Classifies a photo with a pretrained ResNet-18 that runs in int8 from first layer to last.

The weights are timm's resnet18.a1_in1k, by Ross Wightman, from the Hugging Face Hub.
"""

import argparse
from pathlib import Path

import photos
import timm
import torch
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config

import inductor_patterns
import qops

# Enough for an example. For a real model, calibrate on a few hundred of your own images.
CALIBRATION_PHOTOS = ("astronaut", "coffee", "rocket", "immunohistochemistry")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="default: a cat")
    path = parser.parse_args().photo
    try:
        photo = photos.read(path) if path else photos.sample("chelsea")
    except photos.PhotoError as error:
        parser.error(str(error))

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = create_transform(**resolve_model_data_config(model))
    samples = map(photos.sample, CALIBRATION_PHOTOS)
    quantized = qops.quantize(model, [transform(sample)[None] for sample in samples])

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, quantized = model.to(device), quantized.to(device)
    image = transform(photo)[None].to(device)
    print(inductor_patterns.explain(quantized, image))

    labels = ImageNetInfo()
    for name, classify in (("float", model), ("int8", torch.compile(quantized, backend="qops"))):
        print(name)
        for share, index in zip(*classify(image)[0].softmax(0).topk(3), strict=True):
            print(f"  {share:6.1%}  {labels.index_to_description(int(index))}")


if __name__ == "__main__":
    main()
