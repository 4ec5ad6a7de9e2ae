import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import bcn_keras
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_dataset
from bcn_keras.errors import UserError
from bcn_keras.features.cache import FeatureCache
from bcn_keras.features.store import FeatureStore
from tests.helpers import draw, draw_classes, python, touch


def test_it_computes_what_is_new_or_damaged_and_nothing_else(
    photos, tiny_resnet, empty_cache, monkeypatch
):
    index = check_pictures(read_dataset(DataSettings(str(photos)))).split("train")
    compute, computed = FeatureCache._compute, []
    monkeypatch.setattr(
        FeatureCache,
        "_compute",
        lambda cache, rows, *rest: (computed.append(len(rows)), compute(cache, rows, *rest)),
    )

    def maps(rows=slice(None), change=lambda model: None, use_cache=True, size=32, **pictures):
        change(backbone := bcn_keras.load_backbone(tiny_resnet, size))
        pictures, strategy = PictureSettings(size, **pictures), tf.distribute.get_strategy()
        stream = FeatureStore(backbone, pictures, strategy, use_cache).read(
            index.take(rows), ["map"]
        )
        return np.concatenate([batch["map"] for batch in stream.batches()])

    maps(rows=slice(10))
    expected = maps(use_cache=False)
    np.testing.assert_allclose(maps(), expected, atol=1e-5)
    next(empty_cache.rglob("*.map")).write_bytes(b"cut short")
    np.testing.assert_allclose(maps(), expected, atol=1e-5)
    flipped = next(empty_cache.rglob("*.map"))
    flipped.write_bytes(b"\xff\xff\xff\x7e" + flipped.read_bytes()[4:])
    np.testing.assert_allclose(maps(), expected, atol=1e-5)
    maps()
    assert computed == [10, 28, 1, 1]

    maps(crop_fraction=0.5)
    maps(framing="pad")
    maps(change=lambda model: model.weights[0].assign(model.weights[0] * 2))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10_000))
    maps(size=48)
    assert computed == [10, 28, 1, 1, 38, 38, 38]


def store_of(backbone):
    return FeatureStore(
        bcn_keras.load_backbone(backbone, 32),
        PictureSettings(32),
        tf.distribute.get_strategy(),
        True,
    )


def test_a_picture_that_changes_after_its_check_stores_nothing(tiny_resnet, tmp_path, empty_cache):
    index = check_pictures(
        read_dataset(DataSettings(str(draw_classes(tmp_path / "a", {"red": 3}))))
    )
    draw(tmp_path / "a/red/1.jpg", seed=9)
    with pytest.raises(UserError, match=r"changed while.*red/1\.jpg"):
        store_of(tiny_resnet).vectors(index)
    assert sorted(path.stem for path in empty_cache.rglob("*.mean")) == sorted(index.digests[::2])


def test_the_features_unused_the_longest_make_room(photos, tiny_resnet, empty_cache, monkeypatch):
    for name, days in {"oldest": 3, "old": 2, "in_use": 0}.items():
        (folder := empty_cache / "features" / name).mkdir(parents=True)
        (folder / "a").write_bytes(bytes(10**6))
        os.utime(folder, (time.time() - days * 86400,) * 2)
    monkeypatch.setenv("BCN_KERAS_CACHE_GB", "0.0025")
    store_of(tiny_resnet).vectors(check_pictures(read_dataset(DataSettings(str(photos)))))
    assert {path.parent.name for path in empty_cache.glob("features/*/a")} == {"old", "in_use"}


def test_the_command_shows_and_clears_only_its_own(empty_cache):
    touch(empty_cache, "features/a/b", "mine.txt")
    os.truncate(empty_cache / "features/a/b", 30_000_000)
    assert "features | 0.03" in python("-m", "bcn_keras.cache", "--clear").stdout
    assert [path.name for path in empty_cache.iterdir()] == ["mine.txt"]
