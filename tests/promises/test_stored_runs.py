"""What users stored opens in every later release. Never make a `format_N/` again: add to it.

The first holds drawn photos, a tiny random transformer, a finished run, a run that was stopped in
its full stage, a model of every public layer, and the answers that each gave when it was written.
The second holds a run on those photos with parents, a box and corrections, and its answers.
The third holds one with a discard and a changed label, and its answers. Its `with_metadata/` holds
another on photos with EXIF, whose green became lime and whose blue became green.
The fourth holds a run on the first's photos with the Lanczos filter and a blend, and its answers.
"""

import hashlib
import json
import os
import runpy
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import bcn_keras
from bcn_keras.cli import flags
from bcn_keras.dataset.identity import identified
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.jobs import train
from bcn_keras.runs.migrate import comparable_record, read_dataset_of
from bcn_keras.runs.record import FORMAT_VERSION
from bcn_keras.training.recipe.options import TrainOptions
from tests.helpers import draw, draw_classes, normal, python, read_csv, read_json, retag

STORED = Path(__file__).absolute().with_name("format_1")
PROGRAMS = STORED.with_name("programs")


@pytest.fixture
def answers(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "moved"))
    return read_json(STORED / "answers.json")


def assert_answers(run, expected):
    for answer in bcn_keras.predict_files(run, expected):
        labels, scores = expected[answer.path]
        assert answer.labels == tuple(labels)
        assert answer.scores == pytest.approx(scores, abs=1e-3)


def test_a_finished_run_predicts_and_evaluates_as_it_did(answers):
    assert_answers("finished", answers["finished"])
    bcn_keras.open_run("finished").evaluate("photos")
    before, now = (
        read_json(Path(at, "metrics.json")) for at in ("finished", "finished/evaluation")
    )
    assert now["per_class"] == before["per_class"]


def test_a_stopped_run_resumes_to_the_same_answers(answers, caplog):
    with caplog.at_level("INFO", "bcn_keras"):
        train.train(flags.parse(TrainOptions, ["--flagfile=stopped.flags", "--workdir=stopped"]))
    assert "Going on from the checkpoint at step 3" in caplog.text
    assert_answers("stopped", answers["stopped"])


def test_a_users_model_of_every_layer_opens(answers):
    import bcn_keras.layers
    import bcn_keras.losses  # noqa: F401

    model = keras.saving.load_model("layers.keras")
    np.testing.assert_allclose(model(normal(1, 4, 4, 4)), answers["layers"], atol=1e-4)


def test_a_released_flagfile_trains_the_model_that_it_named(answers):
    given = flags.parse(TrainOptions, ["--flagfile=finished/run.flags"])
    bcn_keras.fit(**given | {"data": "photos", "backbone": "backbone", "workdir": "again"})
    assert_answers("again", answers["finished"])


def test_programs_written_against_the_release_run(answers):
    path, (labels, _) = next(iter(answers["finished"].items()))
    printed = python(PROGRAMS / "stored_model.py", path).stdout
    assert printed.split() == [path, *labels[:2], "True", "None"]
    pytest.importorskip("keras_cv")
    model = runpy.run_path(PROGRAMS / "own_fit.py")["model"]
    assert np.isfinite(model.history.history["loss"]).all()


def test_a_finished_run_leaves_novel_empty_and_joins_the_loop(answers, caplog):
    run = bcn_keras.open_run("finished")
    run.write_predictions("photos/test", "out.csv", target_precision=1)
    assert {(row["novel"], row["unsure"]) for row in read_csv(Path("out.csv"))} == {("", "true")}
    assert "kept no held-out answers" in caplog.text
    served = tf.saved_model.load(run.export()).signatures["serving_default"]
    assert served.structured_outputs.keys() == {"labels", "scores", "unsure", "valid", "note"}
    assert run.review(draw(Path("new/gold/0.png"), (230, 200, 0))).exists()
    shutil.copytree("new", "photos/train", dirs_exist_ok=True)
    more = bcn_keras.fit("photos", "more", add_to="finished")
    assert more.class_names == ["blue", "gold", "green", "red"]


def test_a_run_of_format_2_gives_all_its_answers(answers):
    run = bcn_keras.open_run(shutil.copytree(STORED.with_name("format_2") / "finished", "second"))
    for precision, expected in read_json(STORED.with_name("format_2") / "answers.json").items():
        pictures = [*sorted(Path("photos").glob("*/*/*.png")), np.zeros((9, 9))]
        for answer, stored in zip(
            run.predict(pictures, target_precision=float(precision)), expected, strict=True
        ):
            label, score, _, novel, _ = stored  # Its few held-out answers prove no precision.
            assert (answer.label, answer.novel, answer.unsure) == (label, novel, True)
            assert answer.score == pytest.approx(score, abs=1e-3)
    assert {each.unsure for each in run.predict(pictures)} == {True}
    laxer = run.predict(pictures, target_precision=0)
    assert {each.unsure for each in laxer} == {False, True}
    assert any(each.parent for each in laxer)
    assert run.dataset().counts().tolist() == run.record.class_counts


def test_a_run_of_format_1_knows_its_pictures_by_its_fingerprint(answers):
    run = bcn_keras.open_run("finished")
    shutil.move("photos", "elsewhere")
    metrics = run.evaluate("elsewhere", split="all")
    assert (metrics["num_images"], metrics["caveats"][1:]) == (run.metrics["num_images"], [])
    assert metrics["left_out"]["seen_in_training"] == sum(run.record.class_counts)


def test_a_run_of_format_2_keeps_its_labels_when_its_pictures_come_again(answers):
    shutil.copytree(STORED.with_name("format_2") / "finished", "second")
    stored = map(json.loads, Path("second/pictures.jsonl").read_text().splitlines())
    expected = {(x["path"].removeprefix("/project/"), x["label"], x["split"]) for x in stored}
    shutil.copy("photos/train/blue/1.png", draw(Path("red/new.png")).with_name("blue.png"))
    run = bcn_keras.fit("red", "third", add_to="second")
    now = {(os.path.relpath(x.path), x.label, x.split) for x in run.dataset().records()}
    assert now == expected | {("red/new.png", "red", "train")}
    assert run.record.format_version == FORMAT_VERSION


def test_a_run_of_format_2_gets_its_discards_back_but_takes_no_namesakes(answers):
    run = shutil.copytree(STORED.with_name("format_2") / "finished", Path("second"))
    record, file = read_json(run / "run.json"), Path("c.csv").absolute()
    record["flags"]["corrections"] = str(file)
    (run / "run.json").write_text(json.dumps(record))
    file.write_text("path,label,action\n/project/photos/train/blue/3.png,,discard\n")
    table = bcn_keras.open_run(run).dataset()
    assert table.paths[table.labels < 0].tolist() == [os.path.abspath("photos/train/blue/3.png")]
    draw(Path("photos/train/red/0.png"))
    assert not len(bcn_keras.open_run(run).dataset().usable())


def test_an_old_job_is_the_same_job_though_its_boxes_had_other_digests(answers):
    picture, box = Path("photos/train/blue/0.png"), (0.0, 0.0, 2.0, 2.0)
    table = Dataset.from_records(identified([Record(str(picture), "a", box=box)]))
    old = hashlib.sha256(picture.read_bytes() + b"0 0 2 2").hexdigest()[:32]
    columns = np.int32(0).tobytes() + np.array("train", "U5").tobytes() + np.int32(-1).tobytes()
    expected = hashlib.sha256(f"('a',){old}".encode() + columns).hexdigest()
    stored = bcn_keras.open_run("finished").record
    assert (
        comparable_record(stored, stored, table).data_fingerprint == expected != table.fingerprint()
    )


def test_a_run_of_format_3_keeps_its_decisions_and_knows_its_twins(answers):
    run = bcn_keras.open_run(shutil.copytree(STORED.with_name("format_3") / "finished", "third"))
    assert_answers("third", read_json(STORED.with_name("format_3") / "answers.json"))
    with Image.open("photos/train/red/0.png") as picture:
        picture.save("photos/test/red/again.bmp")
    assert run.evaluate("photos")["left_out"]["seen_in_training"] == 1
    table = bcn_keras.fit("photos/train", "fourth", add_to="third").dataset().records()
    decided = {os.path.relpath(x.path): x.label for x in table if x.labelled_by == "review"}
    assert decided == {"photos/train/blue/0.png": "", "photos/train/blue/1.png": "green"}


def test_a_run_of_format_4_keeps_its_answers_and_passes_on_its_filter(answers):
    shutil.copytree(STORED.with_name("format_4") / "finished", "fourth")
    assert_answers("fourth", read_json(STORED.with_name("format_4") / "answers.json"))
    assert bcn_keras.fit("photos", "fifth", add_to="fourth").pictures.resampling == "lanczos"


@pytest.fixture
def with_metadata(answers):
    shutil.copytree(STORED.with_name("format_3") / "with_metadata", ".", dirs_exist_ok=True)
    record = read_json(Path("renamed/run.json"))
    record["flags"]["rename"] = os.path.abspath("names.csv")
    Path("renamed/run.json").write_text(json.dumps(record))


def decisions_of(run):
    table = run.dataset().records()
    assert not any(record.problem for record in table)
    return {os.path.relpath(x.path): x.label for x in table if x.labelled_by == "review"}


@pytest.mark.parametrize("changed", [(), ("xmp",), ("xmp", "exif")])
def test_a_run_of_format_3_keeps_its_decisions_when_its_photos_are_tagged(with_metadata, changed):
    for photo in Path("tagged").rglob("*.jpg"):
        is_discard = photo == Path("tagged/train/blue/0.jpg")  # It has no thumbnail to go by.
        retag(photo, *changed[:1] if is_discard or "test" in photo.parts else changed)
    old = bcn_keras.open_run("renamed")
    run = bcn_keras.fit("tagged", "later", add_to="renamed")
    assert decisions_of(run) == {"tagged/train/blue/0.jpg": "", "tagged/train/blue/1.jpg": "red"}
    assert (run.class_names, run.record.class_counts) == (["green", "lime", "red"], [2, 4, 5])
    assert (run.record.class_counts, len(run.dataset())) == (old.record.class_counts, 15)


def test_corrections_and_draws_of_format_3_hold_for_photos_that_have_been_tagged(with_metadata):
    for photo in (*Path("tagged").rglob("*.jpg"), *Path("card").iterdir()):
        retag(photo, "xmp")
    flags = {"backbone": "backbone", "image_size": 16, "recipe": "quick", "head": "token"}
    run = bcn_keras.fit("tagged", "afresh", corrections="tagged.csv", **flags)
    assert decisions_of(run) == {"tagged/train/blue/0.jpg": "", "tagged/train/blue/1.jpg": "red"}
    picks = read_csv(bcn_keras.open_run("renamed").review("card", "picks.csv"))
    assert sum("card" in row["path"] for row in picks) == 1  # The audit has the other two.


def test_a_job_of_format_3_on_photos_with_exif_is_still_that_job(with_metadata, caplog):
    given = flags.parse(TrainOptions, ["--flagfile=renamed/run.flags", "--workdir=renamed"])
    given |= {"data": "tagged", "backbone": "backbone"}
    with caplog.at_level("INFO", "bcn_keras"):
        train.train(given | {"corrections": "tagged.csv", "rename": "names.csv"})
    assert "already finished" in caplog.text


def test_a_stopped_job_of_format_3_keeps_the_hold_out_that_it_has_not_trained_on(
    train, tmp_path, monkeypatch
):
    flags = {"data": draw_classes(tmp_path / "data", {"red": 60, "blue": 60}), "head_epochs": 1}
    monkeypatch.setattr("bcn_keras.training.hold_out.has_begun_in_older_format", lambda _: True)
    first = train(tmp_path / "run", **flags)
    held_out = [row["path"] for row in read_csv(first / "predictions.csv")]
    monkeypatch.undo()
    record = read_json(first / "run.json") | {"finished": False, "format_version": 3}
    (first / "run.json").write_text(json.dumps(record))
    resumed, new = (train(tmp_path / name, **flags) for name in ("run", "new"))
    assert [row["path"] for row in read_csv(resumed / "predictions.csv")] == held_out
    assert [row["path"] for row in read_csv(new / "predictions.csv")] != held_out


def test_a_job_that_began_on_whole_pictures_is_that_job_without_its_boxes(answers, caplog):
    rows = (f"{x},{x.parent.name},{x.parts[1]},0 0 2 2" for x in Path("photos").glob("*/*/*.png"))
    Path("boxes.csv").write_text("\n".join(["path,label,split,box", *rows]))
    given = flags.parse(TrainOptions, ["--flagfile=finished/run.flags", "--workdir=finished"])
    given |= {"data": "boxes.csv", "backbone": "backbone"}
    with pytest.raises(bcn_keras.UserError, match="pictures, labels or splits have changed"):
        train.train(given)
    with caplog.at_level("INFO", "bcn_keras"):
        train.train(given | {"boxes": False})
    assert "already finished" in caplog.text


def assert_finds(data, records):
    """Passes the stored run off as one that the last release trained on those records."""
    table, file = Dataset.from_records(identified(records)), Path("finished/run.json")
    stored = read_json(file) | {"class_names": table.class_names}
    stored["data_fingerprint"] = table.fingerprint()
    stored["flags"] |= {"data": data, "boxes": True}
    file.write_text(json.dumps(stored))
    found = read_dataset_of(Path("finished")).records()
    expected = {(os.path.abspath(x.path), x.label, x.split, x.group, ()) for x in records}
    assert {(x.path, x.label, x.split, x.group, x.box) for x in found} == expected


@pytest.mark.parametrize(
    "classes",
    [
        "cat/black cat/tan dog/black dog/tan",
        "cam_01 cam_02",
        "fox no_label owl #recycle",
        "subject_1/fox subject_1/owl subject_2/fox subject_2/owl",
    ],
)
@pytest.mark.parametrize("splits", [[""], ["train", "test"]])
def test_an_old_run_finds_folders_that_are_now_read_otherwise(answers, caplog, classes, splits):
    records = [
        Record(str(draw(Path("old", split, name, "1.png"))), name, split or "train")
        for split in splits
        for name in classes.split()
    ]
    assert_finds("old", records)
    assert "keeps no list" not in caplog.text


def test_an_old_run_finds_cocos_whole_pictures(answers, caplog):
    names = ["fox", "unsure"] * 3
    records = [Record(str(draw(Path(f"{i}.png"))), x, group=f"s{i}") for i, x in enumerate(names)]
    coco = {
        "images": [
            {"id": x.path, "file_name": x.path, "seq_id": x.group, "location": i // 2}
            for i, x in enumerate(records)
        ],
        "categories": [{"id": name, "name": name} for name in names[:2]],
        "annotations": [
            {"image_id": x.path, "category_id": x.label, "bbox": [1, 1, 4, 4]} for x in records
        ],
    }
    Path("set.json").write_text(json.dumps(coco))
    assert_finds("set.json", records)
    assert "keeps no list" not in caplog.text
