"""The built-in names of `--backbone`."""

from pathlib import Path
from typing import Literal, NamedTuple

from bcn_keras.common.hub import HUB
from bcn_keras.models.backbones.spec import IMAGENET, Config, Rescaling
from bcn_keras.models.backbones.weights import TENSORS_FILE, Weights

# The commits that the figures in the docs were measured on, or that were current then.
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "google/siglip2-large-patch16-256": "787800c8990e6f058423089178e718139608408c",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet34.a1_in1k": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}
DOWNLOAD_MEGABYTES = {
    "facebook/dinov2-small": 88,
    "facebook/dinov2-base": 346,
    "google/siglip2-base-patch16-224": 1501,
    "timm/mobilenetv3_large_100.ra_in1k": 22,
    "timm/resnet18.a1_in1k": 47,
    "timm/resnet50.a1_in1k": 102,
}
CIFAR = Rescaling.standardizing((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))


class Preset(NamedTuple):
    """A built-in backbone: its usual weights, and enough config to plan and build offline.

    Attributes:
        repository: Its weights on Hugging Face's hub. It is empty if it has no trained ones.
        resampling: The filter that its checkpoint's config names.
        licence: The one that its page on the hub states. It is empty if nobody has checked.
    """

    repository: str
    config: Config
    rescaling: Rescaling = IMAGENET
    resampling: Literal["bilinear", "bicubic"] = "bicubic"
    licence: str = "Apache 2.0"

    @property
    def weights(self) -> Weights:
        """The checkpoint on Hugging Face's hub, at its pinned revision if it has one."""
        return Weights(
            HUB + self.repository,
            revision=REVISIONS.get(self.repository),
            megabytes=DOWNLOAD_MEGABYTES.get(self.repository),
        )


def _timm_preset(architecture: str, tag: str) -> Preset:
    preset = Preset(f"timm/{architecture}.{tag}", {"architecture": architecture})
    if tag == "tv_in1k":  # These are torchvision's.
        return preset._replace(resampling="bilinear", licence="BSD 3-Clause")
    return preset._replace(licence="") if architecture == "resnet101" else preset


def _size_config(width: int, depth: int) -> Config:
    return {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": width // 64}


def _dinov2_preset(size: str, width: int, depth: int) -> Preset:
    config = {
        "model_type": "dinov2",
        "mlp_ratio": 4,
        "use_swiglu_ffn": size == "giant",
        "patch_size": 14,
        "image_size": 518,
        "layerscale_value": 1.0,
        "hidden_dropout_prob": 0.0,
        "drop_path_rate": 0.0,
    }
    return Preset(f"facebook/dinov2-{size}", config | _size_config(width, depth))


def _siglip2_preset(size: str, width: int, depth: int, side: int) -> Preset:
    tower = _size_config(width, depth) | {"intermediate_size": 4 * width}
    vision = tower | {"image_size": side}
    config = {"model_type": "siglip", "vision_config": vision, "text_config": tower}
    repository = f"google/siglip2-{size}-patch16-{side}"
    return Preset(repository, config, Rescaling(1 / 127.5, -1.0), resampling="bilinear")


PRESETS = {
    **{
        f"resnet{depth}": _timm_preset(f"resnet{depth}", "a1_in1k")
        for depth in (18, 34, 50, 101, 152)
    },
    "resnet32": Preset("", {"architecture": "cifar_resnet32"}, CIFAR, resampling="bilinear"),
    **{f"vgg{depth}": _timm_preset(f"vgg{depth}", "tv_in1k") for depth in (16, 19)},
    "mobilenet_v3": _timm_preset("mobilenetv3_large_100", "ra_in1k"),
    "resnext50": _timm_preset("resnext50_32x4d", "tv_in1k"),
    "resnext101": _timm_preset("resnext101_32x8d", "tv_in1k"),
    "dinov2_small": _dinov2_preset("small", 384, 12),
    "dinov2_base": _dinov2_preset("base", 768, 12),
    "dinov2_large": _dinov2_preset("large", 1024, 24),
    "dinov2_giant": _dinov2_preset("giant", 1536, 40),
    "siglip2_base": _siglip2_preset("base", 768, 12, 224),
    "siglip2_large": _siglip2_preset("large", 1024, 24, 256),
}


def preset_downloaded_to(folder: Path) -> str | None:
    """Returns the preset whose weights lie in a folder with no config, as our downloads have none.

    The folder's path names the repository, or else the size of the weights tells it.
    """
    file = folder / TENSORS_FILE
    if not file.is_file() or (folder / "config.json").exists():
        return None
    megabytes = round(file.stat().st_size / 1e6)
    for name, preset in PRESETS.items():
        is_named = f"models--{preset.repository.replace('/', '--')}" in folder.parts
        if is_named or DOWNLOAD_MEGABYTES.get(preset.repository) == megabytes:
            return name
    return None
