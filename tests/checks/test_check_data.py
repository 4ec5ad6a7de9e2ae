import shutil

import numpy as np
import pytest
from PIL import Image

import bcn_keras
from bcn_keras.common.errors import UserError
from experiments.draw_beetles import draw_beetle
from tests.helpers import draw, draw_classes, read_csv


def findings(data, output, **flags):
    found = bcn_keras.check(data, output, **flags)
    rows = read_csv(output if output.suffix else output / "findings.csv")
    assert [finding.kind for finding in found] == [row["kind"] for row in rows]
    root = f"{data if data.is_dir() else data.parent}/"
    return [
        (r["kind"], (r["path"] or r["label"]).removeprefix(root), r["other"].removeprefix(root))
        for r in rows
    ]


def test_each_planted_fault_is_found_and_nothing_else(tmp_path):
    data, rng = tmp_path / "data", np.random.default_rng(0)
    for name, markings in {"green": "banded", "red": "spotted"}.items():
        for split, count in {"train": 20 if name == "red" else 14, "test": 2}.items():
            (data / split / name).mkdir(parents=True)
            for number in range(count):
                draw_beetle(name, markings, rng).save(data / split / name / f"{number}.jpg")
    (data / "train/red/cut.jpg").write_bytes((data / "train/red/0.jpg").read_bytes()[:900])
    shutil.copy(data / "train/red/1.jpg", data / "train/red/copy.jpg")
    shutil.copy(data / "train/red/2.jpg", data / "test/red/copy.jpg")
    Image.open(data / "train/green/3.jpg").resize((150, 150)).save(data / "test/green/small.png")
    draw_beetle("green", "banded", rng).save(data / "train/red/really_green.jpg")
    draw(data / "train/green/noise.jpg", (90, 20, 200), size=(99, 99))
    draw(data / "test/ Red_/0.jpg")
    Image.new("RGB", (90, 60), (1, 1, 2)).save(data / "test/ Red_/black.jpg")

    *found, outlier = findings(data, tmp_path / "out", image_size=112, recipe="quick")
    assert outlier[:2] == ("outlier", "train/green/noise.jpg")
    assert found == [
        ("damaged", "train/red/cut.jpg", ""),
        ("flat", "test/ Red_/black.jpg", ""),
        ("duplicate_across_splits", "train/red/2.jpg", "test/red/copy.jpg"),
        ("duplicate", "train/red/copy.jpg", "train/red/1.jpg"),
        ("near_duplicate_across_splits", "train/green/3.jpg", "test/green/small.png"),
        ("similar_names", "red", "Red_"),
        ("not_in_training", "Red_", ""),
        ("likely_wrong_label", "train/red/really_green.jpg", "green"),
    ]
    largest = read_csv(tmp_path / "out/counts.csv")[0]
    assert largest == {"label": "red", "train": "22", "val": "0", "test": "3"}
    assert Image.open(tmp_path / "out/counts.png").width > 500


def test_a_spreadsheets_conflicts_are_all_listed_with_their_lines(tmp_path):
    draw_classes(tmp_path, {"red": 2})
    data = tmp_path / "data.csv"
    data.write_text(
        "path,label,split\nred/0.jpg,=1+1,\nred/1.jpg,$x_$,\nred/0.jpg,b,\nred/1.jpg,$x_$,test\n"
    )
    assert len(findings(data, tmp_path / "out.csv", compare_pictures=False)) == 2
    assert [row["detail"] for row in read_csv(tmp_path / "out.csv")] == [
        "as =1+1 (train) on line 2, and as b (train) on line 4",
        "as $x_$ (train) on line 3, and as $x_$ (test) on line 5",
    ]
    assert read_csv(tmp_path / "counts.csv")[1]["label"] == "'=1+1"
    with pytest.raises(UserError, match="own input"):
        findings(data, data)


def test_where_every_picture_is_damaged_all_are_named(tmp_path):
    (tmp_path / "data.csv").write_text("path,label\na.jpg,x\nb.jpg,y\n")
    assert findings(tmp_path / "data.csv", tmp_path / "out")[:2] == [
        ("damaged", "a.jpg", ""),
        ("damaged", "b.jpg", ""),
    ]


def test_train_finds_all_its_features_where_the_check_left_them(
    train, photos, tiny_dinov2, tmp_path, empty_cache, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    bcn_keras.check(photos, backbone=tiny_dinov2, image_size=32)
    assert list(tmp_path.iterdir()) == [empty_cache]
    monkeypatch.delattr("bcn_keras.features.store.open_engine")
    assert (train(tmp_path / "run", backbone=tiny_dinov2, recipe="auto") / "model.keras").exists()


@pytest.mark.parametrize("name", ["findings.csv", "counts.csv", "counts.png"])
def test_it_replaces_its_own_files_and_no_other(photos, tmp_path, name):
    for _ in range(2):
        bcn_keras.check(photos, tmp_path, compare_pictures=False)
    (tmp_path / name).write_text("label,train\n")
    with pytest.raises(UserError, match=f"{name} holds something else"):
        bcn_keras.check(photos, tmp_path, compare_pictures=False)
    assert (tmp_path / name).read_text() == "label,train\n"
