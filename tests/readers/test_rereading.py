"""Data for training, which needs two classes, and for a run, whose classes settle questions."""

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import QuestionError
from bcn_keras.readers.reading import read_dataset
from bcn_keras.readers.rereading import read_for_run
from tests.readers.exports import table
from tests.readers.reading import read, write

PICTURES = ["1.jpg", "2.jpg"]


@pytest.mark.parametrize("header", ["path label", "img_file_name object_annotation_category"])
def test_one_class_is_a_question_only_for_training(tmp_path, header):
    rows = ("1.jpg,pet,cat", "2.jpg,pet,dog", "3.jpg,pet,cat")
    write(tmp_path, [*PICTURES, "3.jpg"], {"a.csv": table(f"{header} kind", *rows)})
    assert read(tmp_path).class_names == ("pet",)
    with pytest.raises(QuestionError, match="only one class, pet") as asked:
        read_dataset(DataOptions(str(tmp_path)), for_training=True)
    assert asked.value.choices == {"--label_column=kind": {"cat", "dog"}}


def test_one_class_folder_says_the_mend(tmp_path):
    write(tmp_path, ["all/1.jpg", "all/2.jpg"])
    with pytest.raises(UserError, match=r"only one class, all\. Make a folder for each"):
        read_dataset(DataOptions(str(tmp_path)), for_training=True)


@pytest.mark.parametrize("flags", [{}, {"label_column": "Art"}, {"label_column": "gone"}])
def test_a_runs_classes_choose_the_column(tmp_path, flags):
    write(tmp_path, PICTURES, {"a.csv": table("path Ort Art", "1.jpg,p,cat", "2.jpg,q,unsure")})
    classes = ("cat", "unsure")
    assert read_for_run(str(tmp_path), flags, classes).class_names == classes


def test_a_runs_classes_choose_the_folders(tmp_path):
    write(tmp_path, [f"{pet}/{coat}/1.jpg" for pet in ("cat", "dog") for coat in ("red", "tan")])
    for classes in (("cat", "dog"), ("red", "tan")):
        assert read_for_run(str(tmp_path), {}, classes).class_names == classes
    with pytest.raises(UserError, match="no pictures of the run's classes"):
        read_for_run(str(tmp_path), {}, ["owl"])
    with pytest.raises(UserError, match="does not exist"):
        read_for_run(str(tmp_path / "none"), {}, ["owl"])
