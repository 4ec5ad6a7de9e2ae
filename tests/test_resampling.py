"""The filter that resizes pictures: where it comes from, and that every door uses it."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import bcn_keras
from bcn_keras.models.backbones import describe
from bcn_keras.training.probe import race
from tests.helpers import read_json, top_scores


@pytest.mark.parametrize(
    ("backbone", "weights", "expected"),
    [
        ("dinov2_small", None, "bicubic"),
        ("siglip2_base", None, "bilinear"),
        ("resnet50", None, "bicubic"),
        ("resnet50", "hf://timm/resnet50.tv_in1k", "bilinear"),
        ("resnet50", "none", "bilinear"),
        ("hf://facebook/dinov2-small", None, "bicubic"),
        ("hf://timm/resnet18.a1_in1k", None, "bicubic"),
    ],
)
def test_a_backbone_has_its_checkpoints_filter(backbone, weights, expected):
    assert describe(backbone, weights).read_resampling() == expected


@pytest.mark.parametrize("resample", [1, 2, 3])
def test_a_processor_names_it_by_pillows_number(tiny_siglip, tmp_path, resample):
    folder = shutil.copytree(tiny_siglip, tmp_path / "checkpoint")
    (folder / "preprocessor_config.json").write_text(json.dumps({"resample": resample}))
    assert describe(str(folder)).read_resampling() == Image.Resampling(resample).name.lower()


def test_the_run_keeps_it_and_every_door_uses_it(train, tiny_siglip, photos, tmp_path):
    folder = shutil.copytree(tiny_siglip, tmp_path / "checkpoint")
    (folder / "preprocessor_config.json").write_text(json.dumps({"resample": 1}))
    flags = {"backbone": folder, "head": "token", "l2": 0.5}
    run = bcn_keras.open_run(train(tmp_path / "run", **flags))
    other = train(tmp_path / "other", resampling="bilinear", **flags)
    assert np.abs(np.subtract(top_scores(run.folder), top_scores(other))).max() > 1e-5

    files = sorted(photos.glob("test/*/*"))
    pixels = [
        Image.open(file).crop((4, 0, 44, 40)).resize((32, 32), Image.LANCZOS) for file in files
    ]
    logits = run.model(np.array(pixels, np.float32)) / run.record.temperature
    expected = tf.nn.softmax(logits).numpy().max(axis=1)
    exported = run.export()
    served = tf.saved_model.load(exported).signatures["serving_default"]
    by_door = [
        top_scores(run.folder),
        [answer.score for answer in run.predict(files)],
        served(image_bytes=tf.constant([file.read_bytes() for file in files]))["scores"][:, 0],
    ]
    for scores in by_door:
        np.testing.assert_allclose(scores, expected, atol=5e-6)
    assert read_json(exported / "assets.extra/model.json")["resampling"] == "lanczos"
    more = bcn_keras.fit(photos, tmp_path / "more", init_from=other, l2=0.5)
    assert bcn_keras.load_model(more.folder).resampling == "bilinear"


@pytest.mark.parametrize(
    ("flags", "tried"),
    [
        ({"image_size": 64}, ["lanczos", "bilinear"]),
        ({"image_size": 32}, []),
        ({"image_size": 64, "resampling": "bicubic"}, []),
    ],
    ids=["enlarged", "shrunk", "given"],
)
def test_the_race_tries_lanczos_where_it_enlarges(train, tmp_path, monkeypatch, flags, tried):
    monkeypatch.setattr(race, "simplest_of_the_best", lambda errors, *_: len(errors) - 1)
    run = bcn_keras.open_run(
        train(tmp_path, recipe="auto", framing="crop", head="average", **flags)
    )
    assert [trial["flags"]["resampling"] for trial in run.record.race] == tried
    assert (run.pictures.resampling == "lanczos") == bool(tried)
