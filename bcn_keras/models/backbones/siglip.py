"""SigLIP 2, as transformers publishes it: a picture tower, and a text tower for class names."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from bcn_keras.common.console import progress
from bcn_keras.layers.transformer_block import ACTIVATIONS
from bcn_keras.models.backbones import transformer
from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.transformer import Tensors, weights_of
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Shape, Tensor

# Its config.json leaves out what is as in the base model.
DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "patch_size": 16,
    "image_size": 224,
}
BLOCK_SUBLAYERS = (
    "layer_norm1",
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.out_proj",
    "layer_norm2",
    "mlp.fc1",
    "mlp.fc2",
)
TEXTS_AT_ONCE = 16


def describe(weights: Weights, config: Config) -> BackboneSpec:
    """Returns the spec of a SigLIP, which can embed texts if its config has a text tower."""
    vision = DEFAULTS | config.get("vision_config", config)
    embed_texts = _embed_texts if "text_config" in config else None
    config = config | {"vision_config": vision}
    return BackboneSpec(
        weights, config, _build_trunk, embed_texts=embed_texts, **transformer.spec_fields(vision)
    )


def _build_trunk(spec: BackboneSpec, side: int) -> keras.Model:
    config = spec.config["vision_config"]
    pictures = keras.Input((side, side, 3))
    tokens = transformer.embed(pictures, config, prefix_length=0)
    options = transformer.block_options(config)
    last, earlier = transformer.encode(tokens, config["num_hidden_layers"], **options)
    model = keras.Model(pictures, [last, earlier, _attention_pooling(last, config)], name="trunk")
    if spec.weights.is_random:
        return transformer.start_at_random(model)

    tensors = spec.weights.read_tensors("vision_model.")
    if not tensors:  # A picture tower that was saved alone may have no prefix.
        tensors = spec.weights.read_tensors()
    positions = tensors["embeddings.position_embedding.weight"]
    positions = transformer.resample_positions(positions, tokens.shape[1])
    kernel = tensors["embeddings.patch_embedding.weight"]
    bias = tensors["embeddings.patch_embedding.bias"]
    model.get_layer("embedding").set_weights([kernel, positions + bias])
    transformer.fill_blocks(model, tensors, "encoder.layers.", BLOCK_SUBLAYERS)
    for name, weights in _top_weights(tensors, config["num_attention_heads"]).items():
        model.get_layer(name).set_weights(weights)
    return model


def _attention_pooling(tokens: Tensor, config: Config) -> Tensor:
    """Pools the tokens to one by attention from a learned query.

    The query is a constant, so it is folded into the keys.
    """
    width, heads = config["hidden_size"], config["num_attention_heads"]
    tokens = layers.Identity(name="watched")(tokens)  # Heat maps find the tokens by this name.
    scores = layers.Dense(heads, use_bias=False, name="pool_scores")(tokens)
    mixed = layers.Dot(axes=1)([layers.Softmax(axis=1)(scores), tokens])
    shape = (heads, width // heads)
    values = layers.EinsumDense("bhw,hwd->bhd", shape, bias_axes="hd", name="pool_value")(mixed)
    x = layers.Dense(width, name="pool_merge")(layers.Flatten()(values))
    hidden = layers.LayerNormalization(epsilon=config["layer_norm_eps"], name="pool_norm")(x)
    hidden = layers.Dense(config["intermediate_size"], name="pool_expand")(hidden)
    hidden = ACTIVATIONS[transformer.ACTIVATIONS[config["hidden_act"]]](hidden)
    return layers.Add()([x, layers.Dense(width, name="pool_contract")(hidden)])


def _top_weights(tensors: Tensors, heads: int) -> dict[str, list[np.ndarray]]:
    """Returns the weights of the layers after the blocks, by the layer's name."""
    width = tensors["head.probe"].size
    query, key, value = tensors["head.attention.in_proj_weight"].reshape(3, heads, -1, width)
    query_bias, _, value_bias = tensors["head.attention.in_proj_bias"].reshape(3, heads, -1)
    probe_query = (query @ tensors["head.probe"].ravel() + query_bias) * (width / heads) ** -0.5
    return {
        "norm": weights_of(tensors, "post_layernorm"),
        "pool_scores": [np.einsum("hd,hdw->wh", probe_query, key)],
        "pool_value": [value.transpose(0, 2, 1), value_bias],
        "pool_merge": weights_of(tensors, "head.attention.out_proj"),
        "pool_norm": weights_of(tensors, "head.layernorm"),
        "pool_expand": weights_of(tensors, "head.mlp.fc1"),
        "pool_contract": weights_of(tensors, "head.mlp.fc2"),
    }


def _embed_texts(spec: BackboneSpec, texts: Sequence[str]) -> np.ndarray:
    """Returns the text tower's vector for each text."""
    import sentencepiece

    weights = spec.weights
    tokenizer = sentencepiece.SentencePieceProcessor(str(weights.require("tokenizer.model")))
    [positions] = weights.read_tensors("text_model.embeddings.position_embedding.").values()
    ids = _tokenize(tokenizer, texts, length=len(positions))
    used_ids, word_rows = np.unique(ids, return_inverse=True)
    words = _read_word_embeddings(weights, used_ids.tolist())

    tower = _build_text_tower(spec, positions.shape)
    head = weights.read_tensors("text_model.head.")
    batches = np.split(word_rows.reshape(ids.shape), range(TEXTS_AT_ONCE, len(ids), TEXTS_AT_ONCE))
    batches = progress("Reading the class names", len(batches), "batches", iterable=batches)
    pooled = [tower.predict_on_batch(words[batch] + positions) for batch in batches]
    return np.concatenate(pooled) @ head["weight"].T + head["bias"]


def _tokenize(tokenizer: Any, texts: Sequence[str], length: int) -> np.ndarray:
    """Returns a row of token ids for each text, in lower case and padded, as in training."""
    ids = np.full((len(texts), length), tokenizer.pad_id())
    for row, text in zip(ids, texts, strict=True):
        pieces = [*tokenizer.encode(text.lower())[: length - 1], tokenizer.eos_id()]
        row[: len(pieces)] = pieces
    return ids


def _read_word_embeddings(weights: Weights, ids: list[int]) -> np.ndarray:
    """Reads only the rows of these token ids, since the whole table is 0.8 GB."""
    with weights.tensors() as file:
        table = file.get_slice("text_model.embeddings.token_embedding.weight")
        return np.concatenate([table[row : row + 1] for row in ids])


def _build_text_tower(spec: BackboneSpec, input_shape: Shape) -> keras.Model:
    """Returns a model from embedded tokens to the output at the last position, with its weights."""
    config = DEFAULTS | spec.config["text_config"]
    tokens = keras.Input(input_shape)
    options = transformer.block_options(config)
    last, _ = transformer.encode(tokens, config["num_hidden_layers"], **options)
    tower = keras.Model(tokens, last[:, -1])
    blocks = spec.weights.read_tensors("text_model.encoder.")
    transformer.fill_blocks(tower, blocks, "layers.", BLOCK_SUBLAYERS)
    norm = spec.weights.read_tensors("text_model.final_layer_norm.")
    tower.get_layer("norm").set_weights([norm["weight"], norm["bias"]])
    return tower
