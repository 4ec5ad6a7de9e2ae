"""No command asks the file system about its pictures one after the other.

Each call about a picture is delayed here, as a network's file system would. The tests count
the calls that the main thread makes itself, and so need no clock.
"""

import builtins
import os
import threading
import time

import pytest

import bcn_keras
from tests.helpers import draw_classes

COUNTS = {"blue": 200, "red": 200}


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    files = sorted(draw_classes(folder / "photos", COUNTS).rglob("*.jpg"))
    rows = [f"photos/{file.parent.name}/{file.name},{file.parent.name}\n" for file in files]
    (folder / "list.csv").write_text("path,label\n" + "".join(rows))
    for file in files:
        (folder / "links" / file.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / "links" / file.parent.name / file.name).symlink_to(file)
    return folder


@pytest.fixture
def lone_calls(monkeypatch):
    """The calls in which the calling thread itself waited for a picture."""
    calls = []

    def delayed(function):
        def call(path, *arguments, **keywords):
            if str(path).endswith(".jpg"):
                if threading.current_thread() is threading.main_thread():
                    calls.append(path)
                time.sleep(0.001)
            return function(path, *arguments, **keywords)

        return call

    for module, name in ((os, "stat"), (os, "lstat"), (builtins, "open")):
        monkeypatch.setattr(module, name, delayed(getattr(module, name)))
    return calls


@pytest.mark.parametrize("source", ["photos", "list.csv", "links"])
def test_training_and_scoring(train, many, tmp_path, source, lone_calls):
    flags = {"recipe": "none", "epochs": 1, "batch_size": 200, "image_size": 16}
    bcn_keras.evaluate_run(train(tmp_path, data=many / source, **flags), split="train")
    assert len(lone_calls) < sum(COUNTS.values()) / 4


@pytest.mark.parametrize("source", ["photos", "list.csv", "photos/*/*.jpg"])
def test_answering(finished_run, many, tmp_path, source, lone_calls):
    run = bcn_keras.open_run(finished_run)
    run.write_predictions(many / source, tmp_path / "answers.csv")
    run.count(many / source, tmp_path / "counts.csv")
    assert len(lone_calls) < sum(COUNTS.values()) / 4
