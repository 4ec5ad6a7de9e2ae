"""Class folders, with and without folders for the splits."""

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from tests.helpers import touch
from tests.readers.reading import PETS, PETS_WITH_VAL, answers, found, read, write


def listing(folder):
    """Returns the class and split of each picture, sorted."""
    dataset = read_dataset(DataOptions(data=str(folder)))
    return sorted(
        zip((dataset.class_names[i] for i in dataset.labels), dataset.splits, strict=True)
    )


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["cat/1.jpg", "dog/1.PNG"], [("cat", "train"), ("dog", "train")]),
        (
            ["Train/a/1.jpg", "valid/a/1.jpg", "TEST/b/1.jpg"],
            [("a", "train"), ("a", "val"), ("b", "test")],
        ),
        (["fruit/pear/anjou/1.jpg", "fruit/kiwi/1.jpg"], [("anjou", "train"), ("kiwi", "train")]),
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
    dataset = read_dataset(DataOptions(data=str(tmp_path)))
    assert dataset.class_names == ("a", "b", "c")
    assert dataset.split("val").labels.tolist() == [2]
    assert dataset.counts().tolist() == [2, 0, 1]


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
    dataset = read_dataset(DataOptions(data=str(real_data / "grocery")))
    assert len(dataset.class_names) == 81
    assert [len(dataset.split(name)) for name in ("train", "val", "test")] == [2640, 296, 2485]
    cut = read_dataset(DataOptions(data=str(real_data / "grocery/long_tail.csv")))
    assert cut.class_names == dataset.class_names
    assert (cut.counts().sum(), cut.counts().max(), cut.counts().min()) == (1760, 70, 4)


def pets(folder, pattern, train="train", test="test"):
    """Writes the `PETS` into the folders that `pattern` gives, with these names for the splits."""
    sides = {"train": train, "test": test}
    paths = (pattern.format(label=label, split=sides[side], n=n[0]) for n, label, side in PETS)
    return write(folder, [f"{path}/{name}" for path, (name, *_) in zip(paths, PETS, strict=True)])


@pytest.mark.parametrize(
    "pattern",
    [
        "download/{split}/{label}",
        "archive/pets v2/data/{split}/{label}",
        "seg_{split}/seg_{split}/{label}",
        "pets/{split}/{split}/{label}",
        "{split}/images/{label}",
        "{split}_set/{split}_set/{label}",
        "{label}/{split}",
        "{split}/{label}/images",
        "{split}/{label}/day{n}",
        "{split}/{label}/Visit {n}/DCIM/100CANON",
        "{split}/{label}/2024-05-0{n}",
    ],
)
def test_wrappers_doubles_and_folders_inside_a_class(tmp_path, pattern):
    assert found(pets(tmp_path, pattern)) == PETS


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        ("training_set", "test_set", PETS),
        ("Training Data", "Testing Data", PETS),
        ("TrainImages", "TestImages", PETS),
        ("pets-train", "pets-test", PETS),
        ("train2017", "val2017", PETS_WITH_VAL),
        ("train_mini", "val", PETS_WITH_VAL),
        ("train", "evaluation", PETS_WITH_VAL),
    ],
)
def test_other_names_for_the_splits(tmp_path, train, test, expected):
    assert found(pets(tmp_path, "{split}/{label}", train, test)) == expected


@pytest.mark.parametrize(
    "names",
    [
        ("freight_train", "test_tube"),
        ("vehicles/bus", "vehicles/car", "vehicles/train"),
        ("Sedan", "Station wagon"),
        ("Station wagon",),
        ("camel", "cardinal", "parasite"),
        ("2012 Audi S4", "2012 BMW X5"),
        ("0041-7", "0052-1"),
        ("recycled", "trash", "unknown"),
        ("office/files", "office/pens"),
    ],
)
def test_classes_that_only_sound_like_splits_or_storage(tmp_path, names):
    write(tmp_path, [f"{name}/1.jpg" for name in names])
    assert listing(tmp_path) == [(name.split("/")[-1], "train") for name in names]


def test_unlabelled_test_pictures_beside_a_wrapper(tmp_path):
    write(pets(tmp_path, "pets/pets/{split}/{label}", test="valid"), ["test/test/9.jpg"])
    assert found(tmp_path) == PETS_WITH_VAL


@pytest.mark.parametrize(
    "names",
    [
        ("day1", "day2"),
        ("cam_01", "cam_02", "wren"),
        ("Station north", "Station south"),
        ("CardFord", "CardRidge"),
        ("2019", "2020"),
        ("2024-05", "2024-06"),
        ("01.05.2024", "02.05.2024"),
        ("June 2024", "May 2024"),
        ("Part 4711", "Part 4712"),
        ("test", "train"),
        ("train",),
    ],
)
def test_classes_like_sites_dates_or_splits_need_the_flag(tmp_path, names):
    write(tmp_path, [f"{name}/1.jpg" for name in names])
    assert answers(tmp_path) == {"--class_depth=1": names}


def test_the_question_offers_every_depth(tmp_path):
    write(tmp_path, ["cat/2019/1.jpg", "dog/2020/2.jpg"])
    assert answers(tmp_path) == {
        "--class_depth=1": ("cat", "dog"),
        "--class_depth=2": ("2019", "2020"),
    }


@pytest.mark.parametrize("outer", ["Subject_{}", "study/patient {}/checked", "site{}/2024-05-01"])
@pytest.mark.parametrize("flags", [{}, {"class_depth": -1}])
def test_subjects_around_the_classes_are_groups(tmp_path, caplog, outer, flags):
    caplog.set_level("INFO", "bcn_keras")
    write(tmp_path, [f"{outer.format(n)}/{kind}/1.jpg" for n in (1, 2) for kind in ("cat", "dog")])
    dataset = read(tmp_path, **flags)
    assert (dataset.class_names, dataset.labels.tolist()) == (("cat", "dog"), [0, 1, 0, 1])
    assert [group[-1] for group in dataset.groups] == ["1", "1", "2", "2"]
    assert "as class folders, in the groups" in caplog.text


def test_the_same_folders_inside_several_others_are_a_question(tmp_path):
    write(tmp_path, [f"{who}/{kind}/1.jpg" for who in ("Ada", "Bo") for kind in ("cat", "dog")])
    assert answers(tmp_path) == {
        "--class_depth=1": ("Ada", "Bo"),
        "--class_depth=2": ("Ada/cat", "Ada/dog", "Bo/cat", "Bo/dog"),
        "--class_depth=-1": ("cat", "dog"),
    }
    assert read(tmp_path, class_depth=-1).groups.tolist() == ["Ada", "Ada", "Bo", "Bo"]


def test_a_few_namesakes_in_a_taxonomy_are_classes_of_their_own(tmp_path, caplog):
    caplog.set_level("INFO", "bcn_keras")
    names = ["bird/other", "bird/owl", "mammal/fox", "mammal/other"]
    dataset = read(write(tmp_path, [f"{name}/1.jpg" for name in names]))
    assert dataset.class_names == ("bird/other", "fox", "mammal/other", "owl")
    assert "different classes: bird/other, mammal/other" in caplog.text
    assert "--class_depth=1   gives bird, mammal" in caplog.text


@pytest.mark.parametrize(
    "litter", ["#recycle/cat", "$Recycle.Bin/S-1-5", "@Recycle", "cat/@eaDir", "#snapshot/a/dog"]
)
def test_bins_and_system_folders_are_skipped(tmp_path, litter):
    assert found(write(tmp_path, ["cat/1.jpg", "dog/2.jpg", f"{litter}/9.jpg"])) == PETS[:2]


@pytest.mark.parametrize(
    "name", ["no_label", "Unlabeled", "unlabelled/day1", "_unsorted", "To Sort", "unsure/cat"]
)
def test_unlabelled_folders_are_counted_and_left_out(tmp_path, caplog, name):
    caplog.set_level("INFO", "bcn_keras")
    write(tmp_path, ["cat/1.jpg", "dog/2.jpg", f"{name}/8.jpg", f"{name}/9.jpg"])
    assert found(tmp_path) == found(tmp_path, class_depth=1) == PETS[:2]
    assert f"Left out as unlabelled: the pictures in {name}." in caplog.text
    assert "and 2 unlabelled" in caplog.text


def test_class_depth_makes_classes_of_visits(tmp_path):
    write(tmp_path, ["train/cat/day1/1.jpg", "train/dog/day2/2.jpg"])
    assert read(tmp_path, class_depth=2).class_names == ("day1", "day2")


@pytest.mark.parametrize("pattern", ["{split}", "export/{split}", "{split}/images", "{split}_set"])
def test_classes_that_look_like_splits_are_refused(tmp_path, pattern):
    with pytest.raises(UserError, match=r"look like splits|no class folders"):
        read(pets(tmp_path, pattern, test="valid"))


def test_the_reading_is_reported(tmp_path, caplog):
    caplog.set_level("INFO", "bcn_keras")
    read(write(pets(tmp_path, "{split}/{label}"), ["train/cat/4.CR2", "train/cat/Thumbs.db"]))
    for part in ("as class folders", "2 training pictures", "1 test", "cat (1), dog (1)"):
        assert part in caplog.text
    assert "(.cr2): train/cat/4.CR2." in caplog.text


def test_a_flag_that_the_layout_does_not_read_is_named(tmp_path, caplog):
    touch(tmp_path, "cat/1.jpg", "dog/2.jpg")
    read_dataset(DataOptions(str(tmp_path), label_column="kind", fold=2, class_depth=1))
    assert caplog.messages == ["No effect on data in this layout: --label_column, --fold."]


@pytest.mark.parametrize("wrapper", ["", "pets/"])
def test_class_folders_beside_a_test_folder_are_for_training(tmp_path, wrapper):
    names = ["cat/1.jpg", "dog/2.jpg", "test/cat/3.jpg"]
    assert found(write(tmp_path, [wrapper + name for name in names])) == PETS


def test_a_depth_of_zero_is_refused(tmp_path):
    with pytest.raises(UserError, match="--class_depth=0 names no folder"):
        read(tmp_path, class_depth=0)


def test_numbered_subjects_that_share_few_classes_are_a_question(tmp_path):
    folders = ["P1/fox", "P1/owl", "P2/fox", "P2/hare", "P3/mole"]
    write(tmp_path, [f"{folder}/1.jpg" for folder in folders])
    assert answers(tmp_path)["--class_depth=-1"] == ("fox", "hare", "mole", "owl")
