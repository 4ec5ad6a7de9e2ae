import pytest

from bcn_keras.common.errors import UserError
from tests.readers.exports import boxes, labels, listed
from tests.readers.reading import read, write

BOX, AS_READ = "0.5 0.5 0.4 0.2", (0.3, 0.4, 0.4, 0.2)
# Where a split's pictures and labels lie, and the file that names the classes.
LAYOUTS = {
    "ultralytics": (
        *("images/{}", "labels/{}", "data.yaml"),
        "path: ../gone\ntrain: images/train\nval: images/valid\nnames:\n  1: 007\n  0: no\n",
    ),
    "roboflow": (
        *("{}/images", "{}/labels", "data.yaml"),
        "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: ['no', '007']\n",
    ),
    "labelimg": ("{}", "{}", "classes.txt", "no\r\n007\r\n"),
}


@pytest.mark.parametrize("by_file", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout, by_file):
    images, texts, name, names = LAYOUTS[layout]
    pictures = [f"{images.format(x)}/{y}.jpg" for x, y in [("train", "a"), ("valid", "b")]]
    files = {
        f"{texts.format('train')}/a.txt": f"\ufeff0 {BOX}\r\n",
        f"{texts.format('valid')}/b.txt": "1 0.1 0.2 0.5 0.1 0.3 0.6\n",
        name: names,
    }
    data = write(tmp_path, pictures, files) / (name * by_file)
    assert boxes(data) == [
        ("a.jpg", "no", AS_READ, "train"),
        ("b.jpg", "007", (0.1, 0.1, 0.4, 0.5), "val"),
    ]


def one_folder(folder, settings="names: [fox, hare]", **texts):
    files = {f"labels/{name}.txt": text for name, text in texts.items()} | {"data.yaml": settings}
    return write(folder, [f"images/{name}.jpg" for name in texts], files)


def test_guesses_and_empty_pictures_are_unlabelled_and_bad_lines_are_named(tmp_path, caplog):
    caplog.set_level("INFO")
    bad = f"1 {BOX}\n7 {BOX}\n0 50 50 9 9\n"
    one_folder(tmp_path, a=f"0 {BOX}", b=bad, c=f"0 {BOX} 0.93", d="")
    assert labels(tmp_path) == {"a.jpg": "fox", "b.jpg": "hare"}
    assert "2 unlabelled" in caplog.text
    assert "b.txt, line 2: no class has the number 7, labels/b.txt, line 3" in caplog.text
    assert [x.box for x in listed(tmp_path / "data.yaml") if not x.problem] == [AS_READ] * 3 + [()]


def test_lists_of_pictures_give_the_splits_and_keypoints_are_no_polygon(tmp_path):
    settings = "train: one.txt\nval: two.txt\nkpt_shape: [1, 2]\nnames: [fox, hare]"
    one_folder(tmp_path, settings, a=f"0 {BOX} 0.1 0.1", b=f"1 {BOX} 0.1 0.1", c=f"1 {BOX} 0 0")
    write(tmp_path, [], {"one.txt": "./images/a.jpg\nimages/b.jpg", "two.txt": "./images/c.jpg"})
    assert [row[2:] for row in boxes(tmp_path)] == [(AS_READ, x) for x in ("train", "train", "val")]


def test_without_boxes_a_picture_has_the_one_class_of_all_of_them(tmp_path):
    one_folder(tmp_path, a=f"0 {BOX}\n0 0.2 0.2 0.1 0.1", b=f"1 {BOX}")
    assert boxes(tmp_path, boxes=False) == [
        ("a.jpg", "fox", (), "train"),
        ("b.jpg", "hare", (), "train"),
    ]


def test_class_folders_with_boxes_or_captions_stay_class_folders(tmp_path):
    write(
        tmp_path, ["fox/a.jpg", "hare/b.jpg"], {"fox/a.txt": f"0 {BOX}", "hare/b.txt": f"1 {BOX}"}
    )
    assert labels(tmp_path) == {"a.jpg": "fox", "b.jpg": "hare"}
    assert [row[1:3] for row in boxes(tmp_path, label_column="class")] == [
        ("0", AS_READ),
        ("1", AS_READ),
    ]
    write(tmp_path, [], {"fox/a.txt": "a fox in snow", "hare/b.txt": "2 hares"})
    assert labels(tmp_path) == {"a.jpg": "fox", "b.jpg": "hare"}


@pytest.mark.parametrize(
    ("settings", "message"), [("names: [a", "not valid YAML"), ("names: x", "its names")]
)
def test_faulty_settings(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        read(one_folder(tmp_path, settings, a=f"0 {BOX}"))


def test_a_folder_that_the_settings_do_not_name_is_not_trained_on(tmp_path, caplog):
    folders = ("train", "val", "night", "train_2")
    files = {f"labels/{name}/{name}.txt": f"0 {BOX}" for name in folders}
    files["data.yaml"] = "train: images/train\nval: images/val\nnames: [fox]"
    write(tmp_path, [f"images/{name}/{name}.jpg" for name in folders], files)
    assert labels(tmp_path).keys() == {"train.jpg", "val.jpg"}
    assert "Left out 2 pictures, since they are in none of the splits" in caplog.text


def test_two_pictures_whose_names_differ_in_case_do_not_share_a_distant_label_file(tmp_path):
    files = {f"boxes/{name}.txt": f"0 {BOX}" for name in "abc"} | {
        "data.yaml": "names: [fox, hare]"
    }
    data = write(tmp_path, ["north/a.jpg", "south/A.jpg", "north/b.jpg", "north/c.jpg"], files)
    assert [name for name, *_ in boxes(data)] == ["b.jpg", "c.jpg"]
