from pathlib import Path

import pytest

from bcn_keras.data.sources.corrections import corrected
from bcn_keras.errors import UserError
from tests.data.reading import put, read, write


@pytest.fixture
def apply(tmp_path):
    pictures = ["train/007/1.jpg", "train/007/2.jpg", "train/Wren/3.jpg", "test/Wren/4.jpg"]
    write(tmp_path, [*(f"data/{each}" for each in pictures), "new/5.jpg", "new/6.jpg"])

    def applied(*texts):
        files = [str(put(tmp_path / f"{number}.csv", text)) for number, text in enumerate(texts)]
        index = corrected(read(tmp_path / "data"), ",".join(files), None)
        return {Path(r.path).stem: (r.label, r.split) for r in index.records()}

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


def test_a_later_file_overrules_and_a_link_is_its_picture(apply, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "data")
    after = apply("path,label\ndata/train/007/2.jpg,a", "path,label\nlink/train/007/2.jpg,b")
    assert (len(after), after["2"]) == (4, ("b", "train"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n5.jpg,a\n5.jpg,b", "lines 2 and 3 disagree"),
        ("path,label\n5.jpg,", "line 2: the label is empty"),
        ("path,label,action\n5.jpg,a,maybe", "must be keep or discard"),
        ('path,label\n5.jpg,"a\nb"', "spans several lines"),
        ("5.jpg,a", "needs a header"),
    ],
)
def test_refusals(apply, text, message):
    with pytest.raises(UserError, match=message):
        apply(text)
