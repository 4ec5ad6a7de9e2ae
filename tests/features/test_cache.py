import shutil
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

import bcn_keras
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_index
from bcn_keras.features.cache import FeatureCache
from bcn_keras.features.store import FeatureStore


def test_it_computes_what_is_new_or_damaged_and_nothing_else(
    photos, tiny_resnet, empty_cache, monkeypatch
):
    index = check_pictures(read_index(DataSettings(str(photos)))).split("train")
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
    maps()
    assert computed == [10, 28, 1]

    maps(crop_fraction=0.5)
    maps(framing="pad")
    maps(change=lambda model: model.weights[0].assign(model.weights[0] * 2))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10_000))
    maps(size=48)
    assert computed == [10, 28, 1, 38, 38, 38]
