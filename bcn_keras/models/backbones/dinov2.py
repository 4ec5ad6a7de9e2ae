"""DINOv2 as KerasHub loaded it, on this package's own layers.

They run a third faster on a CPU. KerasHub's also resample the position embedding whenever a model
is saved or loaded, so a fine-tuned model would not reload as it was.
"""

import keras
import numpy as np

from bcn_keras.errors import UserError
from bcn_keras.layers.patch_embedding import PatchEmbedding
from bcn_keras.layers.transformer_block import TransformerBlock


def rebuilt(source: keras.Model) -> keras.Model:
    """It gives the final tokens, and those of an early block, each brought to one size."""
    side, patch = source.image_shape[0], source.patch_size
    if side % patch:
        raise UserError(
            f"--image_size={side} does not divide into DINOv2's patches of {patch} pixels. "
            f"Use {side // patch * patch} or {(side // patch + 1) * patch}."
        )
    pictures = keras.Input(source.image_shape)
    prefix_length = 1 + source.num_register_tokens
    embedding = PatchEmbedding(source.hidden_dim, patch, prefix_length, name="embedding")
    tokens = embedding(pictures)
    embedding.set_weights(_embedding_weights(source.embeddings))

    for number, layer in enumerate(source.encoder.layers):
        weights = _block_weights(layer)
        hidden_dim = weights[-3].shape[0]
        block = TransformerBlock(
            source.num_heads, hidden_dim, source.use_swiglu_ffn, name=f"block_{number}"
        )
        tokens = block(tokens)
        block.set_weights([w.reshape(v.shape) for w, v in zip(weights, block.weights, strict=True)])
        if number == (source.num_layers - 1) // 4:
            plain = {"center": False, "scale": False, "epsilon": 1e-6}
            earlier = keras.layers.LayerNormalization(**plain, name="earlier_norm")(tokens)

    norm = keras.layers.LayerNormalization(epsilon=1e-6, name="norm")
    tokens = norm(tokens)
    norm.set_weights(source.layernorm.get_weights())
    return keras.Model(pictures, [tokens, earlier], name="trunk")


def _embedding_weights(embeddings: keras.Layer) -> list[np.ndarray]:
    kernel, bias = embeddings.patch_embeddings.projection.get_weights()
    positions = embeddings.interpolated_position_embeddings.numpy()
    prefix = [embeddings.cls_token.numpy() + positions[:, :1]]
    if embeddings.num_register_tokens:
        prefix.append(embeddings.register_tokens.numpy())
    return [kernel, positions[0, 1:] + bias, np.concatenate(prefix, axis=1)]


def _block_weights(layer: keras.Layer) -> list[np.ndarray]:
    """In the order of `TransformerBlock.weights`."""
    attention = layer.attention.attention
    parts = (
        *(layer.norm1, attention.query_dense, attention.key_dense, attention.value_dense),
        *(attention.output_dense, layer.layer_scale1, layer.norm2, layer.mlp, layer.layer_scale2),
    )
    return [weight for part in parts for weight in part.get_weights()]
