"""Which column is which, and which file a cell names."""

import pytest

from bcn_keras.errors import UserError
from tests.dataset.reading import PETS, PETS_WITH_VAL, found, put, read, write


@pytest.fixture
def table(tmp_path):
    write(tmp_path, ["images/1.jpg", "images/2.jpg", "images/more/3.jpg"])
    return lambda text: put(tmp_path / "labels.csv", text.replace(" / ", "\n"))


@pytest.mark.parametrize(
    "text",
    [
        "image_id,dx,Usage / 1,cat,Training / 2,dog,Training / 3,cat,PrivateTest",
        "class id,filepaths,labels,data set / 0,1.jpg,cat,train / 1,2.jpg,dog,train / "
        "0,3.jpg,cat,test",
        "id,common_name,scientific_name,is_test / 1,Katze,cat,0 / 2,Hund,dog,0 / 3,Katze,cat,1",
        "Datei,Art,Teil / 1.jpg,cat,train / 2.jpg,dog,train / 3.jpg,cat,test",
        "path,label,is_train / 1.jpg,cat,TRUE / 2.jpg,dog,TRUE / 3.jpg,cat,FALSE",
        "path,label,is_training_image / 1.jpg,cat,1 / 2.jpg,dog,1 / 3.jpg,cat,0",
        "path,label,train / 1.jpg,cat,1 / 2.jpg,dog,1 / 3.jpg,cat,0",
        "image,local,label,set / a,1.jpg,cat,trn / b,2.jpg,dog,trn / c,3.jpg,cat,tst",
        "id,cat,dog,split / 1,1.0,0.0,train / 2,0.00,1.00,train / 3,1e+00,0e+00,test",
        "id,cat,dog,split / 1,x,,train / 2,,x,train / 3,x,,test / Total,2,1,",
        "path,label,split / 1.jpg,['cat'],train / 2.jpg,['dog'],train / 3.jpg,['cat'],test",
        "1.jpg cat train / 2.jpg dog train / 3.jpg cat test",
        "1.jpg\u00a0cat\u00a0train / 2.jpg\u00a0dog\u00a0train / 3.jpg\u00a0cat\u00a0test",
        "1.jpg,cat / 2.jpg,dog / 3.jpg,cat,test",
        "train,1.jpg,cat / train,2.jpg,dog / test,3.jpg,cat",
    ],
)
def test_columns_are_found_by_name_or_contents(table, text):
    assert found(table(text)) == PETS


@pytest.mark.parametrize("name", ["is_valid", "isValidation", "in_val", "validation"])
def test_a_column_that_marks_the_validation_pictures(table, name):
    text = f"path,label,{name} / 1.jpg,cat,False / 2.jpg,dog,False / 3.jpg,cat,True"
    assert found(table(text)) == found(table(text), split_column=name) == PETS_WITH_VAL


def test_a_column_named_valid_may_mean_either(table, caplog):
    file = table("path,label,valid / 1.jpg,cat,0 / 2.jpg,dog,0 / 3.jpg,cat,1")
    assert set(read(file).splits) == {"train"}
    assert "--split_column=valid" in caplog.text
    assert found(file, split_column="valid") == PETS_WITH_VAL


def test_ids_whose_zeros_a_spreadsheet_dropped(tmp_path):
    write(tmp_path, ["a/007.jpg", "a/08.jpg", "a/8.jpg"], {"ids.csv": "id,label\n7,cat\n8,dog\n"})
    assert found(tmp_path / "ids.csv") == [("007.jpg", "cat", "train"), ("8.jpg", "dog", "train")]


def test_a_label_may_end_like_a_split(table):
    index = read(table("1.jpg freight train / 2.jpg blood test / 3.jpg bus"))
    assert index.class_names == ("blood test", "bus", "freight train")


@pytest.mark.parametrize(
    "written",
    [
        "{n}",
        "{n}.JPG",
        "/images/{folder}{n}.jpg",
        "/home/ada/pets/images/{folder}{n}.jpg",
        "C:\\Users\\Ada\\Pictures\\{n}.jpg",
        "../input/pets/{n}.jpg",
        "file:///Volumes/Card%201/{n}.jpg",
        "https://example.org/pets/{n}.jpg?size=large",
    ],
)
def test_paths_are_resolved_where_one_file_fits(table, written):
    rows = (
        f"{written.format(n=name[0], folder='more/' * (split == 'test'))},{label},{split}"
        for name, label, split in PETS
    )
    assert found(table(" / ".join(["path,label,split", *rows]))) == PETS


def test_image_root(tmp_path, caplog):
    write(tmp_path, ["disk/a/1.jpg", "disk/b/1.jpg"])
    labels = put(tmp_path / "lists/labels.csv", "path,label\n1.jpg,cat\n")
    assert found(labels) == []
    assert "--image_root" in caplog.text
    with pytest.raises(UserError, match=r"2 files fit: a/1.jpg, b/1.jpg"):
        read(labels, image_root=str(tmp_path / "disk"))
    index = read(labels, image_root=str(tmp_path / "disk/b"))
    assert index.paths.tolist() == [f"{tmp_path}/disk/b/1.jpg"]
    with pytest.raises(UserError, match=r"--image_root=.* is not a folder"):
        read(labels, image_root=str(tmp_path / "nowhere"))


@pytest.mark.parametrize("lost", ["cat/2.jpg", "bird/2.jpg", "/old/cat/2.jpg"])
def test_a_lost_picture_is_not_replaced_by_a_namesake(tmp_path, lost):
    text = f"path,label\ncat/1.jpg,cat\n{lost},cat\ndog/2.jpg,dog\n"
    write(tmp_path, ["cat/1.jpg", "dog/2.jpg"], {"labels.csv": text})
    assert found(tmp_path / "labels.csv") == PETS[:2]


def test_descriptions(table):
    index = read(table("path,label,description / 1.jpg,cat, / 2.jpg,dog, / 3.jpg,cat,It purrs"))
    assert index.descriptions == index.split("train").descriptions == ("It purrs", "")
    assert index.relabelled(["ant", "cat"]).descriptions == ("", "It purrs")


@pytest.mark.parametrize("both", ["cat dog", "dog, cat", "cat|bird"])
def test_joined_labels_are_pointed_out(table, caplog, both):
    read(table(f'path,label / 1.jpg,cat / 2.jpg,dog / 3.jpg,"{both}"'))
    assert f"seem to have several labels: {both}" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,cat,dog / 1,1,0 / 2,1,1 / 3,0,1", r"line 3: 2 has several labels \(cat, dog\)"),
        ("id,cat,dog / 1,1,0 / 2,0,n/a / 3,0,1", "line 3: dog is 'n/a'"),
        ("path,label,is_valid / 1.jpg,a,0 / 2.jpg,b,? / 3.jpg,a,1", r"line 3: is_valid is '\?'"),
        ("path,label,is_test,is_val / 1.jpg,a,0,0 / 2.jpg,b,1,1", "line 3 is marked as test, val"),
        (
            "1.jpg cat train / 2.jpg dog train / 3.jpg cat test / 4.jpg dog test / 5.jpg cat tset",
            "line 5: the split is 'tset'",
        ),
        ("path,Art,Ort / 1.jpg,a,x / 2.jpg,b,x / 3.jpg,a,y", "Art or Ort. Choose one with --label"),
        ("path,label / 1.jpg,train / 2.jpg,test", "look like splits"),
        (
            "id,url,image_url,scientific_name / 71,https://example.org/observations/71,"
            "https://example.org/photos/8/medium.jpg,Felis catus",
            "only URLs",
        ),
        ("id,image_url,scientific_name / 71,https://example.org/8/medium.jpg,Felis", "only URLs"),
    ],
)
def test_refusals(table, text, message):
    with pytest.raises(UserError, match=message):
        read(table(text))
