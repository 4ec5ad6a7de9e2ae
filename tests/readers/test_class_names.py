"""Labels that are no classes, and classes whose names lie elsewhere."""

import pytest

from bcn_keras.dataset.pool import NO_PICTURES
from bcn_keras.readers.class_lists import read_class_names, with_descriptions
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from tests.readers.exports import table
from tests.readers.reading import answers, put, read, write


def labelled(folder, header, *rows):
    """A table that has a picture for each row."""
    names = [f"{number}.jpg" for number in range(len(rows))]
    text = table(f"path {header}", *map(",".join, zip(names, rows, strict=True)))
    return write(folder, names, {"labels.csv": text}) / "labels.csv"


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["fox", "owl", "Unidentified", "-1"], ("fox", "owl")),
        (["0", "1", "-1"], ("0", "1")),
        (["1", "-1"], ("-1", "1")),
        (["-2", "-1", "0"], ("-1", "-2", "0")),
        (["Vulpes vulpes", "Vulpes sp.", "Martes species"], ("Martes species", "Vulpes vulpes")),
    ],
)
def test_what_is_no_class_is_left_out_unless_it_is_named(tmp_path, labels, classes):
    file = labelled(tmp_path, "label", *labels)
    assert read(file).class_names == classes
    assert len(read_dataset(DataOptions(str(file)), classes=labels).class_names) == len(labels)


def test_a_parent_is_no_rival_of_its_children(tmp_path, caplog):
    rows = [
        "Red Fox,Mammalia,Canidae,Vulpes,vulpes",
        "Vulpes Species,Mammalia,Canidae,Vulpes,",
        "Mammal,Mammalia,,,",
        "Canidae,Mammalia,Canidae,,",
        "Bird,Aves,,,",
        "Blank,,,,",
    ]
    file = labelled(tmp_path, "label class family genus species", *rows)
    assert read(file).class_names == ("Bird", "Blank", "Red Fox")
    assert "Canidae (1), Mammal (1), Vulpes Species (1)" in caplog.text


def test_a_parent_that_far_outnumbers_its_children_holds_other_kinds_and_stays(tmp_path):
    rows = [*4 * ["detritus,dead"], "fibre,detritus", "diatom,living"]
    file = labelled(tmp_path, "label parent", *rows)
    assert read(file).class_names == ("detritus", "diatom", "fibre")


def test_roboflows_project_name_is_no_parent(tmp_path):
    names = {0: ("cats", "none"), 1: ("cats", "cats"), 2: ("dogs", "cats")}
    document = {
        "categories": [{"id": i, "name": x, "supercategory": y} for i, (x, y) in names.items()],
        "images": [{"id": i, "file_name": f"{i}.jpg"} for i in (1, 2)],
        "annotations": [{"image_id": i, "category_id": i} for i in (1, 2)],
    }
    write(tmp_path, ["1.jpg", "2.jpg"], {"_annotations.coco.json": document})
    assert read(tmp_path).class_names == ("cats", "dogs")


def test_a_namesake_of_another_classs_parent_is_a_class(tmp_path):
    file = labelled(tmp_path, "label aisle kind", "Pink Lady,Fruit,Apple", "Apple,Packages,Juice")
    assert read(file, parent_columns="aisle,kind").class_names == ("Apple", "Pink Lady")


def test_a_folder_inside_a_class_folder_is_a_class_beside_it(tmp_path):
    write(tmp_path, ["dog/1.jpg", "dog/puppy/2.jpg", "cat/3.jpg"])
    assert read(tmp_path).class_names == ("cat", "dog", "puppy")


@pytest.mark.parametrize(
    ("header", "rows", "classes"),
    [
        ("genus species", ["Parus,major", "Picus,major"], ("Parus major", "Picus major")),
        (
            "sciName species",
            ["Parus major,major", "Picus major,major"],
            ("Parus major", "Picus major"),
        ),
        (
            "genus species",
            ["Parus,Parus major", "Picus,Picus major"],
            ("Parus major", "Picus major"),
        ),
        ("genus species", ["Ardea,heron", "Mustela,stoat"], ("heron", "stoat")),
    ],
)
def test_an_epithet_gets_its_genus(tmp_path, header, rows, classes):
    assert read(labelled(tmp_path, header, *rows)).class_names == classes


def test_a_run_that_knows_its_classes_by_their_epithets_finds_them_again(tmp_path):
    file = labelled(tmp_path, "genus species", "Parus,major", "Picus,viridis")
    classes = ("major", "viridis")
    assert read_dataset(DataOptions(str(file)), classes=classes).class_names == classes


NUMBERED = ["train/7/a.jpg", "train/12/b.jpg", "test/7/c.jpg"]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("photos/species_id_2_name.json", {"7": "red fox", "12": "owl", "13": "elk"}),
        ("cat_to_name.json", {"red fox": 7, "owl": 12}),
        ("photos/classes.csv", "\ufeffID;Name\r\n07;red fox\r\n\r\n12.0;owl\r\n"),
        ("photos/class_names.txt", "7 red fox\n12 owl\n"),
    ],
)
def test_numbered_folders_get_their_names(tmp_path, caplog, name, contents):
    photos = write(tmp_path / "photos", NUMBERED, {"class_idx.json": {"0": "7", "1": "12"}})
    put(tmp_path / name, contents)
    assert [x.label for x in read(photos).records()] == ["red fox", "owl", "red fox"]
    assert "Not read" not in caplog.text
    assert read_dataset(DataOptions(str(photos)), classes=["7", "12"]).class_names == ("12", "7")


@pytest.mark.parametrize(
    "files",
    [
        {"names.json": {"7": "fox"}},
        {"names.json": {"7": "fox", "12": "owl"}, "old_names.json": {"7": "owl", "12": "fox"}},
    ],
)
def test_names_that_are_incomplete_or_disagree_are_not_taken(tmp_path, files):
    assert read(write(tmp_path, NUMBERED, files)).class_names == ("12", "7")


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg  0.0      mono\nb.jpg  0.333333 poly\nc.jpg  0.0      poly\n",
        "a.jpg 0.0 mono\r\nb.jpg 0.333333 poly\r\nc.jpg 0.0 poly\r\n",
    ],
)
def test_columns_that_spaces_line_up_are_columns(tmp_path, text):
    write(tmp_path, ["a.jpg", "b.jpg", "c.jpg"], {"labels.csv": text})
    assert answers(tmp_path / "labels.csv") == {
        "--label_column=2": ("0.0", "0.333333"),
        "--label_column=3": ("mono", "poly"),
    }


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("a.jpg   red fox    day\nb.jpg   owl        night\n", ("owl", "red fox")),
        ("a.jpg   red fox\nb.jpg   barn owl\n", ("barn owl", "red fox")),
        ("a.jpg Golf 2.0\nb.jpg Polo 1.4\n", ("Golf 2.0", "Polo 1.4")),
    ],
)
def test_a_name_keeps_its_single_spaces(tmp_path, text, classes):
    write(tmp_path, ["a.jpg", "b.jpg"], {"labels.txt": text})
    assert read(tmp_path / "labels.txt").class_names == classes


@pytest.mark.parametrize(
    "text",
    [
        'name,description\n"Fox, red",a small dog\nowl,\n',
        "Our species\r\n\r\nID;Class;Description\r\n1;Fox, red;a small dog\r\n2;owl\r\n",
    ],
)
def test_a_table_of_classes_gives_names_and_descriptions(tmp_path, text):
    file = str(put(tmp_path / "classes.csv", text))
    names = read_class_names(file)
    assert names == ["Fox, red", "owl"]
    assert with_descriptions(NO_PICTURES.relabelled(names), file).descriptions == (
        "a small dog",
        "",
    )
