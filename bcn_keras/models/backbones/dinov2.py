"""DINOv2 as KerasHub loaded it, on this package's own layers.

They run a third faster on a CPU. KerasHub's also resample the position embedding whenever a model
is saved or loaded, so a fine-tuned model would not reload as it was.
"""

import keras
import numpy as np

from bcn_keras.models.backbones import hub, transformer
from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.weights import Weights

SIDES = (224, 280)


def describe(weights: Weights, config: Config) -> BackboneSpec:
    own = config.get("config", config)  # KerasHub's presets nest it, under names of their own.
    own = {"hidden_size": own.get("hidden_dim"), "num_hidden_layers": own.get("num_layers")} | own
    return BackboneSpec(weights, config, _build, **transformer.traits(own, *SIDES))


def _build(spec: BackboneSpec, side: int) -> keras.Model:
    source, pictures = hub.load(spec, side), keras.Input((side, side, 3))
    blocks = [_block_weights(layer) for layer in source.encoder.layers]
    sizes = {"hidden_size": source.hidden_dim, "patch_size": source.patch_size}
    tokens = transformer.embed(pictures, sizes, 1 + source.num_register_tokens)
    options = {"num_heads": source.num_heads, "gated": source.use_swiglu_ffn}
    outputs = transformer.encode(tokens, len(blocks), hidden_dim=len(blocks[0][-3]), **options)
    model = keras.Model(pictures, outputs, name="trunk")

    model.get_layer("embedding").set_weights(_embedding_weights(source.embeddings))
    for number, weights in enumerate(blocks):
        block = model.get_layer(f"block_{number}")
        block.set_weights([w.reshape(v.shape) for w, v in zip(weights, block.weights, strict=True)])
    model.get_layer("norm").set_weights(source.layernorm.get_weights())
    return model


def _embedding_weights(embeddings: keras.Layer) -> list[np.ndarray]:
    kernel, bias = embeddings.patch_embeddings.projection.get_weights()
    own, positions = np.split(embeddings.position_embeddings.numpy()[0], [1])
    count, antialias = embeddings.interpolated_num_patches, embeddings.antialias_in_interpolation
    prefix = [embeddings.cls_token.numpy() + own]
    if embeddings.num_register_tokens:
        prefix.append(embeddings.register_tokens.numpy())
    positions = transformer.resampled(positions, count, antialias)
    return [kernel, positions + bias, np.concatenate(prefix, axis=1)]


def _block_weights(layer: keras.Layer) -> list[np.ndarray]:
    """In the order of `TransformerBlock.weights`."""
    attention = layer.attention.attention
    parts = (
        *(layer.norm1, attention.query_dense, attention.key_dense, attention.value_dense),
        *(attention.output_dense, layer.layer_scale1, layer.norm2, layer.mlp, layer.layer_scale2),
    )
    return [weight for part in parts for weight in part.get_weights()]
