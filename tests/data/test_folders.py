import pytest

from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_index
from bcn_keras.errors import UserError
from tests.helpers import touch


def listing(folder):
    index = read_index(DataSettings(data=str(folder)))
    return sorted(zip((index.class_names[i] for i in index.labels), index.splits, strict=True))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["cat/1.jpg", "dog/1.PNG"], [("cat", "train"), ("dog", "train")]),
        (
            ["Train/a/1.jpg", "valid/a/1.jpg", "TEST/b/1.jpg"],
            [("a", "train"), ("a", "val"), ("b", "test")],
        ),
        (["fruit/pear/anjou/1.jpg", "fruit/kiwi/1.jpg"], [("anjou", "train"), ("kiwi", "train")]),
        (["cat/black/1.jpg", "dog/black/1.jpg"], [("cat/black", "train"), ("dog/black", "train")]),
        (["bus/1.jpg", "train/1.jpg"], [("bus", "train"), ("train", "train")]),
        (["train/cafe\u0301/1.jpg", "test/caf\u00e9/1.jpg"], [("café", "test"), ("café", "train")]),
        (
            ["a/1.jpg", "a/._1.jpg", "a/Thumbs.db", "__MACOSX/a/1.jpg", ".git/1.jpg"],
            [("a", "train")],
        ),
    ],
)
def test_layouts(tmp_path, files, expected):
    touch(tmp_path, *files)
    assert listing(tmp_path) == expected


def test_a_class_missing_from_a_split_shifts_no_label(tmp_path):
    touch(
        tmp_path, "train/a/1.jpg", "train/a/2.jpg", "train/c/1.jpg", "test/b/1.jpg", "val/c/1.jpg"
    )
    index = read_index(DataSettings(data=str(tmp_path)))
    assert index.class_names == ("a", "b", "c")
    assert index.split("val").labels.tolist() == [2]
    assert index.counts().tolist() == [2, 0, 1]


def test_pictures_without_a_class_are_named(tmp_path, caplog):
    touch(tmp_path, "train/a/1.jpg", "test/unlabelled.jpg", "extra/b/1.jpg")
    assert listing(tmp_path) == [("a", "train")]
    assert "extra/b/1.jpg, test/unlabelled.jpg" in caplog.text


def test_links_are_followed_and_loops_end(tmp_path):
    touch(tmp_path, "data/a/1.jpg", "elsewhere/1.jpg")
    for link, target in {
        "b": "elsewhere",
        "a/up": "data",
        "a/top": ".",
        "self": "data/self",
    }.items():
        (tmp_path / "data" / link).symlink_to(tmp_path / target)
    assert listing(tmp_path / "data") == [("a", "train"), ("b", "train")]


@pytest.mark.parametrize(
    ("name", "problem"), [("nowhere", "does not exist"), (".", "no class folders")]
)
def test_no_data(tmp_path, name, problem):
    with pytest.raises(UserError, match=problem):
        listing(tmp_path / name)


def test_grocery(real_data):
    index = read_index(DataSettings(data=str(real_data / "grocery")))
    assert len(index.class_names) == 81
    assert [len(index.split(name)) for name in ("train", "val", "test")] == [2640, 296, 2485]
    cut = read_index(DataSettings(data=str(real_data / "grocery/long_tail.csv")))
    assert cut.class_names == index.class_names
    assert (cut.counts().sum(), cut.counts().max(), cut.counts().min()) == (1760, 70, 4)
