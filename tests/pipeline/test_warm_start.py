import shutil

import numpy as np
import pytest

import bcn_keras
from bcn_keras.errors import UserError
from bcn_keras.pipeline import training
from tests.helpers import draw, normal, read_json


@pytest.fixture(scope="module")
def more_classes(photos, tmp_path_factory):
    data = shutil.copytree(photos, tmp_path_factory.mktemp("more") / "data")
    for number in range(10):  # It sorts between two old classes.
        draw(
            data / ("train" if number < 6 else "test") / f"gold/{number}.jpg", (230, 200, 0), number
        )
    return str(data)


def test_old_classes_keep_their_logits(one_replica_run, more_classes, tmp_path):
    flags = {"recipe": "none", "head_epochs": 1, "epochs": 0, "learning_rate": 0.0}
    training.train(
        {"init_from": str(one_replica_run), "data": more_classes, "workdir": tmp_path} | flags
    )
    old, new = bcn_keras.load_model(one_replica_run), bcn_keras.load_model(tmp_path)
    assert new.class_names == ["blue", "gold", "green", "red"]
    x = 128 + 50 * normal(3, 32, 32, 3)
    np.testing.assert_allclose(new(x).numpy()[:, [0, 2, 3]], old(x), atol=1e-5)


def test_the_automatic_recipe_keeps_the_trained_backbone(one_replica_run, more_classes, tmp_path):
    training.train({"init_from": str(one_replica_run), "data": more_classes, "workdir": tmp_path})
    old, new = (bcn_keras.load_model(r).get_layer("backbone") for r in (one_replica_run, tmp_path))
    for pair in zip(old.get_weights(), new.get_weights(), strict=True):
        np.testing.assert_array_equal(*pair)
    assert read_json(tmp_path / "metrics.json")["per_class"]["gold"]["recall"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"image_size": 64}, "old run's --image_size=32"),
        ({"weights": "none"}, "Give one"),
        ({"init_from": "nowhere"}, "Check --init_from"),
    ],
)
def test_what_does_not_fit_is_refused(one_replica_run, photos, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        bcn_keras.fit(photos, tmp_path, **{"init_from": one_replica_run} | flags)
