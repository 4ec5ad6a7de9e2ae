"""SigLIP 2, as transformers publishes it: a picture tower, and a text tower for class names."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from bcn_keras.common.console import progress
from bcn_keras.layers.transformer_block import ACTIVATIONS
from bcn_keras.models.backbones import transformer
from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.transformer import Tensors, weights_of
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Tensor

# Its config.json leaves out what is as in the base model.
DEFAULTS = {
    **{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12},
    **{"num_attention_heads": 12, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
    **{"patch_size": 16, "image_size": 224},
}
BLOCK = (
    "layer_norm1",
    *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")),
    *("layer_norm2", "mlp.fc1", "mlp.fc2"),
)
TEXTS_AT_ONCE = 16


def describe(weights: Weights, config: Config) -> BackboneSpec:
    vision = DEFAULTS | config.get("vision_config", config)
    embed_texts = _embed_texts if "text_config" in config else None
    config = config | {"vision_config": vision}
    return BackboneSpec(
        weights, config, _build, embed_texts=embed_texts, **transformer.traits(vision)
    )


def _build(spec: BackboneSpec, side: int) -> keras.Model:
    config, pictures = spec.config["vision_config"], keras.Input((side, side, 3))
    tokens = transformer.embed(pictures, config, prefix_length=0)
    options = transformer.block_options(config)
    last, earlier = transformer.encode(tokens, config["num_hidden_layers"], **options)
    model = keras.Model(pictures, [last, earlier, _pooled(last, config)], name="trunk")
    if spec.weights.is_random:
        return transformer.start_at_random(model)

    tensors = spec.weights.read_tensors("vision_model.") or spec.weights.read_tensors()
    positions = tensors["embeddings.position_embedding.weight"]
    positions = transformer.resampled(positions, tokens.shape[1])
    kernel, bias = (tensors[f"embeddings.patch_embedding.{x}"] for x in ("weight", "bias"))
    model.get_layer("embedding").set_weights([kernel, positions + bias])
    transformer.fill_blocks(model, tensors, "encoder.layers.", BLOCK)
    for name, weights in _top_weights(tensors, config["num_attention_heads"]).items():
        model.get_layer(name).set_weights(weights)
    return model


def _pooled(tokens: Tensor, config: Config) -> Tensor:
    """Attention from one learned query. It is a constant, so it is folded into the keys."""
    width, heads = config["hidden_size"], config["num_attention_heads"]
    tokens = layers.Identity(name="watched")(tokens)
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
    """Those of the layers after the blocks, by name."""
    width = tensors["head.probe"].size
    query, key, value = tensors["head.attention.in_proj_weight"].reshape(3, heads, -1, width)
    query_bias, _, value_bias = tensors["head.attention.in_proj_bias"].reshape(3, heads, -1)
    asked = (query @ tensors["head.probe"].ravel() + query_bias) * (width / heads) ** -0.5
    return {
        "norm": weights_of(tensors, "post_layernorm"),
        "pool_scores": [np.einsum("hd,hdw->wh", asked, key)],
        "pool_value": [value.transpose(0, 2, 1), value_bias],
        "pool_merge": weights_of(tensors, "head.attention.out_proj"),
        "pool_norm": weights_of(tensors, "head.layernorm"),
        "pool_expand": weights_of(tensors, "head.mlp.fc1"),
        "pool_contract": weights_of(tensors, "head.mlp.fc2"),
    }


def _embed_texts(spec: BackboneSpec, texts: Sequence[str]) -> np.ndarray:
    import sentencepiece

    tokenizer = sentencepiece.SentencePieceProcessor(str(spec.weights.require("tokenizer.model")))
    config, read = DEFAULTS | spec.config["text_config"], spec.weights.read_tensors
    [positions] = read("text_model.embeddings.position_embedding.").values()
    # It was trained on lower case, padded to its full length, and reads the last position.
    ids = np.full((len(texts), len(positions)), tokenizer.pad_id())
    for row, text in zip(ids, texts, strict=True):
        pieces = [*tokenizer.encode(text.lower())[: len(row) - 1], tokenizer.eos_id()]
        row[: len(pieces)] = pieces
    used, places = np.unique(ids, return_inverse=True)
    with spec.weights.tensors() as file:  # The whole table is 0.8 GB.
        table = file.get_slice("text_model.embeddings.token_embedding.weight")
        words = np.concatenate([table[i : i + 1] for i in used.tolist()])

    tokens = keras.Input(positions.shape)
    options = transformer.block_options(config)
    last, _ = transformer.encode(tokens, config["num_hidden_layers"], **options)
    tower = keras.Model(tokens, last[:, -1])
    transformer.fill_blocks(tower, read("text_model.encoder."), "layers.", BLOCK)
    norm = read("text_model.final_layer_norm.")
    head = read("text_model.head.")
    tower.get_layer("norm").set_weights([norm["weight"], norm["bias"]])
    batches = np.split(places.reshape(ids.shape), range(TEXTS_AT_ONCE, len(ids), TEXTS_AT_ONCE))
    batches = progress("Reading the class names", len(batches), "batches", iterable=batches)
    pooled = [tower.predict_on_batch(words[batch] + positions) for batch in batches]
    return np.concatenate(pooled) @ head["weight"].T + head["bias"]
