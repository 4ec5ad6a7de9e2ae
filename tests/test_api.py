"""The package as a notebook calls it."""

import numpy as np
import pytest
from PIL import Image

import bcn_keras
from tests.helpers import TRAIN_COUNTS, python, read_json

NOTEBOOK = """
import sys
import bcn_keras
from absl import flags

run = bcn_keras.fit(sys.argv[1], "run", backbone=sys.argv[2], image_size=32, progress=False)
assert run.predict(sys.argv[1] + "/test/red", progress=False)[0].label == "red"
assert run.evaluate(progress=False)["top1"] == run.metrics["top1"]
assert (run.export("served") / "saved_model.pb").exists()
assert "workdir" not in flags.FLAGS
"""


@pytest.fixture(scope="module")
def run(finished_run):
    return bcn_keras.open_run(finished_run)


def test_a_whole_job_prints_nothing_and_defines_no_flags(photos, tiny_siglip, tmp_path):
    result = python("-c", NOTEBOOK, photos, tiny_siglip, cwd=tmp_path)
    assert result.stdout + result.stderr == ""


def test_a_run_shows_its_figures(run, finished_run):
    assert run.class_names == list(TRAIN_COUNTS)
    assert run.metrics == read_json(finished_run / "metrics.json")
    assert f"Balanced accuracy {run.metrics['balanced_accuracy']:.1%}" in run._repr_html_()


def test_every_form_of_a_picture_gets_the_same_answer(run, photos):
    path = photos / "test/green/0.jpg"
    pixels = np.asarray(Image.open(path))
    forms = [path, str(path), Image.open(path), pixels, pixels / 255, pixels.astype("f")]
    answers = run.predict(forms) + run.predict(np.stack([pixels] * 2)) + run.predict(pixels)
    assert [answer.label for answer in answers] == ["green"] * 9
    np.testing.assert_allclose([a.scores for a in answers], [answers[0].scores] * 9, atol=1e-4)
    assert len(run.predict(path.parent)) == 12


def test_embeddings_are_the_backbones(run, photos, tiny_resnet):
    pixels = np.asarray(Image.open(photos / "test/red/0.jpg").resize((32, 32)))
    expected = bcn_keras.load_backbone(tiny_resnet, 32)(pixels[None].astype("f"))["mean"]
    np.testing.assert_allclose(run.embed([pixels]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epoch": 3}, "Did you mean `epochs`"),
        ({"epochs": "3"}, "must be of type int"),
        ({"head": "lrpb"}, "Did you mean lrbp"),
        ({"data": "nowhere"}, "nowhere"),
    ],
)
def test_a_mistake_raises_one_kind_of_error(photos, tmp_path, keywords, message):
    with pytest.raises(bcn_keras.UserError, match=message):
        bcn_keras.fit(**{"data": photos, "workdir": tmp_path} | keywords)


def test_a_data_set_keeps_pictures_and_labels_together(photos):
    train = bcn_keras.load_dataset(photos, image_size=16, batch_size=64)
    assert (train.class_names, list(train.class_counts)) == ([*TRAIN_COUNTS], [24, 10, 4])
    [(pixels, labels)], [(_, reshuffled)] = (list(train.as_numpy_iterator()) for _ in range(2))
    assert pixels.shape == (38, 16, 16, 3)
    np.testing.assert_array_equal(2 - pixels.mean(axis=(1, 2)).argmax(axis=1), labels)
    assert list(labels) != list(reshuffled)
    with pytest.raises(bcn_keras.UserError, match="no val split"):
        bcn_keras.load_dataset(photos, "val")


def test_the_package_lists_and_runs_its_commands():
    assert "check_data" in python("-m", "bcn_keras").stdout
    first = python("-m", "bcn_keras", "train", "--help").stdout.split("--head")[0]
    assert "--target_precision" in first
