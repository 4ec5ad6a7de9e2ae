import dataclasses
import json

import keras
import keras_hub
import numpy as np
import pytest
import safetensors.numpy
from sklearn.neighbors import NearestCentroid

import bcn_keras
from bcn_keras.common.errors import UserError
from bcn_keras.models.backbones import build_backbone, describe, hub
from bcn_keras.models.backbones.timm import WEIGHT_NAMES as TIMM_NAMES
from bcn_keras.models.backbones.transformer import resample_positions
from bcn_keras.models.graphs import for_inference, for_training
from tests.helpers import normal, python

MEAN, STD = 255 * np.float32([0.485, 0.456, 0.406]), 255 * np.float32([0.229, 0.224, 0.225])


def build(backbone, size=32, weights=None, mirror=False):
    return build_backbone(describe(backbone, weights), size, mirror)


def pixels(size=32):
    return np.random.default_rng(0).uniform(0, 255, (2, size, size, 3)).astype("f")


def randomized(model):
    for seed, weight in enumerate(model.weights):
        value = normal(*weight.shape, seed=seed)
        weight.assign(1 + abs(value) if "variance" in weight.name else 0.2 * value)
    return model


@pytest.mark.parametrize(
    ("name", "handle", "size", "shape"),
    [
        ("resnet18", "hf://timm/resnet18.a1_in1k", 64, (2, 2, 512)),
        ("dinov2_small", "hf://facebook/dinov2-small", 56, (4, 4, 384)),
    ],
)
def test_pretrained_features_are_kerashubs(name, handle, size, shape):
    reference = keras_hub.models.Backbone.from_preset(handle, image_shape=(size, size, 3))
    x = (pixels(size) - MEAN) / STD
    features = for_inference(build(name, size))(pixels(size))
    if "token" in features:
        # KerasHub resizes the positions with TensorFlow's kernel. `test_families.py` tests ours.
        own, patches = np.split(reference.embeddings.position_embeddings.numpy()[0], [1])
        positions = np.concatenate([own, resample_positions(patches, 16)])
        reference.embeddings.interpolated_position_embeddings.assign(positions[None])
        tokens = reference({"images": x}).numpy()
        np.testing.assert_allclose(features["token"], tokens[:, 0], atol=2e-4)
        expected = tokens[:, 1:].reshape(2, *shape)
    else:
        expected = reference(x).numpy()
    np.testing.assert_allclose(features["map"], expected, atol=2e-4)
    np.testing.assert_allclose(features["mean"], expected.mean(axis=(1, 2)), atol=2e-4)


def test_registers_and_swiglu(tmp_path):
    reference = keras_hub.models.DINOV2Backbone(
        8, 2, 16, 2, 24, num_register_tokens=4, use_swiglu_ffn=True,
        image_shape=(32, 32, 3), position_embedding_shape=(32, 32, 3),
    )  # fmt: skip
    randomized(reference).save_to_preset(str(tmp_path))
    reference = keras_hub.models.Backbone.from_preset(str(tmp_path))
    tokens = reference({"images": (pixels() - MEAN) / STD}).numpy()
    features = build(str(tmp_path))(pixels())
    np.testing.assert_allclose(features["token"], tokens[:, 0], atol=1e-4)
    np.testing.assert_allclose(features["map"], tokens[:, 5:].reshape(2, 4, 4, 16), atol=1e-4)

    early = reference.encoder.layers[0](reference.embeddings((pixels() - MEAN) / STD)).numpy()
    early = (early - early.mean(-1, keepdims=True)) / early.std(-1, keepdims=True)
    np.testing.assert_allclose(
        features["earlier_map"], early[:, 5:].reshape(2, 4, 4, 16), atol=1e-4
    )


def test_timms_vgg_loads_from_a_folder_with_its_normalisation_and_dense_layers(tmp_path):
    widths = [3, 64, 64, 0, 128, 128, 0, *[256] * 3, 0, *[512] * 3, 0, *[512] * 3]
    tensors, position, previous = {}, 0, 3
    for width in widths[1:]:
        if width:
            tensors[f"features.{position}.weight"] = np.zeros((width, previous, 3, 3), "f")
            tensors[f"features.{position}.bias"] = np.full(width, position, "f")
        position, previous = position + (2 if width else 1), width or previous
    tensors["pre_logits.fc1.weight"] = normal(8, 512, 7, 7)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    config = {"architecture": "vgg16", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    backbone = build("vgg16", weights=str(tmp_path))
    np.testing.assert_array_equal(backbone(pixels())["map"], np.full((2, 2, 2, 512), 28))  # relu5_3
    np.testing.assert_allclose(
        backbone.get_layer("normalize")(pixels()), pixels() / 127.5 - 1, atol=1e-6
    )
    [kernel] = hub.vgg_dense_weights(describe("vgg16", str(tmp_path / "model.safetensors")))
    assert kernel[1, 2, 3, 4] == tensors["pre_logits.fc1.weight"][4, 3, 1, 2]
    with pytest.raises(UserError, match="does not fit"):
        build("vgg19", weights=str(tmp_path))


def test_resnext_loads_timms_names(tmp_path):
    source = build("resnext50", weights="none")
    assert source.count_params() == 22_979_904 + 68_224  # timm's, and the BatchNorm averages.
    tensors = {
        f"{layer.name}.{TIMM_NAMES[w.name]}": w.numpy().transpose(3, 2, 0, 1).copy()
        if w.ndim == 4
        else w.numpy()
        for layer in source.get_layer("trunk").layers
        for w in layer.weights
    }
    safetensors.numpy.save_file(tensors, tmp_path / "w.safetensors")
    loaded = build("resnext50", weights=str(tmp_path / "w.safetensors"))
    for actual, expected in zip(loaded.get_weights(), source.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_a_bare_file_loads_only_into_its_own_architecture():
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    assert build("resnet18", weights=file).count_params() == 11_186_112
    with pytest.raises(UserError, match="--weights=PATH"):
        build("resnet34", weights=file)


@pytest.mark.parametrize(("name", "side"), [("resnet18", 1), ("vgg16", 2)])
def test_kerascv_backbones_store_as_plain_graphs(tmp_path, name, side):
    pytest.importorskip("keras_cv")
    backbone = build(f"keras_cv:{name}", weights="none")
    assert backbone.output["map"].shape == (None, side, side, 512)
    assert "keras_cv" not in json.dumps(keras.saving.serialize_keras_object(backbone))

    backbone.get_layer("trunk").save_weights(tmp_path / "own.weights.h5")
    loaded = build(f"keras_cv:{name}", weights=str(tmp_path / "own.weights.h5"))
    np.testing.assert_array_equal(loaded(pixels())["map"], backbone(pixels())["map"])


@pytest.mark.parametrize("name", ["resnet18", "resnext50", "dinov2_small", "keras_cv:resnet18"])
@pytest.mark.parametrize("file", ["gone.safetensors", "junk.safetensors", "torch.pth"])
def test_weights_that_cannot_be_had_never_become_random_ones(tmp_path, name, file):
    if file != "gone.safetensors":
        (tmp_path / file).write_bytes(b"junk")
    with pytest.raises(UserError, match=r"--weights=PATH.*--weights=none"):
        build(name, 28, weights=str(tmp_path / file))


def test_without_the_hub_the_error_says_how_to_supply_weights(photos, tmp_path):
    arguments = ["-m", "bcn_keras.train", f"--data={photos}", f"--workdir={tmp_path}/run"]
    result = python(*arguments, check=False, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert result.returncode == 1
    assert "--weights=PATH" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


def test_a_mirroring_backbone_gives_both_views(tiny_dinov2):
    single, both = build(tiny_dinov2), build(tiny_dinov2, mirror=True)(pixels())
    views = [single(pixels()), single(pixels()[:, :, ::-1])]
    np.testing.assert_allclose(both["map"], np.concatenate([v["map"] for v in views], 2), atol=1e-5)
    np.testing.assert_allclose(both["token"], np.mean([v["token"] for v in views], 0), atol=1e-5)


def test_the_faster_graphs_compute_the_same(tiny_resnet):
    backbone = randomized(build(tiny_resnet, mirror=True))
    folded = for_inference(backbone)
    assert not any(isinstance(x, keras.layers.BatchNormalization) for x in folded._flatten_layers())
    assert folded.count_params() < backbone.count_params()
    np.testing.assert_allclose(folded(pixels())["map"], backbone(pixels())["map"], atol=1e-4)

    start, outcomes = backbone.get_weights(), []
    for model in (backbone, for_training(backbone)):
        backbone.set_weights(start)
        outcomes.append([model(pixels(), training=True)["map"], *backbone.get_weights()])
    for stock, fused in zip(*outcomes, strict=True):
        # The fused op's running variance is the unbiased one, as PyTorch's is.
        np.testing.assert_allclose(fused, stock, rtol=0.01, atol=1e-4)


def test_the_middle_blocks_are_means_of_standardised_tokens(tiny_dinov2):
    backbone = build(tiny_dinov2)
    trunk = backbone.get_layer("trunk")
    inner = keras.Model(trunk.input, [trunk.get_layer(f"block_{i}").output for i in (0, 1)])
    tokens = np.stack(inner(backbone.get_layer("normalize")(pixels())), axis=2)
    expected = (tokens - tokens.mean(-1, keepdims=True)) / tokens.std(-1, keepdims=True)
    blocks = backbone(pixels())["blocks"]
    np.testing.assert_allclose(blocks, expected.mean(axis=1).reshape(2, 32), atol=1e-3)


def test_mobilenet_has_timms_weights_and_tells_real_birds_apart(birds):
    backbone = build("mobilenet_v3", 160)
    assert backbone.count_params() == 2_971_952 + 24_400  # timm's, and the BatchNorm averages.

    def seen(split):
        batches = bcn_keras.load_dataset(birds, split, 160, 30, augmentation="none")
        photos, labels = next(iter(batches))
        return for_inference(backbone)(photos)["mean"].numpy(), labels.numpy()

    assert NearestCentroid().fit(*seen("train")).score(*seen("test")) > 0.7


def test_a_copy_of_our_own_download_needs_no_config(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(1_500_800_904)  # SigLIP 2's size. The file stays sparse.
    spec, preset = describe(str(tmp_path)), describe("siglip2_base")
    assert spec == dataclasses.replace(preset, weights=spec.weights)
    assert spec.weights.source == str(tmp_path)
