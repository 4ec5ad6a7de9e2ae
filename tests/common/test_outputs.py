"""No command replaces what the user has changed, or writes beside another job."""

import os

import pytest

import bcn_keras
from bcn_keras.common import outputs
from bcn_keras.common.errors import UserError
from bcn_keras.reports import report
from tests.helpers import draw, read_csv

COMMANDS = {
    "predictions.csv": lambda run, new, out: run.write_predictions(new, out / "predictions.csv"),
    "counts.png": lambda run, new, out: run.count(new, out),
    "review.html": lambda run, new, out: run.review(new, out),
    "0001-0-gradcam.png": lambda run, new, out: run.explain(new, output=out),
    "metrics.json": lambda run, new, out: run.evaluate(output=out),
    "findings.csv": lambda run, new, out: bcn_keras.check(new, out, compare_pictures=False),
    "model.json": lambda run, new, out: run.export(out, format="onnx"),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_an_output_is_replaced_until_the_user_edits_it(finished_run, tmp_path, monkeypatch, name):
    monkeypatch.setattr(report, "render", lambda *_: "")
    draw(tmp_path / "new/red/0.jpg", seed=77)
    arguments = bcn_keras.open_run(finished_run), tmp_path / "new", tmp_path / "out"
    for _ in range(2):
        COMMANDS[name](*arguments)
    file = tmp_path / "out" / name
    file.write_bytes(edited := file.read_bytes() + b" ")
    with pytest.raises(UserError, match=f"{name} holds something else"):
        COMMANDS[name](*arguments)
    assert file.read_bytes() == edited


def test_a_file_that_is_saved_while_predict_runs_is_kept(finished_run, photos, tmp_path):
    run, output = bcn_keras.open_run(finished_run), tmp_path / "out.csv"
    answer = run.outputs
    run.outputs = lambda *given: (output.write_text("mine"), answer(*given))[1]
    with pytest.raises(UserError, match="holds something else"):
        run.write_predictions(photos / "test/red", output)
    assert output.read_text() == "mine"


def test_a_second_predict_on_one_output_is_refused_at_once(finished_run, photos, tmp_path):
    run, output = bcn_keras.open_run(finished_run), tmp_path / "out.csv"
    answer = run.outputs

    def with_a_rival(*given):
        with pytest.raises(UserError, match="Another job is writing"):
            bcn_keras.open_run(finished_run).write_predictions(photos / "test/red", output)
        return answer(*given)

    run.outputs = with_a_rival
    run.write_predictions(photos / "test/red", output)
    assert len(read_csv(output)) == 11
    assert {path.name for path in tmp_path.iterdir()} == {"out.csv", outputs.LEDGER}


def test_a_named_pipe_is_no_picture(finished_run, tmp_path):
    for name in ("a/0.jpg", "b/0.jpg"):
        draw(tmp_path / name, seed=ord(name[0]))
    for name in ("a/p.jpg", "labels.csv"):
        os.mkfifo(tmp_path / name)
    answers = bcn_keras.open_run(finished_run).predict(tmp_path / "a")
    assert [answer.error for answer in answers] == [None, "not a regular file"]
    [finding] = bcn_keras.check(tmp_path, compare_pictures=False)
    assert (finding.kind, finding.detail) == ("damaged", "not a regular file")
    assert bcn_keras.fit(tmp_path, dry_run=True, recipe="quick", weights="none") is None
