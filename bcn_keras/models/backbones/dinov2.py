"""DINOv2 on this package's own layers, with the weights that KerasHub loads.

These layers run a third faster on a CPU. KerasHub's also resample the position embedding whenever
a model is saved or loaded, so a fine-tuned model would not reload as it was.
"""

import keras
import numpy as np

from bcn_keras.models.backbones import hub, transformer
from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.weights import Weights

SIDES = (224, 280)


def describe(weights: Weights, config: Config) -> BackboneSpec:
    """Returns the spec of a DINOv2, from a config of transformers or of KerasHub."""
    settings = config.get("config", config)  # KerasHub's presets nest them, under other names.
    renamed = {
        "hidden_size": settings.get("hidden_dim"),
        "num_hidden_layers": settings.get("num_layers"),
    }
    fields = transformer.spec_fields(renamed | settings, SIDES)
    return BackboneSpec(weights, config, _build_trunk, **fields)


def _build_trunk(spec: BackboneSpec, side: int) -> keras.Model:
    source = hub.load(spec, side)
    pictures = keras.Input((side, side, 3))
    block_weights = [_block_weights(layer) for layer in source.encoder.layers]
    contract_kernel = block_weights[0][-3]  # Only its bias and the layer scale follow it.
    sizes = {"hidden_size": source.hidden_dim, "patch_size": source.patch_size}
    tokens = transformer.embed(pictures, sizes, prefix_length=1 + source.num_register_tokens)
    outputs = transformer.encode(
        tokens,
        depth=len(block_weights),
        hidden_dim=len(contract_kernel),
        num_heads=source.num_heads,
        gated=source.use_swiglu_ffn,
    )
    model = keras.Model(pictures, outputs, name="trunk")

    model.get_layer("embedding").set_weights(_embedding_weights(source.embeddings))
    for number, values in enumerate(block_weights):
        block = model.get_layer(f"block_{number}")
        pairs = zip(values, block.weights, strict=True)
        block.set_weights([value.reshape(weight.shape) for value, weight in pairs])
    model.get_layer("norm").set_weights(source.layernorm.get_weights())
    return model


def _embedding_weights(embeddings: keras.Layer) -> list[np.ndarray]:
    """Returns the weights of KerasHub's embedding as those of a `PatchEmbedding`."""
    kernel, bias = embeddings.patch_embeddings.projection.get_weights()
    class_position, positions = np.split(embeddings.position_embeddings.numpy()[0], [1])
    prefix = [embeddings.cls_token.numpy() + class_position]
    if embeddings.num_register_tokens:
        prefix.append(embeddings.register_tokens.numpy())
    positions = transformer.resample_positions(
        positions, embeddings.interpolated_num_patches, embeddings.antialias_in_interpolation
    )
    return [kernel, positions + bias, np.concatenate(prefix, axis=1)]


def _block_weights(layer: keras.Layer) -> list[np.ndarray]:
    """Returns the weights of KerasHub's block, in the order of `TransformerBlock.weights`."""
    attention = layer.attention.attention
    parts = (
        layer.norm1,
        attention.query_dense,
        attention.key_dense,
        attention.value_dense,
        attention.output_dense,
        layer.layer_scale1,
        layer.norm2,
        layer.mlp,
        layer.layer_scale2,
    )
    return [weight for part in parts for weight in part.get_weights()]
