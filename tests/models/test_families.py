"""A backbone works all the way, or is refused before any work."""

import errno
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import keras_hub
import numpy as np
import pytest
import sentencepiece
import tensorflow as tf
from huggingface_hub import errors

import bcn_keras
from bcn_keras.common.errors import UserError
from bcn_keras.models.backbones import describe
from bcn_keras.models.backbones.transformer import resample_positions
from tests import checkpoints
from tests.checkpoints import Reference
from tests.helpers import normal

PIXELS = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("f")


def save_efficientnet(folder):
    stacks = {"kernel_sizes": 3, "num_repeats": 1, "input_filters": 16, "output_filters": 16}
    stacks |= {"expansion_ratios": 2, "squeeze_and_excite_ratios": 0.25, "strides": 2}
    options = {f"stackwise_{name}": [value] * 2 for name, value in stacks.items()}
    model = keras_hub.models.EfficientNetBackbone(
        **options,
        stackwise_block_types=["v1"] * 2,
        width_coefficient=1.0,
        depth_coefficient=1.0,
    )
    model.save_to_preset(str(folder))
    return str(folder)


SAVERS = {
    "vit": checkpoints.save_vit,
    "deit": lambda folder: checkpoints.save_vit(folder, "deit"),
    "siglip": checkpoints.save_siglip,
    "efficientnet": save_efficientnet,
}


@pytest.mark.parametrize("family", ["vit", "deit", "siglip"])
def test_transformers_files_give_the_formulas_token(tmp_path, family):
    reference = Reference(SAVERS[family](tmp_path), "vision_model.")
    formula = reference.siglip_token if family == "siglip" else reference.vit_token
    tokens = bcn_keras.load_backbone(tmp_path)(PIXELS)["token"]
    np.testing.assert_allclose(tokens, list(map(formula, PIXELS)), atol=1e-4)


def test_siglip_reads_lower_case_text_padded_to_its_length(tiny_siglip):
    ids = sentencepiece.SentencePieceProcessor(f"{tiny_siglip}/tokenizer.model").encode("red")
    expected = Reference(tiny_siglip, "text_model.").siglip_text([*ids, 2, *[3] * 7])
    spec = describe(tiny_siglip)
    np.testing.assert_allclose(spec.embed_texts(spec, ["RED"]), [expected], atol=1e-4)


@pytest.mark.parametrize("family", SAVERS)
def test_it_trains_reopens_explains_and_exports(train, photos, tmp_path, family):
    (tmp_path / "weights").mkdir()
    flags = {"backbone": SAVERS[family](tmp_path / "weights"), "head": "fused", "l2": 0.1}
    run, picture = bcn_keras.open_run(train(tmp_path / "run", **flags)), photos / "test/red/0.jpg"
    [answer] = run.predict(picture)
    assert answer.label == "red"
    assert len(run.explain(picture, output=tmp_path / "maps")) == 1
    served = tf.saved_model.load(run.export()).signatures["serving_default"]
    scores = served(image_bytes=tf.constant([picture.read_bytes()]))["scores"]
    np.testing.assert_allclose(scores[0], answer.scores, atol=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "convnext", "depths": [1, 1], "hidden_sizes": [8, 16]},
        {"architecture": "convnext_atto"},
        {"model_type": "swin", "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2]}
        | {"image_size": 32, "patch_size": 4, "window_size": 2},
    ],
    ids=["convnext", "timm_convnext", "swin"],
)
def test_a_family_that_cannot_be_stored_is_refused_at_once(train, tmp_path, empty_cache, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="cannot be used as a backbone"):
        train(tmp_path / "run", backbone=str(tmp_path))
    assert not (tmp_path / "run").exists()
    assert not empty_cache.exists()


def test_unknown_preprocessing_is_named(tmp_path, caplog):
    Path(checkpoints.save_vit(tmp_path), "preprocessor_config.json").unlink()
    bcn_keras.load_backbone(tmp_path)
    assert "does not say how to normalise" in caplog.text


@pytest.mark.parametrize(
    ("file", "settings", "expected"),
    [
        ("notes.json", {}, lambda x: (x / 255 - 0.5) / 0.5),
        (
            "processor_config.json",
            {"image_processor": {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.4}},
            lambda x: (x / 255 - [0.1, 0.2, 0.3]) / 0.4,
        ),
        ("processor_config.json", {"image_processor": {"do_normalize": False}}, lambda x: x / 255),
        (
            "preprocessor_config.json",
            {"do_normalize": False, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
            lambda x: x / 255,
        ),
        ("preprocessor_config.json", {"do_rescale": False}, lambda x: (x - 0.5) / 0.5),
    ],
)
def test_siglip_is_normalised_by_its_processor(tiny_siglip, tmp_path, file, settings, expected):
    ignored = shutil.ignore_patterns("preprocessor_config.json")
    folder = shutil.copytree(tiny_siglip, tmp_path / "siglip", ignore=ignored)
    (folder / file).write_text(json.dumps(settings))
    scale, offset = describe(str(folder)).read_rescaling()
    pixel = np.array([0.0, 100.0, 255.0])
    np.testing.assert_allclose(pixel * scale + offset, expected(pixel), atol=1e-6)


def refusal(kind, status):
    response = SimpleNamespace(status_code=status, headers={}, request=None)
    return kind("refused", response=response)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (errors.LocalEntryNotFoundError("offline"), "Check the network"),
        (refusal(errors.RepositoryNotFoundError, 404), "no such model"),
        (refusal(errors.GatedRepoError, 403), "gated"),
        (OSError(errno.ENOSPC, "No space left on device"), "disk is full"),
    ],
)
def test_each_reason_for_missing_weights_is_told_apart(monkeypatch, error, reason):
    def download(repository, name, revision):
        assert len(revision) == 40
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=reason):
        bcn_keras.load_backbone("dinov2_small")


@pytest.mark.parametrize(("old", "new"), [(37, 16), (4, 7), (5, 5)])
def test_positions_are_resized_with_pytorchs_bicubic_kernel(old, new):
    def cubic(x, a=-0.75):  # Keys (1981).
        inner, outer = (
            (a + 2) * x**3 - (a + 3) * x**2 + 1,
            a * x**3 - 5 * a * x**2 + 8 * a * x - 4 * a,
        )
        return inner if x <= 1 else outer if x < 2 else 0

    def along_rows(grid):
        centres = ((i + 0.5) * old / new - 0.5 for i in range(new))
        padded = {j: grid[min(max(j, 0), old - 1)] for j in range(-3, old + 3)}
        return np.stack(
            [sum(cubic(abs(j - x)) * row for j, row in padded.items()) for x in centres]
        )

    grid = normal(old, old, 3)
    expected = along_rows(along_rows(grid).swapaxes(0, 1)).swapaxes(0, 1)
    np.testing.assert_allclose(
        resample_positions(grid.reshape(-1, 3), new**2), expected.reshape(-1, 3), atol=1e-5
    )
