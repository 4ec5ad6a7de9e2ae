"""Folders whose labels are in files beside the pictures."""

import pytest

from bcn_keras.errors import UserError
from tests.dataset.reading import PETS, PETS_WITH_VAL, found, read, write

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


@pytest.mark.parametrize(
    "table",
    [
        "path,label\ncat/1.jpg,tabby\ncat/2.jpg,manx\ndog/3.jpg,pug\ndog/4.jpg,collie\n",
        "path,light\ncat/1.jpg,day\ncat/2.jpg,night\ndog/3.jpg,day\ndog/4.jpg,night\n",
        'path,label\ncat/1.jpg,"broken\ncat/2.jpg,x\n',
    ],
)
def test_class_folders_win_over_a_file_among_them(tmp_path, caplog, table):
    caplog.set_level("INFO", "bcn_keras")
    write(tmp_path, ["cat/1.jpg", "cat/2.jpg", "dog/3.jpg", "dog/4.jpg"], {"more.csv": table})
    assert read(tmp_path).class_names == ("cat", "dog")
    assert f"--data={tmp_path}/more.csv" in caplog.text
    assert "WARNING" not in caplog.text


def test_labels_that_cut_across_the_folders_win(tmp_path):
    table = "path,label\nhill/1.jpg,cat\nhill/2.jpg,dog\nlake/3.jpg,cat\nlake/4.jpg,dog\n"
    write(tmp_path, ["hill/1.jpg", "hill/2.jpg", "lake/3.jpg", "lake/4.jpg"], {"seen.csv": table})
    assert read(tmp_path).class_names == ("cat", "dog")
    assert read(tmp_path, class_depth=1).class_names == ("hill", "lake")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": TABLE, "b.csv": TABLE}, "a.csv, b.csv. Give one"),
        ({"_classes.csv": "filename,cat,dog\n1.jpg,1,1\n2.jpg,0,1\n"}, "1.jpg has several labels"),
        ({"metadata.jsonl": '{"file_name": "1.jpg", "label": ["a", "b"]}'}, "several labels"),
        ({"metadata.csv": "file_name,text\n1.jpg,a\n2.jpg,b\n3.jpg,c\n"}, "no column of labels"),
    ],
)
def test_refusals(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path, FLAT, files))
