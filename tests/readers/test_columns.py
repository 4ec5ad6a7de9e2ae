"""The roles of a table's columns, and the files that its cells name."""

import pytest

from bcn_keras.common.errors import UserError
from tests.readers.reading import PETS, PETS_WITH_VAL, answers, found, put, read, write


@pytest.fixture
def table(tmp_path):
    """Returns a function that writes a table beside three pictures. A spaced slash ends a line."""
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
        "nr,count,Art,Teil / 1.0,1.5,cat,train / 2.0,1.5,dog,train / 3.0,1,cat,test",
        "nr,Art,Teil,x,y,w,h / 1,cat,train,2,2,2,2 / 2,dog,train,3,3,3,3 / 3,cat,test,1,1,2,2",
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


def test_a_table_whose_first_pictures_are_missing(table):
    lost = [f"{n},1,0" for n in range(100, 140)]
    assert found(table(" / ".join(["image,cat,dog", *lost, "1,1,0", "2,0,1"]))) == PETS[:2]


def test_a_label_may_end_like_a_split(table):
    dataset = read(table("1.jpg freight train / 2.jpg blood test / 3.jpg bus"))
    assert dataset.class_names == ("blood test", "bus", "freight train")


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
    folders = {"train": "", "test": "more/"}
    rows = (
        f"{written.format(n=name[0], folder=folders[split])},{label},{split}"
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
    dataset = read(labels, image_root=str(tmp_path / "disk/b"))
    assert dataset.paths.tolist() == [f"{tmp_path}/disk/b/1.jpg"]
    with pytest.raises(UserError, match=r"--image_root=.* is not a folder"):
        read(labels, image_root=str(tmp_path / "nowhere"))


@pytest.mark.parametrize("lost", ["cat/2.jpg", "bird/2.jpg", "/old/cat/2.jpg"])
def test_a_lost_picture_is_not_replaced_by_a_namesake(tmp_path, lost):
    text = f"path,label\ncat/1.jpg,cat\n{lost},cat\ndog/2.jpg,dog\n"
    write(tmp_path, ["cat/1.jpg", "dog/2.jpg"], {"labels.csv": text})
    assert found(tmp_path / "labels.csv") == PETS[:2]


def test_descriptions(table):
    dataset = read(table("path,label,description / 1.jpg,cat, / 2.jpg,dog, / 3.jpg,cat,It purrs"))
    assert dataset.descriptions == dataset.split("train").descriptions == ("It purrs", "")
    assert dataset.relabelled(["ant", "cat"]).descriptions == ("", "It purrs")


@pytest.mark.parametrize("both", ["cat dog", "dog, cat", "cat|bird"])
def test_joined_labels_are_pointed_out(table, caplog, both):
    read(table(f'path,label / 1.jpg,cat / 2.jpg,dog / 3.jpg,"{both}"'))
    assert f"seem to have several labels: {both}" in caplog.text


@pytest.mark.parametrize(
    "others",
    [
        ("site", "Ford", "Ford", "Ridge"),
        ("taken", "2024-05-01", "2024-05-01", "2024-05-02"),
        ("taken", "1 May 2024", "1 May 2024", "2-May-2024"),
        ("where", "cam 1", "cam 1", "cam 2"),
        ("predicted", "dog", "dog", "cat"),
        ("length", "1.5", "1.5", "2.5"),
        ("exif", "", "{ISO: 200}", ""),
        ("xmin,xmax,ymin,ymax", "0,40,0,44", "1,40,1,44", "0,40,0,44"),
    ],
)
@pytest.mark.parametrize("boxes", [True, False])
def test_sites_dates_guesses_and_corners_are_no_labels(table, others, boxes):
    rows = ("path,Art,Teil", *map(",".join, PETS))
    assert found(table(" / ".join(map("{},{}".format, rows, others))), boxes=boxes) == PETS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "path,Art,Ada's view / 1.jpg,a,p / 2.jpg,b,p / 3.jpg,a,q",
            {"--label_column=Art": ("a", "b"), """--label_column='Ada'"'"'s view'""": ("p", "q")},
        ),
        (
            "path,Art,dark,light / 1.jpg,a,1,0 / 2.jpg,b,1,0 / 3.jpg,a,0,1",
            {"--label_column=Art": ("a", "b"), "--label_column=dark,light": ("dark", "light")},
        ),
        (
            "path,class,common_name / 1.jpg,Aves,owl / 2.jpg,Aves,wren",
            {"--label_column=class": ("Aves",), "--label_column=common_name": ("owl", "wren")},
        ),
        (
            "path,label,label / 1.jpg,a,p / 2.jpg,b,q",
            {"--label_column=2": ("a", "b"), "--label_column=3": ("p", "q")},
        ),
        (
            "a,1.jpg,p / b,2.jpg,p / a,3.jpg,q",
            {"--label_column=1": ("a", "b"), "--label_column=3": ("p", "q")},
        ),
        ("path,public / 1.jpg,true / 2.jpg,false", {"--label_column=public": ("false", "true")}),
        ("path,label / 1.jpg,2019 / 2.jpg,2020", {"--label_column=label": ("2019", "2020")}),
        ("1.jpg site 1 / 2.jpg site 2", {"--label_column=2": ("site 1", "site 2")}),
    ],
)
def test_each_flag_of_a_question_gives_what_it_shows(table, text, expected):
    assert answers(table(text)) == expected


def test_a_table_of_years_alone_offers_its_flag(table):
    file = table("path,built / 1.jpg,2019 / 2.jpg,2020 / 3.jpg,2019")
    with pytest.raises(UserError, match="--label_column=built   gives 2019, 2020"):
        read(file)
    assert read(file, label_column="built").class_names == ("2019", "2020")


def test_a_flag_takes_its_column_from_any_other_role(table):
    dataset = read(table("path,set,group / 1.jpg,a,p / 2.jpg,b,q"), label_column="set")
    assert (dataset.class_names, dataset.groups.tolist()) == (("a", "b"), ["p", "q"])


@pytest.mark.parametrize("separator", ["\t", ";", ","])
def test_a_pictures_own_row_is_not_taken_for_the_header(table, separator):
    rows = ["nr|note|rank|Art", "1|See the image.|SPECIES|cat", "2|image|SPECIES|dog", "3|||cat"]
    file = table(" / ".join(rows).replace("|", separator))
    assert read(file, label_column="Art").labels.tolist() == [0, 1, 0]
    assert [*answers(file)] == ["--label_column=note", "--label_column=Art"]


@pytest.mark.parametrize(
    ("header", "start", "flags"),
    [
        ("Folder,File,Art", "", {}),
        ("path,filename,Art", "D:\\survey\\", {}),
        ("where,name,Art", "", {"path_column": "where,name"}),
    ],
)
def test_a_path_from_a_folder_and_a_file(tmp_path, header, start, flags):
    write(tmp_path, ["Ford/A/1.jpg", "Ford/A/2.jpg", "Ridge/B/1.jpg"])
    rows = ["Ford\\A,1.jpg,cat", "Ford\\A,2.jpg,dog", "Ridge\\B,1.jpg,dog", "Ridge\\B,2.jpg,cat"]
    dataset = read(put(tmp_path / "t.csv", f"\n{start}".join([header, *rows])), **flags)
    labels = {
        record.path.removeprefix(f"{tmp_path}/"): record.label for record in dataset.records()
    }
    there = {path: label for path, label in labels.items() if (tmp_path / path).exists()}
    assert there == {"Ford/A/1.jpg": "cat", "Ford/A/2.jpg": "dog", "Ridge/B/1.jpg": "dog"}
    assert len(labels) == 4


def test_a_folder_that_the_pictures_have_left_is_not_joined(table):
    assert found(table("folder,file,label / old,1.jpg,cat / old,2.jpg,dog")) == PETS[:2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,cat,dog / 1,1,0 / 2,0,1 / 3,1,1", "several labels: 3 (cat and dog)"),
        ("id,cat,dog / 1,1,0 / 2,0,1 / 3,0,n/a", "line 4: dog is 'n/a'"),
        ("path,label,is_valid / 1.jpg,cat,0 / 2.jpg,dog,1 / 3.jpg,a,?", "line 4: is_valid is '?'"),
        ("path,label,is_test,is_val / 1.jpg,cat,0,0 / 2.jpg,dog,0,1 / 3.jpg,a,1,1", "test and val"),
        (
            "1.jpg cat train / 2.jpg dog train / 8.jpg cat test / 9.jpg dog test / 3.jpg cat tset",
            "line 5: the split is 'tset'",
        ),
        ("path,label / 1.jpg,cat / 2.jpg,dog / 3.jpg,Boeing, 707", "line 4: it has too many cells"),
        ("path,label / 1.jpg,cat / 2.jpg,dog / ,owl", "line 4: the path is empty"),
        ("path,label / 1.jpg,cat / 2.jpg,dog / Total,2", "line 4: 'Total' names no picture"),
        ("path,label / 1.jpg,cat / 3.jpg,a / 2.jpg,dog / 3.jpg,b", "line 3, and as b (train)"),
    ],
)
def test_a_bad_row_is_named_and_skipped(table, caplog, text, message):
    assert [row[:2] for row in found(table(text))] == [row[:2] for row in PETS[:2]]
    assert message in caplog.text
    with pytest.raises(UserError, match="bad rows"):
        read(table(text), strict_pictures=True)


@pytest.mark.parametrize("cell", ["", "unlabeled", "No label"])
def test_a_row_without_a_label_is_counted(table, caplog, cell):
    caplog.set_level("INFO", "bcn_keras")
    assert found(table(f"path,label / 1.jpg,cat / 2.jpg,dog / 3.jpg,{cell}")) == PETS[:2]
    assert "no label: 3.jpg" in caplog.text
    assert "and 1 unlabelled" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label,set / 1.jpg,a,train / 2.jpg,b,A / 3.jpg,a,B", "line 3: the split is 'A'"),
        ("old,new,label / 1.jpg,2.jpg,a / 2.jpg,3.jpg,b", "--path_column=old .*\n.*=new "),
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


def test_reused_names_find_their_folders_in_a_column_of_any_name(tmp_path):
    text = "Dossier,Fichier,Espece\nAnse,1.jpg,cat\nBois,1.jpg,dog\n"
    write(tmp_path, ["Anse/1.jpg", "Bois/1.jpg"], {"a.csv": text})
    assert found(tmp_path / "a.csv") == [("1.jpg", "cat", "train"), ("1.jpg", "dog", "train")]
