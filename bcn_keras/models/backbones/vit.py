"""ViT and DeiT, as transformers publishes them."""

import keras
import numpy as np

from bcn_keras.models.backbones import transformer
from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.weights import Weights

DEFAULTS = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "patch_size": 16, "image_size": 224}
PREFIX_TOKENS = {"vit": ["cls_token"], "deit": ["cls_token", "distillation_token"]}
BLOCK = (
    "layernorm_before",
    *(f"attention.attention.{name}" for name in ("query", "key", "value")),
    *("attention.output.dense", "layernorm_after", "intermediate.dense", "output.dense"),
)


def describe(weights: Weights, config: Config) -> BackboneSpec:
    config = DEFAULTS | config
    return BackboneSpec(weights, config, _build, **transformer.traits(config))


def _build(spec: BackboneSpec, side: int) -> keras.Model:
    config = spec.config
    kind = config["model_type"]
    pictures = keras.Input((side, side, 3))
    tokens = transformer.embed(pictures, config, len(PREFIX_TOKENS[kind]))
    options = transformer.block_options(config)
    outputs = transformer.encode(tokens, config["num_hidden_layers"], **options)
    model = keras.Model(pictures, outputs, name="trunk")
    if spec.weights.is_random:
        return transformer.start_at_random(model)

    # A classifier's file has the family's name before each tensor's.
    tensors = {k.removeprefix(f"{kind}."): t for k, t in spec.weights.read_tensors().items()}
    prefix = np.concatenate([tensors[f"embeddings.{name}"] for name in PREFIX_TOKENS[kind]], 1)
    own, positions = np.split(tensors["embeddings.position_embeddings"][0], [prefix.shape[1]])
    positions = transformer.resampled(positions, (side // spec.patch_size) ** 2)
    kernel = tensors["embeddings.patch_embeddings.projection.weight"]
    bias = tensors["embeddings.patch_embeddings.projection.bias"]
    model.get_layer("embedding").set_weights([kernel, positions + bias, prefix + own])
    transformer.fill_blocks(model, tensors, "encoder.layer.", BLOCK)
    model.get_layer("norm").set_weights(transformer.weights_of(tensors, "layernorm"))
    return model
