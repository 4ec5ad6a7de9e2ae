"""`distill`, with a tiny student."""

import dataclasses
import shutil
import types

import numpy as np
import pytest
from PIL import Image

import bcn_keras
from bcn_keras.dataset.pool import PseudoLabels, check_pool
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.jobs.teacher import Teacher
from bcn_keras.readers.options import ImagesOptions
from bcn_keras.readers.unlabelled import list_unlabelled_pool
from bcn_keras.training.tuning import checkpoints
from bcn_keras.training.tuning.sampling import Sampler
from bcn_keras.training.tuning.step import Stage
from tests.helpers import COLOURS, draw_classes, read_csv, read_json, top_scores


@pytest.fixture(scope="module")
def season(photos, tmp_path_factory):
    """30 new pictures, a test picture's copy, and one that was saved again."""
    folder = draw_classes(tmp_path_factory.mktemp("season"), dict.fromkeys(COLOURS, 10), seed=7)
    shutil.copy(photos / "test/red/0.jpg", folder / "copy.jpg")
    Image.open(photos / "test/blue/1.jpg").save(folder / "again.png")
    return folder


@pytest.fixture
def distill(finished_run, tiny_resnet, season, monkeypatch):
    monkeypatch.setattr("bcn_keras.reports.student.MAX_PICTURES_TIMED", 20)
    monkeypatch.setattr("bcn_keras.reports.report.render", lambda *_: "")
    small = {"backbone": tiny_resnet, "image_size": 32, "epochs": 12, "unlabelled": season}
    return lambda output, **flags: bcn_keras.open_run(finished_run).distill(output, **small | flags)


def test_a_student_is_a_whole_run_that_has_seen_no_test_picture(distill, photos, tmp_path, caplog):
    with caplog.at_level("INFO", "bcn_keras"):
        student = distill(tmp_path / "small")
    assert student.record.unlabelled_used == 30
    assert "again.png" in caplog.text
    assert (student.metrics["split"], student.metrics["num_images"]) == ("test", 35)
    assert student.metrics["balanced_accuracy"] > 0.9
    assert student.record.calibrated_on == "val"
    table = student.dataset()
    assert 0 < np.sum(table.seen_by == "backbone") < np.sum(table.splits == "train")
    both = read_json(student.folder / "distillation.json")
    assert both["student"]["bytes"] == (student.folder / "model.keras").stat().st_size
    assert all(words in caplog.text for words in ("Teacher", "Student", "Pictures a second"))
    assert student.predict(photos / "test/green/0.jpg")[0].label == "green"
    assert student.export(format="onnx").exists()
    with pytest.raises(bcn_keras.UserError, match=r"unlabelled pictures .* Give a new --output"):
        distill(tmp_path / "small", max_unlabelled=5)


def test_a_stopped_job_goes_on_to_the_same_student(distill, tmp_path, monkeypatch, caplog):
    whole, save = distill(tmp_path / "whole", epochs=2), checkpoints.Checkpointer.save

    def save_and_stop(self, *state):
        save(self, *state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(checkpoints.Checkpointer, "save", save_and_stop)
        distill(tmp_path / "cut", epochs=2, checkpoint_minutes=0)
    with caplog.at_level("INFO", "bcn_keras"):
        resumed = distill(tmp_path / "cut", epochs=2)
    assert "checkpoint at step 1." in caplog.text
    np.testing.assert_allclose(top_scores(resumed.folder), top_scores(whole.folder), atol=1e-3)


def test_a_student_remembers_its_teachers_audit(finished_run, tiny_resnet, season, tmp_path):
    teacher = bcn_keras.open_run(shutil.copytree(finished_run, tmp_path / "teacher"))
    audit = read_csv(teacher.review(season, tmp_path / "audit.csv", audit=5))
    student = teacher.distill(tmp_path / "student", backbone=tiny_resnet, image_size=32, epochs=1)
    picks = read_csv(student.review(season, tmp_path / "picks.csv"))
    assert picks
    assert not {row["digest"] for row in audit} & {row["digest"] for row in picks}


def test_the_teachers_folder_is_never_written_to(distill, finished_run):
    with pytest.raises(bcn_keras.UserError, match="is the run itself"):
        distill(finished_run)


def test_labels_are_certain_and_guesses_are_not():
    pool = Dataset.from_records(Record(name) for name in "ab")
    guesses = PseudoLabels(pool, np.array([[0.6, 0.4], [0.1, 0.9]]))
    stage = types.SimpleNamespace(sampler=Sampler(np.array([1, 0, 0, 1]), 3), pseudo_labels=guesses)
    targets = Stage.targets(stage, rows=np.array([3, 0, 2]))
    np.testing.assert_allclose(targets, [[0.1, 0.9], [0, 1], [0.6, 0.4]])


def test_the_pseudo_labels_owe_nothing_to_a_held_out_picture(finished_run, season):
    run = bcn_keras.open_run(finished_run)
    table = run.dataset()
    train = dataclasses.replace(table, seen_by=np.full_like(table.seen_by, "")).split("train")
    pool = check_pool(
        list_unlabelled_pool(ImagesOptions(str(season / "red")), None, table, 10, 0), table
    )
    red, teacher = run.class_names.index("red"), Teacher(run, table)
    assert (teacher.pseudo_label(pool, train).probabilities.argmax(axis=1) == red).all()
    # Held out, the red pictures must leave no trace.
    without = teacher.pseudo_label(pool, train.take(train.labels != red))
    assert (without.probabilities.argmax(axis=1) != red).all()


def test_a_tuned_teachers_student_holds_out_what_the_teacher_did(distill, season, tmp_path):
    teacher = distill(tmp_path / "teacher", epochs=1)
    small = {"backbone": teacher.record.flags["backbone"], "image_size": 32, "epochs": 1}
    student = teacher.distill(tmp_path / "student", unlabelled=season, seed=5, **small)
    np.testing.assert_array_equal(student.dataset().seen_by, teacher.dataset().seen_by)


def test_a_teacher_whose_adapters_were_dropped_can_forget(train, tiny_siglip, tmp_path):
    flags = {"backbone": tiny_siglip, "head": "token", "adapter_rank": 2, "adapter_epochs": 1}
    run = bcn_keras.open_run(train(tmp_path, learning_rate=0, **flags))
    assert run.record.history
    assert Teacher(run, run.dataset()).can_forget
