import numpy as np
import pytest
from PIL import Image

from bcn_keras.dataset.near_duplicates import NearDuplicateIndex, sketched
from bcn_keras.dataset.table import Dataset, Record
from tests.helpers import normal

VECTORS = normal(12, 300)


def scene(seed):
    blobs = np.random.default_rng(seed).uniform(0, 255, (6, 6)).astype(np.uint8)
    return Image.fromarray(blobs).resize((240, 180), Image.Resampling.BICUBIC)


def saved(folder, pictures):
    folder.mkdir()
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number:02d}.jpg")
    return Dataset.from_records(Record(str(x), "a") for x in folder.iterdir())


@pytest.mark.parametrize(
    ("picture", "is_like_the_first", "expected"),
    [
        (scene(0).resize((100, 75)), False, True),
        (scene(0).transpose(Image.Transpose.FLIP_LEFT_RIGHT), False, True),
        (scene(0).crop((12, 9, 240, 180)), True, True),
        (scene(0).crop((12, 9, 240, 180)), False, False),
        (scene(50), True, False),
    ],
    ids=["smaller", "mirrored", "next frame", "the same layout alone", "the same vector alone"],
)
def test_what_makes_a_near_duplicate(tmp_path, picture, is_like_the_first, expected):
    index = NearDuplicateIndex.of(
        saved(tmp_path / "train", map(scene, range(12))), sketched(VECTORS)
    )
    vector = is_like_the_first * VECTORS[:1] + 0.1 * normal(1, 300, seed=1)
    assert index.has_near_duplicate(saved(tmp_path / "test", [picture]), sketched(vector)) == [
        expected
    ]


def test_different_parts_on_one_rig_are_no_near_duplicates(tmp_path):
    def on_the_rig(seed):
        return Image.blend(scene(99), scene(seed), 0.05)

    index = NearDuplicateIndex.of(
        saved(tmp_path / "train", map(on_the_rig, range(12))), sketched(VECTORS)
    )
    others = saved(tmp_path / "test", map(on_the_rig, range(20, 30)))
    assert not index.has_near_duplicate(others, sketched(normal(10, 300, seed=1))).any()
