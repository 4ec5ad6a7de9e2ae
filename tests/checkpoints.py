"""Tiny checkpoints in transformers' format, and what they compute, in NumPy."""

import json

import numpy as np
import safetensors.numpy
import scipy.special

WIDTH, HEADS, PATCH, SIDE, DEPTH, HIDDEN, TEXT_LENGTH = 16, 2, 8, 32, 2, 24, 12
SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": DEPTH}
SIZES |= {"intermediate_size": HIDDEN, "patch_size": PATCH, "image_size": SIDE}
VIT = ["layernorm_before", *(f"attention.attention.{x}" for x in ("query", "key", "value"))]
VIT += ["attention.output.dense", "layernorm_after", "intermediate.dense", "output.dense"]
SIGLIP = ["layer_norm1", *(f"self_attn.{x}_proj" for x in ("q", "k", "v", "out"))]
SIGLIP += ["layer_norm2", "mlp.fc1", "mlp.fc2"]
NORM, SQUARE, KERNEL = (WIDTH,), (WIDTH, WIDTH), (WIDTH, 3, PATCH, PATCH)
BLOCK = [NORM, *[SQUARE] * 4, NORM, (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
PATCHES = (SIDE // PATCH) ** 2


def _blocks(prefix, names):
    return {
        f"{prefix}{i}.{name}": shape
        for i in range(DEPTH)
        for name, shape in zip(names, BLOCK, strict=True)
    }


def _save(folder, config, layers, others):
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in layers.items():
        spread = 0.1 if shape == NORM else np.prod(shape[1:]) ** -0.5
        tensors[f"{name}.weight"] = rng.normal(shape == NORM, spread, shape)
        tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    tensors |= {name: rng.normal(0, 0.3, shape) for name, shape in others.items()}
    tensors = {name: tensor.astype("f") for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(scaling))
    return str(folder)


def save_vit(folder, kind="vit"):
    tokens = ["cls_token", *["distillation_token"] * (kind == "deit")]
    layers = {"embeddings.patch_embeddings.projection": KERNEL, "layernorm": NORM}
    others = {f"embeddings.{name}": (1, 1, WIDTH) for name in tokens}
    others["embeddings.position_embeddings"] = (1, PATCHES + len(tokens), WIDTH)
    layers |= _blocks("encoder.layer.", VIT)
    return _save(folder, {"model_type": kind} | SIZES, layers, others)


def save_siglip(folder):
    import sentencepiece

    words = ["a photo of a red green blue thing.", "the quick brown fox jumps over lazy dogs"]
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": 32, "pad_id": 3, "minloglevel": 2, "model_type": "char"}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(words), model_writer=file, **options
        )
    picture = {"embeddings.patch_embedding": KERNEL, "post_layernorm": NORM, "head.layernorm": NORM}
    picture |= {
        "head.attention.out_proj": SQUARE,
        "head.mlp.fc1": BLOCK[-2],
        "head.mlp.fc2": BLOCK[-1],
    }
    towers = {"vision": picture, "text": {"final_layer_norm": NORM, "head": SQUARE}}
    layers = {
        f"{tower}_model.{name}": shape
        for tower, own in towers.items()
        for name, shape in (own | _blocks("encoder.layers.", SIGLIP)).items()
    }
    others = {
        "vision_model.embeddings.position_embedding.weight": (PATCHES, WIDTH),
        "vision_model.head.probe": (1, 1, WIDTH),
        "vision_model.head.attention.in_proj_weight": (3 * WIDTH, WIDTH),
        "vision_model.head.attention.in_proj_bias": (3 * WIDTH,),
        "text_model.embeddings.position_embedding.weight": (TEXT_LENGTH, WIDTH),
        "text_model.embeddings.token_embedding.weight": (32, WIDTH),
    }
    config = {"model_type": "siglip", "vision_config": SIZES, "text_config": SIZES}
    return _save(folder, config, layers, others)


class Reference:
    """One picture or text at a time, straight from the papers' formulas."""

    def __init__(self, folder, prefix=""):
        tensors = safetensors.numpy.load_file(f"{folder}/model.safetensors")
        self.tensors = {k.removeprefix(prefix): t for k, t in tensors.items()}

    def layer(self, name, x):
        weight, bias = self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]
        if weight.ndim == 1:
            return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * weight + bias
        return x @ weight.reshape(len(weight), -1).T + bias

    def patches(self, name, pixels):
        grid = (pixels / 127.5 - 1).reshape(SIDE // PATCH, PATCH, -1, PATCH, 3)
        return self.layer(name, grid.transpose(0, 2, 4, 1, 3).reshape(PATCHES, -1))

    def blocks(self, x, prefix, names, gelu):
        for i in range(DEPTH):
            norm, *qkv, merge, mlp_norm, expand, contract = (f"{prefix}{i}.{n}" for n in names)
            x = x + self.layer(merge, attend(*(self.layer(n, self.layer(norm, x)) for n in qkv)))
            x = x + self.layer(contract, gelu(self.layer(expand, self.layer(mlp_norm, x))))
        return x

    def vit_token(self, pixels):
        names = ["embeddings.cls_token", "embeddings.distillation_token"]
        prefix = [self.tensors[name][0] for name in names if name in self.tensors]
        x = np.concatenate(
            [*prefix, self.patches("embeddings.patch_embeddings.projection", pixels)]
        )
        x = x + self.tensors["embeddings.position_embeddings"][0]
        x = self.blocks(x, "encoder.layer.", VIT, lambda h: h * scipy.special.ndtr(h))
        return self.layer("layernorm", x)[0]

    def _siglip(self, x, norm):
        x = x + self.tensors["embeddings.position_embedding.weight"]
        return self.layer(norm, self.blocks(x, "encoder.layers.", SIGLIP, gelu_tanh))

    def siglip_token(self, pixels):
        x = self._siglip(self.patches("embeddings.patch_embedding", pixels), "post_layernorm")
        weights, biases = (
            np.split(self.tensors[f"head.attention.in_proj_{n}"], 3) for n in ("weight", "bias")
        )
        inputs = (self.tensors["head.probe"][0], x, x)
        qkv = (each @ w.T + b for each, w, b in zip(inputs, weights, biases, strict=True))
        x = self.layer("head.attention.out_proj", attend(*qkv))
        hidden = gelu_tanh(self.layer("head.mlp.fc1", self.layer("head.layernorm", x)))
        return (x + self.layer("head.mlp.fc2", hidden))[0]

    def siglip_text(self, ids):
        x = self._siglip(self.tensors["embeddings.token_embedding.weight"][ids], "final_layer_norm")
        return self.layer("head", x[-1])


def attend(*qkv):
    heads = zip(*(np.split(x, HEADS, axis=1) for x in qkv), strict=True)
    return np.hstack(
        [scipy.special.softmax(q @ k.T / q.shape[1] ** 0.5, 1) @ v for q, k, v in heads]
    )


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
