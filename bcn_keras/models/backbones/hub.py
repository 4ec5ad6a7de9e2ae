"""Backbones through KerasHub: its own presets, and the weights of timm and transformers."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import keras
import keras_hub
import numpy as np

from bcn_keras.errors import UserError
from bcn_keras.models.backbones import dinov2, weight_files
from bcn_keras.models.backbones.trunk import Trunk, loading_weights, plain_graph
from bcn_keras.models.settings import ModelSettings
from bcn_keras.ops import Shape


class Architecture(NamedTuple):
    """The handle of its usual weights, and a config that builds it without the network."""

    handle: str
    config: dict[str, Any]


def _timm(name: str, tag: str) -> Architecture:
    return Architecture(f"hf://timm/{name}.{tag}", {"architecture": name})


def _dinov2(size: str, width: int, depth: int) -> Architecture:
    config = {
        "model_type": "dinov2",
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": width // 64,
        "mlp_ratio": 4,
        "use_swiglu_ffn": size == "giant",
        "patch_size": 14,
        "image_size": 518,
        "layerscale_value": 1.0,
        "hidden_dropout_prob": 0.0,
        "drop_path_rate": 0.0,
    }
    return Architecture(f"hf://facebook/dinov2-{size}", config)


ARCHITECTURES = {
    **{f"resnet{depth}": _timm(f"resnet{depth}", "a1_in1k") for depth in (18, 34, 50, 101, 152)},
    **{f"vgg{depth}": _timm(f"vgg{depth}", "tv_in1k") for depth in (16, 19)},
    "dinov2_small": _dinov2("small", 384, 12),
    "dinov2_base": _dinov2("base", 768, 12),
    "dinov2_large": _dinov2("large", 1024, 24),
    "dinov2_giant": _dinov2("giant", 1536, 40),
}


def is_preset(name: str) -> bool:
    return "://" in name or Path(name).is_dir() or name in keras_hub.models.Backbone.presets


def weights_source(settings: ModelSettings) -> str:
    known = ARCHITECTURES.get(settings.backbone)
    return str(settings.weights or (known.handle if known else settings.backbone))


def load(settings: ModelSettings, image_size: int) -> Trunk:
    known = ARCHITECTURES.get(settings.backbone)
    source, shape = weights_source(settings), (image_size, image_size, 3)
    with loading_weights(settings.backbone, source):
        if settings.is_pretrained and not (Path(source).exists() or is_preset(source)):
            raise FileNotFoundError("no such file or folder")
        if settings.is_pretrained and weight_files.find_file(source, "config.json"):
            _check_architecture(settings, source)
            model = keras_hub.models.Backbone.from_preset(source, image_shape=shape)
            return weight_files.with_normalization(_trunk_of(model, source), source)

        config = known.config if known else weight_files.read_json(settings.backbone, "config.json")
        model = _from_config(config, source if settings.is_pretrained else None, shape)
        trunk = _trunk_of(model, source if settings.is_pretrained else None)
        if known:
            return Trunk.standardizing(trunk)
        return weight_files.with_normalization(trunk, settings.backbone)


def _check_architecture(settings: ModelSettings, source: str) -> None:
    if known := ARCHITECTURES.get(settings.backbone):
        config = weight_files.read_json(source, "config.json")
        for key in ("architecture", "hidden_size"):
            if config.get(key, known.config.get(key)) != known.config.get(key):
                raise UserError(
                    f"--weights={source} does not fit --backbone={settings.backbone}: its {key} "
                    f"is {config[key]}. Give --backbone={source} instead."
                )


def _from_config(config: dict[str, Any], source: str | None, shape: Shape) -> keras.Model:
    """Makes a preset of a config and a bare weights file, since KerasHub loads only presets."""
    tensors = source and weight_files.find_file(source, weight_files.TENSORS)
    if source and not tensors and not source.endswith((".h5", ".keras")):
        raise ValueError("no weights in a format that can be read were found there")
    with tempfile.TemporaryDirectory() as preset:
        Path(preset, "config.json").write_text(json.dumps(config))
        if tensors:
            Path(preset, weight_files.TENSORS).symlink_to(tensors.absolute())
        model = keras_hub.models.Backbone.from_preset(
            preset, load_weights=bool(tensors), image_shape=shape
        )
    if source and not tensors:
        model.load_weights(source)
    return model


def _trunk_of(model: keras.Model, source: str | None) -> keras.Model:
    if isinstance(model, keras_hub.models.DINOV2Backbone):
        return dinov2.rebuilt(model)
    if source and isinstance(
        model, (keras_hub.models.ResNetBackbone, keras_hub.models.VGGBackbone)
    ):
        weight_files.check_depth(model, source)
    return plain_graph(model)


def vgg_dense_weights(settings: ModelSettings) -> list[np.ndarray]:
    """The kernels and biases of VGG's two dense layers, where timm's weights bring them."""
    if not (settings.is_pretrained and settings.backbone.startswith(("vgg", "hf://timm/vgg"))):
        return []
    tensors = weight_files.read_tensors(weights_source(settings), prefix="pre_logits.")
    names = [f"pre_logits.fc{i}.{kind}" for i in (1, 2) for kind in ("weight", "bias")]
    return [tensors[name] for name in names if name in tensors]
