import shutil
from pathlib import Path

import pytest

import bcn_keras
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_index
from bcn_keras.errors import UserError
from bcn_keras.runs import run as answering
from tests.helpers import COLOURS, draw, read_csv


def predict(run, images, output, **flags):
    bcn_keras.open_run(run).write_predictions(images, output, **flags)
    return read_csv(output)


def test_bad_pictures_get_a_row_and_the_rest_an_answer(finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw(tmp_path / "=1+1/a.TIFF", COLOURS["red"])
    whole = draw(tmp_path / "=1+1/b.jpg", COLOURS["blue"]).read_bytes()
    (tmp_path / "=1+1/c.jpg").write_bytes(whole[:-300])
    (tmp_path / "=1+1/d.png").touch()
    (tmp_path / "=1+1/e.png").write_bytes(whole)

    rows = predict(finished_run, "=1+1", tmp_path / "out/labels.csv", top_k=2)
    assert list(rows[0]) == ["path", "label", "score", "label_2", "score_2", "unsure", "error"]
    assert rows[0]["path"] == str(tmp_path / "=1+1/a.TIFF")
    assert [row["label"] for row in rows] == ["red", "blue", "", "", "blue"]
    assert [row["error"][:10] for row in rows] == ["", "", "image file", "empty file", ""]


def test_a_stopped_job_leaves_no_output_and_goes_on(finished_run, photos, tmp_path, monkeypatch):
    contents_of, read = answering.contents_of, []

    def spy(path):
        read.append(path)
        if path.endswith("green/2.jpg") and read.count(path) == 1:  # The 17th picture.
            raise KeyboardInterrupt
        return contents_of(path)

    monkeypatch.setattr(answering, "contents_of", spy)
    with pytest.raises(KeyboardInterrupt):
        predict(finished_run, photos / "test", tmp_path / "out.csv")
    [partial] = tmp_path.iterdir()
    assert partial.suffix == ".partial"
    partial.write_bytes(partial.read_bytes()[:-9])
    rows = predict(finished_run, photos / "test", tmp_path / "out.csv")
    assert [read.count(row["path"]) for row in rows[:16]] == [1] * 15 + [2]
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]
    for row, stored in zip(rows, read_csv(finished_run / "predictions.csv"), strict=True):
        assert (row["path"], row["label"]) == (stored["path"], stored["label"])
        assert float(row["score"]) == pytest.approx(float(stored["score"]), abs=1e-4)


def test_it_replaces_its_own_output_but_no_input_or_other_file(finished_run, photos, tmp_path):
    picture, mine, own = photos / "test/red/0.jpg", tmp_path / "mine.csv", tmp_path / "own.csv"
    mine.write_text(text := f"path,label,score\n{picture},red,1\n")
    rows = predict(finished_run, mine, own)
    for images, output, reason in [
        (picture, mine, "something else"),
        (mine, mine, "own input"),
        (own, own, "own input"),
    ]:
        with pytest.raises(UserError, match=reason):
            predict(finished_run, images, output)
    assert (mine.read_text(), read_csv(own)) == (text, rows)
    assert len(predict(finished_run, picture, own, top_k=1)[0]) == 5


@pytest.mark.parametrize("output", ["out.csv", "elsewhere/out.csv"])
def test_its_output_reads_again_from_any_folder(
    finished_run, photos, tmp_path, monkeypatch, output
):
    monkeypatch.chdir(shutil.copytree(photos, tmp_path / "here"))
    rows = predict(finished_run, "test", Path(output))
    monkeypatch.chdir(tmp_path)
    again = predict(finished_run, f"here/{output}", tmp_path / "again.csv")
    assert [row["score"] for row in again] == [row["score"] for row in rows]
    index = read_index(DataSettings(f"here/{output}"))
    assert (len(index), index.class_names) == (35, ("blue", "green", "red"))


def test_every_real_format_is_answered(finished_run, real_data, tmp_path):
    folder = shutil.copytree(real_data / "formats", tmp_path / "formats")
    rows = predict(finished_run, folder, tmp_path / "out.csv")
    assert len(rows) > 20
    assert [row["path"] for row in rows if row["error"]] == []
    assert bcn_keras.predict_files(finished_run, []) == []
