"""A picture is its contents, a unit lies on one side, and a decision lasts."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bcn_keras
from bcn_keras.common.cache import show_cache
from bcn_keras.common.errors import UserError
from bcn_keras.images.digests import picture_digest
from bcn_keras.jobs import finalize
from bcn_keras.readers.formats.xmp import keywords_of
from bcn_keras.reports import report
from tests.helpers import COLOURS, draw, draw_classes, read_csv, retag

QUICK = {"head": "average", "l2": 0.5, "fit_mirrored": False}


@pytest.fixture
def data(tmp_path):
    draw_classes(tmp_path / "data/train", dict.fromkeys(COLOURS, 6))
    draw_classes(tmp_path / "data/test", dict.fromkeys(COLOURS, 3), seed=1)
    return tmp_path / "data"


@pytest.fixture
def start(train, data, tmp_path):
    return lambda **flags: bcn_keras.open_run(
        train(tmp_path / "first", **{"data": str(data)} | QUICK | flags)
    )


@pytest.fixture
def add(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render", lambda *_: "")

    def added(run, data="", corrections=None, **flags):
        number = len(list(tmp_path.glob("run-*")))
        if corrections:
            flags["corrections"] = file = tmp_path / f"{number}.csv"
            lines = (f"{path},{label},{'' if label else 'discard'}" for path, label in corrections)
            file.write_text("\n".join(["path,label,action", *lines]))
        return bcn_keras.fit(data, tmp_path / f"run-{number}", add_to=run.folder, **flags)

    return added


def digest(path):
    return picture_digest(Path(path).read_bytes())


def offered(run, images, page):
    try:
        text = run.review(images, page).read_text()
    except UserError as error:
        if "no new picture" in str(error) or "--images is missing" in str(error):
            return []
        raise
    return [each["path"] for each in json.loads(re.search('json">(.*)</s', text)[1])["pictures"]]


def test_copies_under_train_and_unreadable_files_stand_beside_the_figure(start, data):
    shutil.copy(data / "test/red/0.jpg", data / "train/red/renamed.jpg")
    for name in ("blue", "green"):
        (data / f"test/{name}/1.jpg").write_text("cut off")
    run = start(report=True)
    assert run.metrics["left_out"] == {"unreadable": 2, "seen_in_training": 1}
    assert run.metrics["num_images"] == 6
    report = (run.folder / "report.html").read_text()
    assert len(run.metrics["caveats"]) == 2
    assert all(caveat in report for caveat in run.metrics["caveats"])
    assert re.search(
        r"Left out: pictures that cannot be read \(2\), and pictures .* \(1\)", repr(run)
    )
    batches = bcn_keras.load_dataset(data, "test", image_size=32)
    assert sum(len(labels) for _, labels in batches) == 6


def test_a_test_split_that_has_leaked_whole_is_not_reported(start, data):
    shutil.copytree(data / "test", data / "train", dirs_exist_ok=True)
    metrics = start().metrics
    assert metrics["split"] == "folds"
    assert metrics["caveats"][0].startswith("9 of the 9 test pictures count in no figure")


def test_pictures_that_were_saved_again_are_left_out_too(birds, tmp_path, add):
    data, again = shutil.copytree(birds, tmp_path / "birds"), tmp_path / "again"
    for source in sorted(data.glob("test/*/*.jpg"))[::6]:
        with Image.open(source) as picture:
            picture.resize((200, 200)).save(
                data / "train" / source.parent.name / "x.jpg", quality=85
            )
    run = bcn_keras.fit(data, tmp_path / "run", recipe="quick", image_size=112, head="token")
    assert (run.metrics["num_images"], run.metrics["left_out"]["seen_in_training"]) == (25, 5)

    shutil.copytree(data / "test", again)
    shutil.rmtree(data)
    assert run.evaluate(again)["num_images"] == 25


def test_evaluate_scores_no_training_picture(start, data, tmp_path, add):
    run = start()
    assert run.evaluate(data, split="all")["left_out"]["seen_in_training"] == 18
    with pytest.raises(UserError, match="No picture is left to score"):
        run.evaluate(shutil.copytree(data / "train", tmp_path / "copy"))


def test_a_confirmed_label_is_doubted_no_more(start, data, tmp_path, add):
    draw_classes(data / "train", dict.fromkeys(COLOURS, 16))
    odd = draw(data / "train/blue/odd.jpg", COLOURS["green"], 77)
    run = start()
    assert offered(run, "", tmp_path / "page.html") == [str(odd)]
    run = add(run, corrections=[(odd, "blue")])
    assert offered(add(run, data), "", tmp_path / "page.html") == []


def test_a_run_from_an_archive_outlasts_the_cache(start, data, tmp_path, add, empty_cache):
    run = start(data=shutil.make_archive(tmp_path / "packed", "zip", data))
    shutil.rmtree(data)
    for count, seed in ((7, 5), (8, 6)):
        show_cache(clear=True)
        run = add(run, draw(tmp_path / f"{seed}/red/0.jpg", COLOURS["red"], seed * 100).parent)
        assert run.record.class_counts == [6, 6, count]


def test_a_project_that_has_moved_finds_its_pictures(start, tmp_path, tmp_path_factory, add):
    start()
    moved = tmp_path_factory.mktemp("elsewhere")
    for name in ("first", "data"):
        shutil.move(tmp_path / name, moved)
    assert bcn_keras.open_run(moved / "first").evaluate()["num_images"] == 9


@pytest.mark.parametrize("flags", [{"recipe": "quick"}, {"recipe": "quick", "head_epochs": 1}])
def test_nothing_that_the_backbone_has_seen_calibrates(start, tmp_path, add, monkeypatch, flags):
    old = start(recipe="none", epochs=1, val_fraction=0.0)
    calibrated_on, held_out = [], finalize._calibration_set

    def spy(fitted, train, near_duplicates):
        folds = fitted.folds and fitted.folds.held_out
        part = train.take(np.asarray(folds.rows)) if folds else fitted.dataset.split("val")
        calibrated_on.extend(part.digests)
        return held_out(fitted, train, near_duplicates)

    monkeypatch.setattr(finalize, "_calibration_set", spy)
    new = draw_classes(tmp_path / "new", dict.fromkeys(COLOURS, 12), seed=2)
    assert add(old, new, **flags).record.calibrated_on
    assert calibrated_on
    assert {*calibrated_on} <= set(map(digest, new.rglob("*.jpg")))

    run = add(old, draw(tmp_path / "one/red/0.jpg", COLOURS["red"], 99).parent, **flags)
    assert run.record.calibrated_on is None
    assert any("not calibrated" in caveat for caveat in run.metrics["caveats"])


class World:
    """A user's folders, and what should be true of them, kept by the pictures' digests.

    The folders keep their colours' names, whatever the classes are renamed to.
    """

    def __init__(self, run, add, data, seed):
        self.run, self.add_to, self.data, self.rng = run, add, data, np.random.default_rng(seed)
        self.root, self.pool, self.made = data.parent, data.parent / "pool", 0
        self.labels = {digest(file): file.parent.name for file in data.rglob("*.jpg")}
        self.tested = set(map(digest, data.glob("test/*/*.jpg")))
        self.trained = self.labels.keys() - self.tested
        self.names = {colour: colour for colour in COLOURS}
        self.decided, self.in_sidecars = {}, {}
        for _ in range(4):
            self.photograph(self.pool)

    def pick(self, choices):
        choices = sorted(choices)
        return choices[self.rng.integers(len(choices))]

    def name(self, folder):
        """Cameras reuse their names, so each new file has that of some other picture."""
        self.made += 1
        (folder := folder / f"day{self.made}").mkdir(parents=True)
        return folder / f"{self.rng.integers(3)}.jpg"

    def photograph(self, folder, colour="red"):
        return draw(self.name(folder), COLOURS[colour], 5000 + self.made)

    def files(self):
        return [*self.data.rglob("*.jpg"), *self.pool.rglob("*.jpg")]

    def copy(self):
        source = self.pick(self.data.glob("test/**/*.jpg"))
        label = source.relative_to(self.data).parts[1]
        shutil.copy(source, self.name(self.pick([self.pool, self.data / "train" / label])))

    def move(self):
        self.data = self.data.rename(self.root / f"moved-{self.name(self.pool).parent.name}")
        self.add()

    def add(self):
        colour = self.pick(COLOURS)
        photo = self.photograph(self.data / "train" / colour, colour)
        self.labels[digest(photo)] = self.names[colour]
        self.run = self.add_to(self.run, self.data)

    def correct(self, label=None):
        file, label = (
            self.pick(self.files()),
            self.pick(self.names.values()) if label is None else label,
        )
        is_test_label = digest(file) in self.tested and self.labels[digest(file)] != label
        self.labels[digest(file)] = self.decided[digest(file)] = label
        self.run = self.add_to(
            self.run, corrections=[(file, label), ("gone/0.jpg", self.names["red"])]
        )
        assert is_test_label == any("test labels" in x for x in self.run.metrics["caveats"])

    def discard(self):
        self.correct("")

    def rename(self):
        """One class takes the name of another, which gets a new one or the first one's."""
        one, other = self.rng.choice(sorted(self.names.values()), 2, replace=False)
        self.made += 1
        renames = {one: other, other: self.pick([one, f"kind {self.made}"])}
        rows = (f"{old},{new}" for old, new in renames.items())
        (file := self.root / f"names-{self.made}.csv").write_text("\n".join(["old,new", *rows]))
        for labels in (self.names, self.labels, self.decided):
            labels.update({key: renames.get(label, label) for key, label in labels.items()})
        self.run = self.add_to(self.run, rename=file)

    def tag(self):
        for file in self.files():
            retag(file, self.pick(["xmp", "exif"]))

    def corrections_of(self, labels):
        rows = (f"{file},{label or 'discard'}" for file, label in labels.items())
        (file := self.root / "decided.csv").write_text("\n".join(["path,label", *rows]))
        return file

    def file(self):
        """A label goes into a sidecar, and outlasts the guesses of this and every later run."""
        photo, label = self.pick(self.pool.rglob("*.jpg")), self.pick(self.names.values())
        self.in_sidecars[photo] = label
        for corrections in (self.corrections_of({photo: label}), None):
            output = self.root / "answers.csv"
            self.run.write_predictions(self.pool, output, corrections=corrections, xmp=True)

    def burst(self):
        """A discarded frame leaves the answer to the others, until all are discarded."""
        first = self.photograph(self.root / "bursts", "blue")
        others = [draw(first.with_name(f"next{i}.jpg"), COLOURS["red"], i) for i in range(2)]

        def label(images, discarded):
            output, discards = self.root / "burst.csv", dict.fromkeys(discarded, "")
            flags = {"corrections": self.corrections_of(discards)} if discards else {}
            self.run.write_predictions(images, output, per_group=True, **flags)
            [row] = read_csv(output)
            return row["label"], row["score"]

        assert label(first.parent, [first]) == label(",".join(map(str, others)), [])
        assert label(first.parent, [first, *others]) == ("", "")

    def review(self):
        paths = offered(self.run, f"{self.pool},{self.data}", self.root / "page.html")
        doubted = {each["digest"] for each in self.run.record.doubted_labels}
        unlabelled = set(map(digest, self.files())) - self.labels.keys()
        assert set(map(digest, paths)) <= unlabelled | (doubted - self.tested)

    def evaluate(self):
        self.run.evaluate(self.data, split="all", output=self.root / "scores")
        self.assert_fair(self.root / "scores")

    def assert_fair(self, folder):
        scored = {digest(row["path"]) for row in read_csv(folder / "predictions.csv")}
        assert scored
        assert not scored & self.trained

    def check(self):
        table = self.run.dataset().records()
        assert {(each.digest, each.label) for each in table} == self.labels.items()
        assert all(digest(each.path) == each.digest for each in table if each.label)
        assert {each.digest for each in table if each.split == "test"} == self.tested
        self.trained = {key for key, label in self.labels.items() if label} - self.tested
        assert sum(self.run.record.class_counts) == len(self.trained)
        self.assert_fair(self.run.folder)
        assert {x.digest: x.label for x in table if x.labelled_by == "review"} == self.decided
        for photo in self.pool.rglob("*.jpg"):
            expected = {(self.in_sidecars[photo],)} if photo in self.in_sidecars else set()
            assert keywords_of(photo, [*photo.parent.glob(f"{photo.name}.xmp")]) == expected


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_keeps_the_splits_the_decisions_and_the_labels(start, add, data, seed):
    world = World(start(), add, data, seed)
    steps = ["copy", "copy", "move", "correct", "correct", "discard", "add", "review", "evaluate"]
    steps += ["rename", "rename", "tag", "tag", "file", "file", "burst"]
    for step in (*world.rng.permutation(steps), "add", "review"):
        getattr(world, step)()
        world.check()
