"""Folders whose labels are in files beside the pictures."""

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.common.outputs import replacing
from tests.readers.reading import PETS, PETS_WITH_VAL, answers, found, read, write

IN_SPLITS = ["train/1.jpg", "train/2.jpg", "test/3.jpg"]
FLAT = ["1.jpg", "2.jpg", "3.jpg"]
TABLE = "image,label,split\n1.jpg,cat,train\n2.jpg,dog,train\n3.jpg,cat,test\n"


@pytest.mark.parametrize("wrapper", ["", "export/"])
def test_roboflow(tmp_path, wrapper):
    files = {
        "train/_classes.csv": "filename, cat, dog\n1.jpg, 1, 0\n2.jpg, 0, 1\n",
        "valid/_classes.csv": "filename, cat, dog\n3.jpg, 1, 0\n",
        "README.roboflow.txt": "Exported today",
    }
    write(tmp_path / wrapper, ["train/1.jpg", "train/2.jpg", "valid/3.jpg"], files)
    assert found(tmp_path) == PETS_WITH_VAL


@pytest.mark.parametrize(
    ("pictures", "files"),
    [
        (
            IN_SPLITS,
            {
                "train/metadata.csv": "file_name,label\n1.jpg,cat\n2.jpg,dog\n",
                "test/metadata.jsonl": '{"file_name": "3.jpg", "label": "cat"}\n',
            },
        ),
        (
            IN_SPLITS,
            {"metadata.csv": "file_name,label\ntrain/1.jpg,cat\ntrain/2.jpg,dog\ntest/3.jpg,cat"},
        ),
        (FLAT, {"mine.csv": TABLE, "settings.json": "{broken"}),
        ([f"photos/{name}" for name in FLAT], {"mine.csv": TABLE, "notes.txt": "Taken in May"}),
        (["part_1/1.jpg", "part_2/2.jpg", "part_2/3.jpg"], {"mine.csv": TABLE}),
        (
            [*IN_SPLITS, "test/1.jpg"],
            {
                "train.csv": "id,species\n1,cat\n2,dog\n",
                "test.csv": "id,species\n3,cat\n",
                "sample_submission.csv": "id,species\n3,dog\n",
            },
        ),
        (IN_SPLITS, {"train.txt": "1.jpg cat\n2.jpg dog\n", "test.txt": "3.jpg cat\n"}),
    ],
)
def test_labels_beside_the_pictures(tmp_path, pictures, files):
    assert found(write(tmp_path, pictures, files)) == PETS


def test_a_competitions_unlabelled_test_list_is_named_and_left(tmp_path, caplog):
    files = {"train.csv": "image_id,label\n1,cat\n2,dog\n", "test.csv": "image_id\n3\n"}
    write(tmp_path, ["train_images/1.jpg", "train_images/2.jpg", "test_images/3.jpg"], files)
    assert found(tmp_path) == PETS[:2]
    assert "test.csv" in caplog.text


def sorted_pets(folder, header, cells):
    """Writes class folders, and a table that has these cells for their four pictures."""
    paths = ["cat/1.jpg", "cat/2.jpg", "dog/3.jpg", "dog/4.jpg"]
    rows = map("{},{}".format, paths, cells.split())
    return write(folder, paths, {"more.csv": "\n".join([f"path,{header}", *rows])})


@pytest.mark.parametrize(
    ("header", "cells"),
    [("label", "Cat Cat Dog Dog"), ("label", "0 0 1 1"), ("site", "hill lake hill lake")],
)
def test_class_folders_stand_if_a_table_has_no_other_labels(tmp_path, header, cells):
    assert read(sorted_pets(tmp_path, header, cells)).class_names == ("cat", "dog")


@pytest.mark.parametrize(
    ("header", "cells", "classes"),
    [
        ("label", "manx tabby pug pug", ("manx", "pug", "tabby")),
        ("label", "cat dog dog dog", ("cat", "dog")),
        ("label", "Felis Felis Canis Canis", ("Canis", "Felis")),
        ("label,split", "cat,train cat,test dog,train dog,test", ("cat", "dog")),
        ("light", "day night day night", ("day", "night")),
    ],
)
def test_a_table_that_differs_from_the_folders_is_a_question(tmp_path, header, cells, classes):
    sorted_pets(tmp_path, header, cells)
    assert answers(tmp_path) == {"--data=more.csv": classes, "--class_depth=1": ("cat", "dog")}


def test_the_question_has_each_column_of_the_table(tmp_path):
    assert answers(sorted_pets(tmp_path, "Art,Ort", "a,p b,p a,q b,q")) == {
        "--data=more.csv --label_column=Art": ("a", "b"),
        "--data=more.csv --label_column=Ort": ("p", "q"),
        "--class_depth=1": ("cat", "dog"),
    }


def test_a_broken_table_is_not_passed_over(tmp_path):
    sorted_pets(tmp_path, "label", '"a b a b')
    assert answers(tmp_path) == {"--class_depth=1": ("cat", "dog")}


def test_a_commands_own_output_is_no_table_of_labels(tmp_path):
    with replacing(tmp_path / "more.csv"):
        sorted_pets(tmp_path, "label", "dog cat dog cat")
    assert read(tmp_path).labels.tolist() == [0, 0, 1, 1]


def test_the_question_has_a_flag_for_all_the_splits_lists(tmp_path):
    files = {"train.csv": "id,label\n1,owl\n2,fox\n", "test.csv": "id,label\n3,owl\n"}
    write(tmp_path, ["a/1.jpg", "b/2.jpg", "a/3.jpg"], files)
    assert answers(tmp_path)["--label_column=label"] == ("fox", "owl")
    assert read(tmp_path, label_column="label").splits.tolist() == ["train", "test", "train"]


def test_a_flag_chooses_among_tables(tmp_path):
    files = {
        "images.csv": "filename,shelf\n1.jpg,low\n2.jpg,low\n3.jpg,top\n",
        "lists/items.csv": "id,kind\n1,cat\n2,dog\n3,cat\n",
    }
    write(tmp_path, [f"images/{name}" for name in FLAT], files)
    assert answers(tmp_path) == {
        "--data=images.csv": ("low", "top"),
        f"--data=lists/items.csv --image_root={tmp_path}": ("cat", "dog"),
    }
    assert read(tmp_path, label_column="kind").class_names == ("cat", "dog")
    with pytest.raises(UserError, match="--label_column=breed is not among"):
        read(tmp_path, label_column="breed")


@pytest.mark.parametrize("unlabelled", ["id,sex\n3,f\n4,m\n", "id,sex,age\n3,f,old\n4,m,young\n"])
def test_a_table_with_no_labels_beside_one_that_has_them_needs_no_question(tmp_path, unlabelled):
    files = {"train.csv": "id,label\n1,cat\n2,dog\n", "test.csv": unlabelled}
    assert found(write(tmp_path, [*FLAT, "4.jpg"], files)) == PETS[:2]


def test_a_test_list_with_the_same_labels_under_another_heading_is_not_dropped(tmp_path):
    files = {"train.csv": "id,label\n1,cat\n2,dog\n", "test.csv": "id,pet\n3,cat\n4,dog\n"}
    assert answers(write(tmp_path, [*FLAT, "4.jpg"], files)).keys() == {
        "--label_column=label",
        "--label_column=pet",
    }


def test_a_lone_flag_beside_the_pictures_is_a_question(tmp_path):
    write(tmp_path, FLAT, {"media.csv": "file,public\n1.jpg,yes\n2.jpg,no\n"})
    assert answers(tmp_path) == {"--label_column=public": ("no", "yes")}


def test_a_table_in_each_sites_folder(tmp_path):
    table = "file,species\n1.jpg,cat\n2.jpg,dog\n"
    for site in ("hill", "lake"):
        write(tmp_path / site, FLAT[:2], {"tags.csv": table})
    assert found(tmp_path) == sorted(2 * PETS[:2])


def test_labels_that_cut_across_the_folders_win(tmp_path):
    table = "path,label\nhill/1.jpg,cat\nhill/2.jpg,dog\nlake/3.jpg,cat\nlake/4.jpg,dog\n"
    write(tmp_path, ["hill/1.jpg", "hill/2.jpg", "lake/3.jpg", "lake/4.jpg"], {"seen.csv": table})
    assert read(tmp_path).class_names == ("cat", "dog")
    assert read(tmp_path, class_depth=1).class_names == ("hill", "lake")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": TABLE, "b.csv": TABLE}, "several files .*: a.csv, b.csv"),
        ({"metadata.jsonl": '{"file_name": "1.jpg", "label": ["a", "b"]}'}, "several labels"),
        ({"metadata.csv": "file_name,text\n1.jpg,a\n2.jpg,b\n3.jpg,c\n"}, "no likely column"),
    ],
)
def test_refusals(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path, FLAT, files))
