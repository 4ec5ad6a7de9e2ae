"""FiftyOne's labels.json."""

import pytest

from bcn_keras import UserError
from tests.readers.exports import boxes
from tests.readers.reading import read, write


def export(folder, labels, classes=("fox", "owl")):
    pictures = [f"data/{stem}.jpg" for stem in labels]
    return write(folder, pictures, {"labels.json": {"classes": classes, "labels": labels}})


def test_numbers_names_and_boxes_are_read_and_guesses_are_not(tmp_path):
    export(tmp_path / "train", {"a": 0, "b": 1.0, "c": None, "d": {"label": 1, "confidence": 0.7}})
    export(tmp_path / "test", {"a": [{"label": "owl", "bounding_box": [0, 0, 0.5, 1]}]}, None)
    assert boxes(tmp_path) == [
        ("a.jpg", "owl", (0, 0, 0.5, 1), "test"),
        ("a.jpg", "fox", (), "train"),
        ("b.jpg", "owl", (), "train"),
    ]
    assert read(tmp_path / "train/labels.json").class_names == ("fox", "owl")


def test_a_number_past_the_classes_is_refused(tmp_path):
    with pytest.raises(UserError, match="looks like an export of FiftyOne"):
        read(export(tmp_path, {"a": 0, "b": 5}) / "labels.json")
