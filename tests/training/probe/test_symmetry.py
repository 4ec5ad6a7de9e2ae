"""Which views keep a picture's class, on mosaics whose symmetry is known."""

import numpy as np
import pytest

import bcn_keras
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.features.store import FeatureStore
from bcn_keras.images.framing import VIEWS, PictureSpec
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from bcn_keras.training.probe import solving
from bcn_keras.training.probe.symmetry import has_no_up, rarest_rows, strongest_augmentation
from tests.helpers import draw_mosaics, normal

TILES = normal(6, 4, 4, 3)
SKY = np.linspace(1.5, -1.5, 4)[:, None, None]


@pytest.fixture
def mosaics(one_patch_backbone, tmp_path):
    def store_and_pictures(patterns, per_class):
        folder = draw_mosaics(tmp_path / "mosaics", patterns, per_class, noise=0.5, seed=0)
        store = FeatureStore(bcn_keras.load_backbone(one_patch_backbone, 32), PictureSpec(32))
        return store, check_pictures(read_dataset(DataOptions(str(folder))))

    return store_and_pictures


@pytest.mark.parametrize(("sky", "expected"), [(0 * SKY, True), (SKY, False)], ids=["none", "sky"])
def test_pictures_that_are_all_brighter_at_the_top_have_an_up(mosaics, sky, expected):
    assert has_no_up(*mosaics(normal(32, 4, 4, 3) + sky, per_class=1)) == expected


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (TILES, "none"),
        (TILES + TILES[:, :, ::-1], "crop"),
        (np.ones_like(TILES) * TILES[:, :1, :1], "turn"),
    ],
    ids=["like text", "the same mirrored", "the same turned"],
)
def test_the_augmentation_is_the_strongest_that_keeps_the_classes(mosaics, patterns, expected):
    assert strongest_augmentation(*mosaics(patterns, per_class=10), seed=0) == expected


@pytest.mark.parametrize(
    "lie_any_way", [True, False], ids=["lie any way", "a turn is another class"]
)
def test_turned_views_of_rare_classes_are_kept_only_where_they_help(
    train, one_patch_backbone, tmp_path, monkeypatch, lie_any_way
):
    tried, load_views = [], solving.load_views
    monkeypatch.setattr(solving, "load_views", lambda *x: tried.append(x) or load_views(*x))
    patterns, views = list(normal(24, 4, 4, 3)), list(VIEWS.values())
    if not lie_any_way:
        patterns[20:] = [view(patterns[20]) for view in views]
    for label, pattern in enumerate(patterns):
        shown = [view(pattern) for view in views] if lie_any_way else [pattern] * 4
        draw_mosaics(tmp_path / f"data/class_{label}", shown, 3 if label < 20 else 1, 1.0, label)
    flags = {"data": tmp_path / "data", "class_depth": 1, "backbone": one_patch_backbone}
    run = bcn_keras.open_run(train(tmp_path / "run", recipe="auto", **flags))
    assert tried
    assert run.record.flags["rare_views"] == lie_any_way


def test_the_rarest_classes_fill_a_tenth():
    labels = np.repeat([0, 1, 2, 3], [80, 3, 6, 11])
    assert {*labels[rarest_rows(labels)]} == {1, 2}
    assert len(rarest_rows(np.arange(100) % 20)) == 0
