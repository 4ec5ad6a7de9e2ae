"""Files of corrections, applied to the training data."""

from pathlib import Path

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.names import is_one_typo_from
from bcn_keras.images.digests import digest_of
from bcn_keras.jobs.training_data import gather_training_data
from bcn_keras.training.recipe.options import TrainOptions
from tests.readers.reading import put


@pytest.fixture
def apply(tmp_path):
    """Returns a function that applies corrections, and gives each picture's label and split."""
    pictures = ["train/007/1.jpg", "train/007/2.jpg", "train/Wren/3.jpg", "test/Wren/4.jpg"]
    for name in (*(f"data/{picture}" for picture in pictures), "new/5.jpg", "new/6.jpg"):
        put(tmp_path / name, Path(name).stem)

    def applied(*texts):
        files = [str(put(tmp_path / f"{number}.csv", text)) for number, text in enumerate(texts)]
        flags = {"data": str(tmp_path / "data"), "corrections": ",".join(files)}
        records = gather_training_data(TrainOptions.of(flags), None).table.usable().records()
        return {Path(record.path).stem: (record.label, record.split) for record in records}

    return applied


@pytest.mark.parametrize(
    "text",
    [
        "path,label,action\n1.jpg,,discard\n4.jpg,007,keep\n5.jpg,Wren,\n6.jpg,'=new,keep",
        "\ufeffMine\n\nAction;Label;Path\nDISCARD;007;1.jpg\n;;\n"
        ";7;4.jpg\n;wren ;new\\5.jpg\n;=new;6.jpg",
    ],
)
def test_they_add_relabel_and_take_out_but_move_nothing_into_training(apply, text):
    assert apply(text) == {
        "2": ("007", "train"),
        "3": ("Wren", "train"),
        "4": ("007", "test"),
        "5": ("Wren", "train"),
        "6": ("=new", "train"),
    }


def test_a_list_of_picks_may_be_filled_in_part(apply, caplog):
    assert apply("path,label\nnew/5.jpg,wren\nnew/6.jpg,").keys() == {*"12345"}
    assert "no label" not in caplog.text
    assert apply("path,label\nnew/5.jpg,\nnew/6.jpg,wren").keys() == {*"12346"}
    assert "has no label on line 2" in caplog.text


@pytest.mark.parametrize("word", ["unsure", "Unlabeled", "no_label", "?", "???"])
def test_a_word_for_no_label_is_no_class_and_discard_is_a_discard(apply, word):
    after = apply(f"path,label\n1.jpg,{word}\n5.jpg,{word}\n2.jpg,Discard\n6.jpg,wren")
    assert {name: label for name, (label, _) in after.items()} == {
        "1": "007",
        **dict.fromkeys("346", "Wren"),
    }


def test_a_name_that_looks_like_a_slip_can_be_declared_new(apply):
    after = apply("path,label,action\n5.jpg,wrens,\n6.jpg,Wrens,new")
    assert after["5"] == after["6"] == ("Wrens", "train")


@pytest.mark.parametrize("written", ["hreon", "herron", "heon", "heran", "eron", "Herons"])
def test_slips(written):
    assert is_one_typo_from(written, "Heron")


@pytest.mark.parametrize(
    "names", ["heron,Heron", "heron,hern o", "grade 2,grade 3", "type a,type b", "m6 nut,m8 nut"]
)
def test_names_that_are_no_slips(names):
    assert not is_one_typo_from(*names.split(","))


def test_a_later_file_overrules_and_a_link_is_its_picture(apply, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "data")
    after = apply("path,label\ndata/train/007/2.jpg,a", "path,label\nlink/train/007/2.jpg,b")
    assert (len(after), after["2"]) == (4, ("b", "train"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n5.jpg,a\n5.jpg,b", "lines 2 and 3 disagree"),
        ("path,label\n5.jpg,", "line 2: the label is empty"),
        ("path,label,action\n5.jpg,a,maybe", "must be keep, new or discard"),
        ("path,label\n5.jpg,wern", "line 2: 'wern' is no class. Did you mean 'Wren'"),
        ("path,label\n5.jpg,unsure", "line 2: the label is empty"),
        ('path,label\n5.jpg,"a\nb"', "spans several lines"),
        ("5.jpg,a", "needs a header"),
        ("path,label,digest\n5.jpg,a,1.2E+31", "line 2: the digest"),
        ("path,label\ngone/1.jpg,Wren", "name no picture that is there"),
        ("path,label\n/gone/007/1.jpg,Wren\n/gone/007/2.jpg,Wren", "name no picture"),
    ],
)
def test_refusals(apply, text, message):
    with pytest.raises(UserError, match=message):
        apply(text)


def test_a_dead_path_lands_on_no_namesake(apply, tmp_path, caplog):
    put(tmp_path / "1.jpg", "1")
    after = apply("path,label\ngone/1.jpg,Wren\nnew/5.jpg,Wren")
    assert (after["1"], after["5"]) == (("007", "train"), ("Wren", "train"))
    assert "1 of the corrections name no picture that is there" in caplog.text


def test_a_digest_outranks_a_path(apply):
    after = apply(f"path,label,digest\ndata/train/007/1.jpg,Wren,{digest_of(b'2')}")
    assert (after["1"], after["2"]) == (("007", "train"), ("Wren", "train"))


def test_a_copy_of_a_test_picture_is_that_picture(apply, tmp_path, caplog):
    put(tmp_path / "new/copy.jpg", "4")
    after = apply("path,label\nnew/copy.jpg,007")
    assert (len(after), after["4"]) == (4, ("007", "test"))
    assert "changes 1 val or test labels" in caplog.text
