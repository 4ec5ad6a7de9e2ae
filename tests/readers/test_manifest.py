"""Tables of paths and labels, as people save them."""

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from tests.helpers import touch

CLEAN = "path,label,split\np/a.jpg,007,train\np/b c.jpg,NA,test\n"
EXPECTED = [("p/a.jpg", "007", "train"), ("p/b c.jpg", "NA", "test")]


def read(folder, text, **flags):
    """Writes a text or bytes as a table, and reads it."""
    (folder / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_dataset(DataOptions(data=str(folder / "list.csv"), **flags))


def rows(folder, text, **flags):
    """Returns the relative path, class and split of each picture that a table gives."""
    dataset = read(folder, text, **flags)
    return [
        (path.removeprefix(f"{folder}/"), dataset.class_names[label], split)
        for path, label, split in zip(dataset.paths, dataset.labels, dataset.splits, strict=True)
    ]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "My survey, 2024\n\n" + CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace("path,label,split", " File Name ,SPECIES,Set"),
        CLEAN.replace("/", "\\").replace("train", "Training"),
        CLEAN + CLEAN,
        CLEAN + ';;;\n" "\n\u00a0,\n\x1a',
        CLEAN + "Total,2,\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        'path,label,split,note\np/a.jpg,007,train,"two\nlines"\np/b c.jpg,NA,test,5" long\n',
        CLEAN.removeprefix("path,label,split\n"),
        'note,split,label,path\n"a, b",test,"NA",./p/b c.jpg\n,,007,p/a.jpg',
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert rows(tmp_path, text) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("label", ["é", "Mésange à tête noire", "Größe", "Œil – 5 €"])
def test_encodings(tmp_path, encoding, label):
    text = f"path\tlabel\r\na.jpg\t{label}\r\n"
    assert read(tmp_path, text.encode(encoding)).class_names == (label,)


def test_named_columns(tmp_path):
    text = CLEAN.replace("path,label,split", "Datei,Art,Teil")
    assert (
        rows(tmp_path, text, path_column="datei", label_column="Art", split_column="Teil")
        == EXPECTED
    )


def test_a_list_with_spaces(tmp_path):
    assert rows(tmp_path, "p/b c.JPG Boeing 707\n") == [("p/b c.JPG", "Boeing 707", "train")]


def test_accents_match_however_they_are_stored(tmp_path):
    touch(tmp_path, "e\u0301.jpg")
    text = "path,label\n\u00e9.jpg,caf\u00e9\nx.jpg,cafe\u0301\n"
    assert rows(tmp_path, text) == [("e\u0301.jpg", "café", "train"), ("x.jpg", "café", "train")]


def test_groups(tmp_path):
    dataset = read(tmp_path, "path,label,group\na.jpg,x,g\nb.jpg,y,\nc.jpg,y,g\n")
    assert dataset.groups.tolist() == ["g", "", "g"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("a,b\n1,2\n", "--path_column"),
        ("path,label\n", "lists no pictures"),
        ("path,label\na.jpg,\n", "gives no picture a label"),
        ("path,label,split\na.jpg,x,holiday\n", "line 2: the split is 'holiday'"),
        ("path,label\na.jpg,x\n\na.jpg,y\n", "line 2, and as y .* line 4"),
        ("path,label,split\na.jpg,x,train\na.jpg,x,test\n", "twice"),
        ("path,class,species\na.jpg,Aves,wren\n", "--label_column"),
        ("path,label,label\na.jpg,x,y\n", "--label_column=2"),
        ('path,label\na.jpg,"x\nb.jpg,y\n', "quote"),
        ('path,label,note\na.jpg,x,"open\nb.jpg,y,\n', "line 2: a quote is never closed"),
        ('path,label,note\na.jpg,x,"open\nb.jpg,y,"shut"\nc.jpg,y,\n', "line 2: a quote"),
        ('id,label,note\na,x,"open\nb,y,\n', "line 2: a quote"),
        ("path,label\na.jpg,Boeing, 707\n", "line 2: it has too many cells"),
        (b"\x81\x00\xff\x8d", "UTF-8"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


def test_a_pasted_no_break_space_makes_no_second_class(tmp_path):
    (tmp_path / "a.csv").write_text("path,label\na.jpg,house wren\nb.jpg,house\u00a0wren\n")
    assert read_dataset(DataOptions(str(tmp_path / "a.csv"))).class_names == ("house wren",)


@pytest.mark.parametrize("start", ["", "./", "photos/", "/mnt/test/"])
def test_without_a_column_the_folders_give_the_splits(tmp_path, start):
    text = f"path,label\n{start}train/a.jpg,x\n{start}Test/b.jpg,x\n{start}valid/c.jpg,x\n"
    assert read(tmp_path, text).splits.tolist() == ["test", "train", "val"]


@pytest.mark.parametrize(
    "lines", ["test/a.jpg,x\ntest/b.jpg,y", "train/a.jpg,train\ntest/b.jpg,test\nbus/c.jpg,bus"]
)
def test_folders_that_divide_nothing_or_are_classes_are_no_splits(tmp_path, lines):
    assert {*read(tmp_path, f"path,label\n{lines}", label_column="label").splits} == {"train"}


def test_further_columns_are_kept(tmp_path):
    dataset = read(tmp_path, "path,label,Taken,note\na.jpg,x,2024-05-01,\n")
    assert dataset.record(0).columns == (("Taken", "2024-05-01"),)
