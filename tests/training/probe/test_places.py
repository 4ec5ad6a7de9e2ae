"""The figures are those of a new place, whatever the column is called."""

import numpy as np
import pytest
from PIL import ExifTags, Image

import bcn_keras
from bcn_keras.dataset.places import CAMERA, DAY, FOLDER, places_of
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.training.probe.place_test import can_be_tested, most_harmful_column
from tests.helpers import dated, draw

# Each class has one colour at each of its places, so a model can learn nothing but the places.
BACKGROUNDS = {
    ("fox", "<moor>"): (200, 40, 40),
    ("fox", "ford"): (40, 200, 40),
    ("fox", "wood"): (40, 40, 200),
    ("hare", "fen"): (200, 200, 40),
    ("hare", "hill"): (40, 200, 200),
    ("hare", "lane"): (200, 40, 200),
    ("owl", "barn"): (120, 120, 120),
}


@pytest.fixture
def table_of(monkeypatch):
    """Patches of one colour pass for a burst, which would hide what the places do."""
    monkeypatch.setattr("bcn_keras.dataset.splits.MIN_BURST_COSINE", 2)
    monkeypatch.setattr("bcn_keras.dataset.directions.NEAR_DUPLICATE_SHARE", 0)
    return written_table


def written_table(folder, column, tested=0):
    rows = [f"path,label,split,{column},colour"]
    for (label, place), colour in BACKGROUNDS.items():
        for number in range(14):
            path = draw(folder / f"photos/{len(rows)}.jpg", colour, number)
            split = "test" if number < tested else "train"
            rows.append(f"{path},{label},{split},{place},{'ab'[number % 2]}")
    (folder / "table.csv").write_text("\n".join(rows))
    return str(folder / "table.csv")


@pytest.mark.parametrize("column", ["batch", "Site ID"])
def test_the_headline_is_that_of_a_new_place(train, table_of, tmp_path, column):
    data = table_of(tmp_path, column)
    run = bcn_keras.open_run(train(tmp_path / "run", data=data, report=True))
    metrics, places = run.metrics, run.metrics["places"]
    assert (places["column"], places["one_place_classes"]) == (column, ["owl"])
    assert metrics["balanced_accuracy"] < 0.5 < 0.9 < places["familiar"]
    assert (metrics["sure_coverage"], places["shared_with_training"]) == (0, 0)
    assert places["per_place"].keys() == {place for _, place in BACKGROUNDS} - {"barn"}
    assert all(words in repr(run) for words in (column, "--find_groups=false", "familiar"))
    report = (run.folder / "report.html").read_text()
    assert all(x in report for x in ("More places", "<td>&lt;moor&gt;</td>", "not the class: owl"))
    assert "More pictures" not in report

    plain = bcn_keras.open_run(train(tmp_path / "off", data=data, find_groups=False)).metrics
    assert (plain["places"], plain["balanced_accuracy"] > 0.9) == (None, True)


@pytest.mark.parametrize("column", ["batch", "site"])
def test_a_large_set_is_measured_at_new_places_too(train, table_of, tmp_path, monkeypatch, column):
    for module in ("examples", "search", "estimates"):
        monkeypatch.setattr(f"bcn_keras.training.probe.{module}.MAX_ROWS", 60)
    run = bcn_keras.open_run(train(tmp_path / "run", data=table_of(tmp_path, column)))
    assert run.record.labels_checked < 60
    assert run.metrics["balanced_accuracy"] < 0.6 < run.metrics["places"]["familiar"]


def test_a_test_split_that_shares_places_is_scored_and_says_so(train, table_of, tmp_path):
    run = bcn_keras.open_run(train(tmp_path / "run", data=table_of(tmp_path, "site", tested=3)))
    assert (run.metrics["split"], run.metrics["num_images"]) == ("test", 21)
    assert "100% of the scored pictures share their 'site' with training pictures" in repr(run)
    assert run.metrics["places"]["new"] < 0.5 < run.metrics["balanced_accuracy"]
    assert run.metrics["sure_coverage"] == 0


def test_a_tuned_model_holds_out_a_whole_place(train, table_of, tmp_path):
    data = table_of(tmp_path, "batch")
    run = bcn_keras.open_run(train(tmp_path / "run", data=data, head_epochs=2))
    assert (run.metrics["split"], run.metrics["places"]["shared_with_training"]) == ("val", 0)
    assert run.metrics["num_images"] % 14 == 0


def test_new_pictures_of_a_known_site_can_be_evaluated(train, table_of, tmp_path):
    run = bcn_keras.open_run(train(tmp_path / "run", data=table_of(tmp_path, "site")))
    rows = [
        f"{draw(tmp_path / f'new/{place[1:3]}.jpg', colour, 99)},{label},{place}"
        for (label, place), colour in BACKGROUNDS.items()
    ]
    (tmp_path / "new.csv").write_text("\n".join(["path,label,site", *rows]))
    metrics = run.evaluate(tmp_path / "new.csv")
    assert (metrics["num_images"], metrics["places"]["shared_with_training"]) == (7, 1)


def world(seed, place_effect):
    """Vectors of six classes at four places, which shift each class in a way of their own."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(range(6), [80, 60, 40, 20, 10, 6])
    places = rng.integers(4, size=len(labels))
    vectors = 0.4 * rng.normal(size=(6, 32))[labels] + rng.normal(size=(len(labels), 32))
    vectors += place_effect * rng.normal(size=(6, 4, 32))[labels, places]
    pictures = Dataset.from_records(Record(f"{i:03d}", str(x)) for i, x in enumerate(labels))
    return pictures, vectors, places.astype(str).astype(object), rng


def test_the_column_that_matters_is_blamed_and_a_genus_cannot_be():
    pictures, vectors, places, rng = world(0, place_effect=0.6)
    columns = {"colour": rng.permutation(places), "tray": places}
    assert most_harmful_column(columns, pictures, vectors, 0) == "tray"
    assert not can_be_tested((pictures.labels // 2).astype(str).astype(object), pictures)
    assert not can_be_tested(pictures.paths, pictures)


def test_a_random_column_is_blamed_in_under_one_run_of_twenty():
    runs = [world(seed, place_effect=0) for seed in range(60)]
    alarms = [
        most_harmful_column({"x": places}, pictures, vectors, 0)
        for pictures, vectors, places, _ in runs
    ]
    assert sum(map(bool, alarms)) < 3


def test_photos_give_their_days_cameras_and_folders(tmp_path):
    first = dated(draw(tmp_path / "train/fox/north/1.jpg"), "2024:05:01 23:59:00")
    exif = Image.Exif()
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Model] = "Reconyx", "HF2"
    Image.new("RGB", (8, 8)).save(second := draw(tmp_path / "test/owl/north/2.jpg"), exif=exif)
    stamps = [(("when", f"1.5.2024 {hour}:00"),) for hour in (9, 17)]
    records = [
        Record(str(x), x.parts[-3], columns=y) for x, y in zip((second, first), stamps, strict=True)
    ]
    pictures = Dataset.from_records(records)
    assert places_of(pictures, DAY).tolist() == ["", "2024-05-01"]
    assert places_of(pictures, CAMERA).tolist() == ["Reconyx HF2", ""]
    assert {*places_of(pictures, FOLDER)} == {str(tmp_path / "north")}
    assert {*places_of(pictures, "when")} == {"1.5.2024"}


def test_the_bees_are_measured_at_new_locations(real_data, tmp_path):
    header, *rows = (real_data / "bees/bees.csv").read_text().splitlines()
    (table := tmp_path / "bees.csv").write_text("\n".join([header, *rows[::4]]))
    flags = {"label_column": "subspecies", "recipe": "quick", "image_size": 56, "head": "token"}
    run = bcn_keras.fit(table, tmp_path / "run", image_root=real_data / "bees", **flags)
    places = run.metrics["places"]
    assert places["column"] == "location"
    assert run.metrics["balanced_accuracy"] < places["familiar"] - 0.2
    assert "Carniolan honey bee" in places["one_place_classes"]
