"""Sites, events and times, on their way to the folds and the counts."""

import pytest

import bcn_keras
from bcn_keras.dataset.splits import Splits
from bcn_keras.season.options import SubjectOptions
from bcn_keras.season.subjects import group_into_subjects
from tests.helpers import COLOURS, draw
from tests.readers.exports import boxes, cells, listed, table
from tests.readers.reading import put, read, write


def traps(folder, site_of, more=lambda i: {}):
    images = [
        {"id": i, "file_name": f"{i:02d}.jpg", "seq_id": i // 2, "location": site_of(i), **more(i)}
        for i in range(16)
    ]
    document = {
        "images": images,
        "annotations": [
            {"image_id": i, "category_id": i // 2 % 2, "bbox": [10, 20, 50, 40]} for i in range(16)
        ],
        "categories": [{"id": 0, "name": "fox"}, {"id": 1, "name": "hare"}],
    }
    return write(folder, [each["file_name"] for each in images], {"set.json": document})


def test_no_site_lies_on_both_sides_of_a_fold(tmp_path):
    folds = Splits.of(read(traps(tmp_path, lambda i: i // 4))).folds(5, 0).reshape(4, 4)
    assert (folds == folds[:, :1]).all()
    assert len({*folds[:, 0]}) == 4


@pytest.mark.parametrize(
    ("site_of", "more", "reason"),
    [
        (lambda i: "a", lambda i: {}, "All the pictures are of one site"),
        (lambda i: i // 8, lambda i: {}, "There are only 2 sites"),
        (lambda i: "a" if i // 2 % 2 else "bc"[i == 0], lambda i: {}, "seen at one site"),
        (lambda i: i // 4, lambda i: {"split": "test" if i < 2 else "train"}, "share sites"),
    ],
)
def test_where_sites_cannot_be_held_out_sequences_are(tmp_path, site_of, more, reason, caplog):
    caplog.set_level("INFO", "bcn_keras")
    splits = Splits.of(read(traps(tmp_path, site_of, more)))
    assert splits.units.tolist() == [i // 2 for i in range(16)]
    assert not splits.leaked().any()
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("size", "box"), [({}, (10, 20, 50, 40)), ({"width": 100, "height": 200}, (0.1, 0.1, 0.5, 0.2))]
)
def test_boxes_suit_a_smaller_copy_where_the_size_is_given(tmp_path, size, box):
    assert boxes(traps(tmp_path, str, lambda i: size))[0] == ("00.jpg", "fox", box, "train")
    assert boxes(tmp_path, boxes=False)[0] == ("00.jpg", "fox", (), "train")


@pytest.mark.parametrize("part", ["", "set.json"])
def test_a_burst_is_of_one_site_and_goes_by_the_listed_times(tmp_path, part):
    traps(tmp_path, lambda i: i // 4, lambda i: {"datetime": f"2024-05-01 07:00:{i:02d}"})
    pictures = listed(tmp_path / part)
    assert cells(pictures, "site") == [str(i // 4) for i in range(16)]
    assert len(group_into_subjects(pictures, SubjectOptions(burst_seconds=5))) == 4
    assert len(group_into_subjects(pictures, SubjectOptions(per_group=True))) == 8


def test_a_run_learns_from_an_export_and_counts_all_of_it_by_site_and_month(train, tmp_path):
    rows = []
    for i in range(24):
        colour, site = ("red", "blue")[i % 2], f"S{i // 8}"
        draw(tmp_path / f"cards/{site}/{i}.jpg", COLOURS[colour], i)
        rows.append(f"{i}.jpg,{site},{i % 8 + 12}.0{1 + i // 16}.2024 10:00,{colour * (i % 8 < 6)}")
    put(tmp_path / "cards/tags.csv", table("File RelativePath DateTime Species", *rows))
    run = bcn_keras.open_run(train(tmp_path / "run", data=str(tmp_path / "cards")))
    counts = run.count(tmp_path / "cards", tmp_path / "counts.csv", by="site,month")
    assert [tuple(x[name] for name in ("site", "month", "label", "count")) for x in counts] == [
        (site, month, label, 4)
        for site, month in [("S0", "2024-01"), ("S1", "2024-01"), ("S2", "2024-02")]
        for label in ("blue", "red")
    ]
