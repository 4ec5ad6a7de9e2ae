"""A season on several replicas, and on two real workers on the loopback address."""

import shutil
import time

import pytest

import bcn_keras
from bcn_keras.common import parallel
from tests.helpers import cached_features, draw_classes, finish, python, read_csv

# The second worker stops answering after its first exchange, so that it can be killed in mid-job.
STALLING = """
import itertools, runpy, time
from bcn_keras.runs.stored_run import StoredRun
answers = StoredRun.answers
def stalling(*arguments, **keywords):
    yield from itertools.islice(answers(*arguments, **keywords), 100)
    time.sleep(999)
StoredRun.answers = stalling
runpy.run_module("bcn_keras.predict", run_name="__main__")
"""


@pytest.fixture(scope="module")
def season(tmp_path_factory):
    folder = draw_classes(tmp_path_factory.mktemp("season"), {"red": 150, "blue": 150}, seed=7)
    (folder / "red/broken.jpg").write_text("no picture")
    return folder


@pytest.fixture(scope="module")
def expected(finished_run, season, tmp_path_factory):
    output = tmp_path_factory.mktemp("alone") / "answers.csv"
    bcn_keras.open_run(finished_run).write_predictions(season, output, target_precision=0.5)
    return read_csv(output)


def assert_same_rows(output, expected):
    for row, wanted in zip(read_csv(output), expected, strict=True):
        for name, cell in wanted.items():
            if name.startswith("score") and cell:
                assert float(row[name]) == pytest.approx(float(cell), abs=1e-4)
            else:
                assert row[name] == cell


def test_pictures_that_other_processes_decode_get_the_same_answers(
    finished_run, season, expected, tmp_path, empty_cache, monkeypatch
):
    monkeypatch.setattr(parallel, "MIN_ITEMS_FOR_PROCESSES", 0)
    monkeypatch.setattr("bcn_keras.dataset.pictures.open_picture", None)  # In this process.
    run = bcn_keras.open_run(finished_run)
    run.write_predictions(season, tmp_path / "answers.csv", target_precision=0.5)
    assert_same_rows(tmp_path / "answers.csv", expected)


def test_three_replicas_give_the_same_answers(
    finished_run, season, expected, tmp_path, empty_cache
):
    flags = [f"--workdir={finished_run}", f"--images={season}", "--target_precision=0.5"]
    python("-m", "bcn_keras.predict", *flags, "--cpu_replicas=3", cwd=tmp_path)
    assert_same_rows(tmp_path / "predictions.csv", expected)


def test_two_workers_answer_each_picture_once_and_survive_a_kill(
    start_workers, finished_run, season, expected, tmp_path
):
    elsewhere = shutil.copytree(season, tmp_path / "another disk")
    flags = [f"--workdir={finished_run}", "--target_precision=0.5"]
    chiefs = [*flags, f"--images={season}", f"--output={tmp_path}/out/answers.csv"]
    others = [*flags, f"--images={elsewhere}", f"--output={tmp_path}/unused/answers.csv"]
    command = ["-m", "bcn_keras.predict"]

    chief, other = start_workers([*command, *chiefs], ["-c", STALLING, *others])
    while sum(file.read_text().count("\n") for file in tmp_path.glob("out/.*.partial")) < 129:
        assert chief.poll() is None, chief.communicate()
        time.sleep(0.05)
    other.kill()
    assert "Error: Another worker has stopped" in finish(chief, check=False).stderr

    chief, other = map(finish, start_workers([*command, *chiefs], [*command, *others]))
    assert "Going on after the 128 rows" in chief.stdout
    assert_same_rows(tmp_path / "out/answers.csv", expected)
    assert not (tmp_path / "unused").exists()
    shares = [cached_features(tmp_path / f"cache{index}", "mean") for index in (0, 1)]
    assert [len(keys) for [keys] in shares] == [pytest.approx(150, abs=1)] * 2


def test_two_workers_count_as_one_does(start_workers, finished_run, season, tmp_path):
    bcn_keras.open_run(finished_run).count(season, tmp_path / "alone.csv", by="folder")
    command = ["-m", "bcn_keras.count", f"--workdir={finished_run}", f"--images={season}"]
    command += ["--by=folder", f"--output={tmp_path}/shared.csv"]
    for worker in start_workers(command, command):
        finish(worker)
    assert read_csv(tmp_path / "shared.csv") == read_csv(tmp_path / "alone.csv")


def test_workers_with_other_pictures_are_refused(start_workers, finished_run, season, tmp_path):
    command = ["-m", "bcn_keras.predict", f"--workdir={finished_run}", f"--output={tmp_path}/a.csv"]
    workers = start_workers(*([*command, f"--images={season}/{name}"] for name in ("red", "blue")))
    for worker in workers:
        assert "--images of worker 1 differs" in finish(worker, check=False).stderr
