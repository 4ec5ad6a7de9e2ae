import shutil

import pytest

import bcn_keras
from bcn_keras.errors import UserError
from bcn_keras.runs import run as answering
from tests.helpers import COLOURS, draw, read_csv


def predict(run, images, output, **flags):
    bcn_keras.open_run(run).write_predictions(images, output, **flags)
    return read_csv(output)


def test_bad_pictures_get_a_row_and_the_rest_an_answer(finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(answering, "CHUNK", 2)
    monkeypatch.chdir(tmp_path)
    draw(tmp_path / "=1+1/a.TIFF", COLOURS["red"])
    whole = draw(tmp_path / "=1+1/b.jpg", COLOURS["blue"]).read_bytes()
    (tmp_path / "=1+1/c.jpg").write_bytes(whole[:-300])
    (tmp_path / "=1+1/d.png").touch()
    (tmp_path / "=1+1/e.png").write_bytes(whole)

    rows = predict(finished_run, "=1+1", tmp_path / "out/labels.csv", top_k=2)
    assert list(rows[0]) == ["path", "label", "score", "label_2", "score_2", "unsure", "error"]
    assert rows[0]["path"] == "'=1+1/a.TIFF"
    assert [row["label"] for row in rows] == ["red", "blue", "", "", "blue"]
    assert [row["error"][:10] for row in rows] == ["", "", "image file", "empty file", ""]


def test_rows_reach_the_file_before_the_last_picture_is_read(
    finished_run, photos, tmp_path, monkeypatch
):
    check_files, written = answering.check_files, []

    def spy(*arguments):
        written.append(len(read_csv(tmp_path / "out.csv")))
        return check_files(*arguments)

    monkeypatch.setattr(answering, "CHUNK", 16)
    monkeypatch.setattr(answering, "check_files", spy)
    rows = predict(finished_run, photos / "test", tmp_path / "out.csv")
    assert written == [0, 16, 32]
    for row, stored in zip(rows, read_csv(finished_run / "predictions.csv"), strict=True):
        assert (row["path"], row["label"]) == (stored["path"], stored["label"])
        assert float(row["score"]) == pytest.approx(float(stored["score"]), abs=1e-4)


def test_it_replaces_its_own_output_but_no_other_file(finished_run, photos, tmp_path):
    listed = tmp_path / "mine.csv"
    listed.write_text(f"path,label\n{photos}/test/red/0.jpg,red\n")
    with pytest.raises(UserError, match="holds something else"):
        predict(finished_run, listed, listed)
    assert listed.read_text().endswith("red\n")
    assert predict(finished_run, listed, tmp_path / "a.csv") == predict(
        finished_run, tmp_path / "a.csv", tmp_path / "a.csv"
    )


def test_every_real_format_is_answered(finished_run, real_data, tmp_path):
    folder = shutil.copytree(real_data / "formats", tmp_path / "formats")
    rows = predict(finished_run, folder, tmp_path / "out.csv")
    assert len(rows) > 20
    assert [row["path"] for row in rows if row["error"]] == []
    assert bcn_keras.predict_files(finished_run, []) == []
