"""Holds each backbone's whole way, from a file to its features, against its own library's.

.peers/bin/python -m experiments.processor_parity save FOLDER PHOTO...
.venv/bin/python -m experiments.processor_parity check FOLDER
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image


class Checkpoint(NamedTuple):
    """A backbone's weights, the feature to compare, and how its processor frames a picture."""

    repository: str
    feature: str
    framing: str = "crop"
    crop_fraction: float = 0.875


CHECKPOINTS = {
    "dinov2_small": Checkpoint("facebook/dinov2-small", "token"),
    "dinov2_base": Checkpoint("facebook/dinov2-base", "token"),
    "siglip2_base": Checkpoint("google/siglip2-base-patch16-224", "token", "stretch", 1.0),
    "hf://google/vit-base-patch16-224": Checkpoint(
        "google/vit-base-patch16-224", "token", "stretch", 1.0
    ),
    "resnet18": Checkpoint("timm/resnet18.a1_in1k", "mean", crop_fraction=0.95),
    "resnet50": Checkpoint("timm/resnet50.a1_in1k", "mean", crop_fraction=0.95),
    "mobilenet_v3": Checkpoint("timm/mobilenetv3_large_100.ra_in1k", "mean"),
    "vgg16": Checkpoint("timm/vgg16.tv_in1k", "mean"),
}
# Both crops fall on whole pixels of these, so that the two sides see the same part.
SIZES = {"small": (80, 80), "large": (1600, 1280)}
# The processors resize and then crop, so their filter also sees the pixels just outside the crop.
MIN_COSINE = 0.98


def save(folder: Path, *photos: Path) -> None:
    """Writes the photos at both `SIZES`, and their features from transformers and timm."""
    folder.mkdir(parents=True, exist_ok=True)
    for title, size in SIZES.items():
        for number, photo in enumerate(photos):
            resized = Image.open(photo).convert("RGB").resize(size, Image.Resampling.LANCZOS)
            resized.save(folder / f"{title}-{number}.png")
    pictures = [Image.open(file) for file in sorted(folder.glob("*.png"))]
    for checkpoint in CHECKPOINTS.values():
        np.save(_features_file(folder, checkpoint), _their_features(checkpoint, pictures).numpy())


def _their_features(checkpoint: Checkpoint, pictures: list[Any]) -> Any:
    import timm
    import torch
    import transformers

    torch.set_grad_enabled(False)
    name = checkpoint.repository
    if name.startswith("timm/"):
        model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        # VGG's map is taken before its last pooling.
        to_map = model.features[:-1] if "vgg" in name else model.forward_features
        return to_map(torch.stack([transform(picture) for picture in pictures])).mean(dim=(2, 3))
    model = transformers.AutoModel.from_pretrained(name).eval()
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt")
    if "siglip" in name:
        return model.vision_model(**inputs).pooler_output
    return model(**inputs).last_hidden_state[:, 0]


def check(folder: Path) -> None:
    """Prints the least cosine between the two sides' features, under both usual filters.

    It fails if the backbone's own filter gives too low a cosine, or the other one a higher.
    """
    from bcn_keras.dataset.pictures import read_pixels
    from bcn_keras.images.framing import PictureSpec
    from bcn_keras.models.backbones import build_backbone, describe

    files = sorted(folder.glob("*.png"))
    is_small = np.array([file.name.startswith("small") for file in files])
    failed = []
    for name, checkpoint in CHECKPOINTS.items():
        spec = describe(name)
        backbone, right = build_backbone(spec, 224), spec.read_resampling()
        theirs = np.load(_features_file(folder, checkpoint))
        least = []
        for resampling in (right, "bilinear" if right == "bicubic" else "bicubic"):
            framing = PictureSpec.of(checkpoint._asdict() | {"resampling": resampling})
            pixels = np.array([read_pixels(str(file), framing) for file in files], np.float32)
            ours = backbone(pixels)[checkpoint.feature].numpy()
            lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
            cosines = np.sum(ours * theirs, axis=1) / lengths
            small, large = cosines[is_small].min(), cosines[~is_small].min()
            print(f"{name}, {resampling}: {small:.4f} on small pictures, {large:.4f} on large ones")
            least.append(cosines.min())
        if least[0] < max(MIN_COSINE, least[1]):
            failed.append(name)
    if failed:
        sys.exit(f"These differ from their own library's: {', '.join(failed)}.")


def _features_file(folder: Path, checkpoint: Checkpoint) -> Path:
    return folder / f"{checkpoint.repository.replace('/', '--')}.npy"


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    (save if command == "save" else check)(*map(Path, paths))
