import contextlib
import os
import re
import shutil
import sqlite3
import time
from types import SimpleNamespace

import numpy as np
import pytest

import bcn_keras
from bcn_keras.common.cache import KINDS, cache_entry, write_checked
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.features.store import FeatureStore
from bcn_keras.images.framing import PictureSpec
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from tests.helpers import cached_features, draw, draw_classes, python, touch


def test_it_computes_what_is_new_or_damaged_and_nothing_else(
    photos, tiny_resnet, empty_cache, monkeypatch
):
    index = check_pictures(read_dataset(DataOptions(str(photos)))).split("train")
    outputs, computed = InputPipeline.outputs, []

    def counted(pipeline, title=None, rows=None, engine=None):
        if engine:
            computed.append(pipeline.count)
        return outputs(pipeline, title, rows, engine)

    monkeypatch.setattr(InputPipeline, "outputs", counted)

    def maps(rows=slice(None), change=lambda model: None, use_cache=True, size=32, **pictures):
        change(backbone := bcn_keras.load_backbone(tiny_resnet, size))
        store = FeatureStore(backbone, PictureSpec(size, **pictures), use_cache=use_cache)
        return np.stack([row["map"] for row in store.read(index.take(rows), ["map"]).outputs()])

    maps(rows=slice(10))
    expected = maps(use_cache=False)
    np.testing.assert_allclose(maps(), expected, atol=1e-5)
    [file] = empty_cache.glob("features/*/table.sqlite")
    [[first, second, *_]] = cached_features(empty_cache, "map")
    for key, damaged in ((first, "'cut short'"), (second, "zeroblob(length(value))")):
        with contextlib.closing(sqlite3.connect(file)) as database, database:
            database.execute(f"UPDATE cached_values SET value = {damaged} WHERE key = ?", [key])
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
    return FeatureStore(bcn_keras.load_backbone(backbone, 32), PictureSpec(32))


def test_a_picture_that_changes_after_its_check_stores_nothing(tiny_resnet, tmp_path, empty_cache):
    index = check_pictures(read_dataset(DataOptions(str(draw_classes(tmp_path / "a", {"red": 3})))))
    draw(tmp_path / "a/red/1.jpg", seed=9)
    with pytest.raises(UserError, match=r"red/1\.jpg has changed while"):
        store_of(tiny_resnet).vectors(index)
    assert index.digests[1] not in str(cached_features(empty_cache, "mean"))


USERS_FILES = [
    *(f"{kind}/{name}" for kind in KINDS for name in ("mine.txt", "holiday/1.jpg")),
    "features/0123456789abcdef/ab/mine.npy",
    "pictures/0123456789abcdef/table.sqlite",
    "mine.txt",
]


def age(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)


def fill_with_users_files(cache):
    for name in USERS_FILES:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_bytes(b"mine" * 10**5)
    for path in cache.rglob("*"):
        age(path, days=100)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_the_entries_unused_the_longest_make_room(photos, tiny_resnet, empty_cache, monkeypatch):
    fill_with_users_files(empty_cache)
    for kind, name, days in ("engines", "oldest", 3), ("names", "old", 2), ("names", "in_use", 0):
        write_checked(cache_entry(kind, name) / f"{name}.a", bytes(10**6))
        age(cache_entry(kind, name), days)
    monkeypatch.setenv("BCN_KERAS_CACHE_GB", "0.0025")
    store_of(tiny_resnet).vectors(check_pictures(read_dataset(DataOptions(str(photos)))))
    assert {path.stem for path in empty_cache.glob("*/*/*.a")} == {"old", "in_use"}
    assert files_in(empty_cache) >= {*USERS_FILES}


def test_the_command_shows_and_clears_only_what_the_cache_wrote(
    train, photos, tmp_path, empty_cache
):
    fill_with_users_files(empty_cache)
    packed = shutil.make_archive(tmp_path / "packed", "zip", photos)
    run = bcn_keras.open_run(train(tmp_path / "run", data=packed, head="average"))
    run.review(draw(tmp_path / "new.jpg", seed=99), tmp_path / "page.html")
    write_checked(cache_entry("names", "large") / "a", bytes(30_000_000))
    touch(empty_cache, "unpacked/.draft-0123abcd/half.jpg")
    written = {name.split("/")[0] for name in files_in(empty_cache) - {*USERS_FILES}}
    assert written == KINDS.keys() - {"tfds", "copies"}

    printed = python("-m", "bcn_keras.cache", "--clear").stdout
    assert re.search(r"names +\| 0.03", printed)
    assert files_in(empty_cache) == {*USERS_FILES}
