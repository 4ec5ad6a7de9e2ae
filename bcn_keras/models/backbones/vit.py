"""ViT and DeiT, as transformers publishes them."""

import keras
import numpy as np

from bcn_keras.models.backbones import transformer
from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.weights import Weights

DEFAULTS = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "patch_size": 16, "image_size": 224}
PREFIX_TOKENS = {"vit": ["cls_token"], "deit": ["cls_token", "distillation_token"]}
BLOCK_SUBLAYERS = (
    "layernorm_before",
    "attention.attention.query",
    "attention.attention.key",
    "attention.attention.value",
    "attention.output.dense",
    "layernorm_after",
    "intermediate.dense",
    "output.dense",
)


def describe(weights: Weights, config: Config) -> BackboneSpec:
    """Returns the spec of a ViT or a DeiT, from a config of transformers."""
    config = DEFAULTS | config
    return BackboneSpec(weights, config, _build_trunk, **transformer.spec_fields(config))


def _build_trunk(spec: BackboneSpec, side: int) -> keras.Model:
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
    tensors = {
        name.removeprefix(f"{kind}."): tensor
        for name, tensor in spec.weights.read_tensors().items()
    }
    prefix = np.concatenate([tensors[f"embeddings.{name}"] for name in PREFIX_TOKENS[kind]], 1)
    all_positions = tensors["embeddings.position_embeddings"][0]
    prefix_positions, positions = np.split(all_positions, [prefix.shape[1]])
    positions = transformer.resample_positions(positions, (side // spec.patch_size) ** 2)
    kernel = tensors["embeddings.patch_embeddings.projection.weight"]
    bias = tensors["embeddings.patch_embeddings.projection.bias"]
    model.get_layer("embedding").set_weights([kernel, positions + bias, prefix + prefix_positions])
    transformer.fill_blocks(model, tensors, "encoder.layer.", BLOCK_SUBLAYERS)
    model.get_layer("norm").set_weights(transformer.weights_of(tensors, "layernorm"))
    return model
