import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from threadpoolctl import threadpool_info, threadpool_limits

import bcn_keras
from bcn_keras.common.errors import UserError
from bcn_keras.common.outputs import LEDGER
from bcn_keras.dataset import pictures
from bcn_keras.images import decoding
from bcn_keras.inference.decision import Evidence
from bcn_keras.inference.novelty import Novelty
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from bcn_keras.runs import cached_model
from tests.helpers import COLOURS, cached_features, dated, draw, draw_classes, read_csv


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
    assert list(rows[0]) == [
        *("path", "label", "score", "label_2", "score_2"),
        *("unsure", "error", "novel", "parent", "parent_score"),
    ]
    assert rows[0]["path"] == str(tmp_path / "=1+1/a.TIFF")
    assert [row["label"] for row in rows] == ["red", "blue", "", "", "blue"]
    assert [row["error"][:10] for row in rows] == ["", "", "image file", "empty file", ""]


def test_a_stopped_job_leaves_no_output_and_goes_on(finished_run, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("BCN_KERAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cached_model, "cores", lambda: 1)
    monkeypatch.setattr(cached_model, "PICTURES_PER_CORE", 8)
    monkeypatch.setattr("bcn_keras.runs.deciding.SUBJECTS_PER_BATCH", 1)
    (tmp_path := tmp_path / "out").mkdir()
    read_file, read = decoding.read_file, []

    def spy(path):
        read.append(path)
        if path.endswith("green/2.jpg") and read.count(path) == 1:  # The 17th picture.
            raise KeyboardInterrupt
        return read_file(path)

    monkeypatch.setattr("bcn_keras.dataset.pictures.read_file", spy)
    with pytest.raises(KeyboardInterrupt):
        predict(finished_run, photos / "test", tmp_path / "out.csv")
    [partial] = tmp_path.iterdir()
    assert partial.suffix == ".partial"
    assert partial.read_text().count("\n") > 10
    partial.write_bytes(partial.read_bytes()[:-9])
    rows = predict(finished_run, photos / "test", tmp_path / "out.csv")
    assert [read.count(row["path"]) for row in rows[:16]] == [1] * 16
    assert {path.name for path in tmp_path.iterdir()} == {"out.csv", LEDGER}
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
    assert len(predict(finished_run, picture, own, top_k=1)[0]) == 8


@pytest.mark.parametrize("output", ["out.csv", "elsewhere/out.csv"])
def test_its_output_reads_again_from_any_folder(
    finished_run, photos, tmp_path, monkeypatch, output
):
    monkeypatch.chdir(shutil.copytree(photos, tmp_path / "here"))
    rows = predict(finished_run, "test", Path(output))
    monkeypatch.chdir(tmp_path)
    again = predict(finished_run, f"here/{output}", tmp_path / "again.csv")
    assert [row["score"] for row in again] == [row["score"] for row in rows]
    index = read_dataset(DataOptions(f"here/{output}"))
    assert (len(index), index.class_names) == (35, ("blue", "green", "red"))


def test_every_real_format_is_answered(finished_run, real_data, tmp_path):
    folder = shutil.copytree(real_data / "formats", tmp_path / "formats")
    rows = predict(finished_run, folder, tmp_path / "out.csv")
    assert len(rows) > 20
    assert [row["path"] for row in rows if row["error"]] == []
    assert bcn_keras.predict_files(finished_run, []) == []


def test_what_is_unlike_every_class_is_novel_and_unsure(finished_run, photos):
    run = bcn_keras.open_run(finished_run)
    frames = [Image.new("RGB", (40, 40), colour) for colour in ("black", "white", "yellow")]
    assert {(each.novel, each.unsure) for each in run.predict(frames)} == {(True, True)}
    known = [each.novel for each in run.predict(photos / "test")]
    assert sum(known) <= 0.2 * len(known)
    assert run.metrics["novel"] == pytest.approx(sum(known) / len(known))


def test_a_run_that_has_lost_a_file_says_so(finished_run, tmp_path):
    (shutil.copytree(finished_run, tmp_path / "run") / "novelty.npz").write_bytes(b"PK")
    with pytest.raises(UserError, match=r"novelty.npz cannot be loaded"):
        bcn_keras.open_run(tmp_path / "run")


def test_a_burst_gets_one_answer_whatever_its_bad_frames(finished_run, tmp_path):
    for burst, colours in {"a": ("red", "blue", "red", "red"), "b": ("green", "green")}.items():
        for number, colour in enumerate(colours):
            draw(tmp_path / f"in/{burst}/{number}.jpg", COLOURS[colour], number)
    Image.new("RGB", (40, 40)).save(tmp_path / "in/b/black.jpg")
    (tmp_path / "in/b/broken.jpg").touch()
    rows = predict(
        finished_run, tmp_path / "in", tmp_path / "out.csv", per_group=True, target_precision=0
    )
    assert [(Path(r["group"]).name, r["pictures"], r["label"], r["unsure"]) for r in rows] == [
        ("a", "4", "red", "true"),  # Its pictures disagree.
        ("b", "4", "green", "false"),
    ]
    (tmp_path / "in/list.csv").write_text(
        "path;Burst\na/1.jpg;x\nb/0.jpg;\na/1.jpg;x\nb/black.jpg;y"
    )
    rows = predict(finished_run, tmp_path / "in/list.csv", tmp_path / "out.csv", per_group=True)
    assert [(r["pictures"], r["novel"]) for r in rows] == [
        ("2", "false"),
        ("1", "false"),
        ("1", "true"),
    ]
    assert [r["label"] for r in rows[:2]] == ["blue", "green"]


def test_bursts_come_from_the_photos_times_in_each_folder(finished_run, tmp_path, caplog):
    times = {"a/3": "00:00", "a/1": "00:04", "a/2": "00:08", "a/4": "00:20", "b/5": "00:05"}
    for seed, (name, time) in enumerate(times.items()):
        dated(draw(tmp_path / f"in/{name}.jpg", seed=seed), f"2026:03:01 09:{time}")
    dated(draw(tmp_path / "in/a/6.jpg"), "0000:00:00 00:00:00")
    rows = predict(finished_run, tmp_path / "in", tmp_path / "out.csv", burst_seconds=5)
    bursts = {Path(row["group"]).stem: row["pictures"] for row in rows}
    assert bursts == {"3": "3", "4": "1", "5": "1", "6": "1"}
    assert "1 photos do not say when they were taken" in caplog.text


def test_a_persons_decision_goes_before_the_models(finished_run, tmp_path):
    for seed, name in enumerate("abc"):
        draw(tmp_path / f"in/{name}.jpg", COLOURS["red"], seed)
    (mine := tmp_path / "mine.csv").write_text(
        "path,label,action\nin/a.jpg,BLUE,\nin/b.jpg,,discard"
    )
    rows = predict(finished_run, tmp_path / "in", tmp_path / "out.csv", corrections=mine)
    assert [(x["label"], bool(x["score"]), x["labelled_by"]) for x in rows] == [
        ("blue", False, "person"),
        ("", False, "person"),
        ("red", True, "model"),
    ]
    assert (rows[0]["unsure"], list(rows[0])[-1]) == ("false", "labelled_by")


def test_a_new_head_answers_from_the_kept_features_alone(
    finished_run, train, tmp_path, monkeypatch
):
    new = draw_classes(tmp_path / "new", {"red": 3, "blue": 2}, seed=41)
    monkeypatch.setattr("bcn_keras.features.engine.MIN_WEIGHTS_TO_CONVERT", 0)
    first, second = (train(tmp_path / x, head="fused", l2=float(x)) for x in ("1", "9"))
    expected = bcn_keras.open_run(second).predict(map(Path.read_bytes, sorted(new.rglob("*.jpg"))))
    predict(first, new, tmp_path / "out.csv")
    monkeypatch.setattr("bcn_keras.dataset.pictures.open_picture", None)
    monkeypatch.setattr("bcn_keras.runs.stored_run.StoredRun.model", None)
    rows = predict(second, shutil.move(new, tmp_path / "moved"), tmp_path / "out.csv")
    for row, answer in zip(rows, expected, strict=True):
        assert (row["label"], row["novel"]) == (answer.label, str(answer.novel).lower())
        assert float(row["score_2"]) == pytest.approx(answer.scores[1], abs=1e-4)


def count_decoded(monkeypatch):
    decoded, open_picture = [], pictures.open_picture

    def counted(picture, spec):
        decoded.append(picture)
        return open_picture(picture, spec)

    monkeypatch.setattr(pictures, "open_picture", counted)
    return decoded


def scores_of(answers):
    return [answer.score for answer in answers]


def test_the_api_answers_files_from_the_features_that_the_command_has_cached(
    finished_run, photos, tmp_path, empty_cache, monkeypatch
):
    rows = predict(finished_run, photos / "test", tmp_path / "out.csv")
    paths, decoded = [row["path"] for row in rows], count_decoded(monkeypatch)
    run = bcn_keras.open_run(finished_run)
    expected = pytest.approx([float(row["score"]) for row in rows], abs=1e-4)
    assert scores_of(run.predict(photos / "test")) == expected
    assert scores_of(run.predict(paths)) == expected
    vectors = run.embed(paths)
    assert not decoded

    contents = [Path(path).read_bytes() for path in paths]
    assert scores_of(run.predict(contents)) == expected
    np.testing.assert_allclose(run.embed(contents), vectors, atol=1e-4)
    assert len(decoded) == 2 * len(paths)


def test_a_full_disk_keeps_no_new_picture_and_still_reads_the_cached_ones(
    train, photos, tiny_dinov2, tiny_siglip, tmp_path, empty_cache, monkeypatch
):
    joined = {"backbone": tiny_dinov2, "second_backbone": tiny_siglip, "head": "token", "l2": 0.5}
    run = bcn_keras.open_run(train(tmp_path / "run", **joined))
    old, new = (
        sorted(draw_classes(tmp_path / str(seed), {"red": 3, "blue": 2}, seed).rglob("*.jpg"))
        for seed in (41, 42)
    )
    (tmp_path / "empty.jpg").touch()
    mixed = [new[0], *old[:2], tmp_path / "empty.jpg", *new[1:], *old[2:], new[0]]
    expected = scores_of(run.predict(map(Path.read_bytes, mixed)))
    run.predict(old)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    cached, decoded = cached_features(empty_cache, "token"), count_decoded(monkeypatch)
    run.predict(old)
    assert not decoded
    assert scores_of(run.predict(mixed)) == pytest.approx(expected, abs=1e-4)
    assert sorted(picture.path for picture in decoded) == list(map(str, new))
    assert cached_features(empty_cache, "token") == cached


def test_one_command_fills_a_quarter_of_the_caches_room_at_most(
    finished_run, photos, empty_cache, monkeypatch
):
    monkeypatch.setattr(cached_model, "cores", lambda: 1)
    monkeypatch.setattr(cached_model, "PICTURES_PER_CORE", 5)
    run = bcn_keras.open_run(finished_run)
    [(cache, names)] = run._cached_model._open_caches()
    per_picture = cache.bytes_per_picture(names.values()) + cached_model.BYTES_PER_ROW
    monkeypatch.setenv("BCN_KERAS_CACHE_GB", str(4 * 12 * per_picture / 1e9))
    assert all(answer.label for answer in run.predict(photos / "train"))
    assert list(map(len, cached_features(empty_cache, "mean"))) == [10]


def test_overlapping_calls_leave_numpy_its_threads(finished_run, photos):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    run, subjects = bcn_keras.open_run(finished_run), [[str(photos / "test/red/0.jpg")]] * 200
    with threadpool_limits(2, "blas"):
        before = blas_threads()
        first, second = run.answers(subjects, 1), run.answers(subjects, 1)
        next(first), next(second)
        list(first)
        assert blas_threads() == {1}
        list(second)
        assert blas_threads() == before


def test_a_loop_over_single_files_does_not_walk_the_cache_for_each(
    finished_run, photos, empty_cache, monkeypatch
):
    walks, run = [], bcn_keras.open_run(finished_run)
    monkeypatch.setattr(cached_model, "make_room", walks.append)
    monkeypatch.setattr(cached_model._DiskBudget, "_room_made", 0)
    for file in photos.glob("test/red/*"):
        run.predict(file)
    assert len(walks) == 1


def test_another_users_files_in_the_cache_do_not_stop_an_answer(
    finished_run, photos, empty_cache, monkeypatch
):
    run = bcn_keras.open_run(finished_run)
    run.predict(photos / "test/blue")
    cached = cached_features(empty_cache, "mean")
    assert cached
    monkeypatch.setattr(os, "access", lambda path, _: not str(path).endswith(".sqlite"))
    assert [answer.label for answer in run.predict(photos / "test/red")] == ["red"] * 11
    assert cached_features(empty_cache, "mean") == cached


def test_a_season_that_the_cache_cannot_hold_is_answered_all_the_same(
    finished_run, photos, tmp_path, empty_cache, monkeypatch
):
    monkeypatch.setenv("BCN_KERAS_CACHE_GB", "0.00001")
    rows = predict(finished_run, photos / "test/red", tmp_path / "out.csv")
    assert [row["label"] for row in rows] == ["red"] * 11
    assert not list(empty_cache.glob("features/*/*"))


def test_each_of_a_detectors_boxes_gets_a_row_that_reads_again(finished_run, tmp_path):
    scene = Image.new("RGB", (200, 100))
    for left, colour in ((0, "red"), (100, "blue")):
        scene.paste(Image.open(draw(tmp_path / "part.jpg", COLOURS[colour])), (left, 50))
    scene.save(tmp_path / "scene.png")
    boxes = [{"category": "1", "conf": 0.9, "bbox": [x, 0.5, 0.24, 0.4]} for x in (0, 0.5)]
    images = [{"file": "scene.png", "detections": boxes}, {"file": "part.jpg", "detections": []}]
    (tmp_path / "md.json").write_text(json.dumps({"images": images}))
    rows = predict(finished_run, tmp_path / "md.json", tmp_path / "out.csv")
    assert [(row["label"], row["box"], row["error"]) for row in rows] == [
        ("red", "0 0.5 0.24 0.4", ""),
        ("blue", "0.5 0.5 0.24 0.4", ""),
        ("", "", "nothing was detected"),
    ]
    again = bcn_keras.predict_files(finished_run, tmp_path / "out.csv")
    assert [(each.label, each.box) for each in again[1:]] == [
        ("blue", (0.5, 0.5, 0.24, 0.4)),
        ("blue", ()),
    ]


def test_twins_get_their_parent_and_the_precision_changes_without_training(train, tmp_path):
    kinds = {"warm/one": "red", "warm/other": "red", "cold/blue": "blue", "cold/green": "green"}
    for seed, (folder, colour) in enumerate(kinds.items()):
        for number in range(24):
            file = f"data/{'train' if number < 18 else 'test'}/{folder}/{number}.jpg"
            draw(tmp_path / file, COLOURS[colour], 100 * seed + number)
    run = bcn_keras.open_run(train(tmp_path / "run", data=str(tmp_path / "data")))
    twins = [each for each in run.predict(tmp_path / "data/test/warm") if not each.novel]
    assert sum(each.unsure for each in twins) > 6
    for each in twins:
        assert (each.parent, each.parent_score) == ("warm", pytest.approx(sum(each.scores[:2])))
    assert run.metrics["parent_precision"] == 1
    warm = np.array([0, 0, 9, 9]) * run.record.temperature
    evidence = Evidence(np.stack([warm, warm / 9, warm]), np.ones(3, bool), np.arange(3) == 2)
    assert run.decision.answers(evidence, 1).parent_levels.tolist() == [0, -1, -1]
    rows = predict(run.folder, tmp_path / "data/test", tmp_path / "out.csv", target_precision=0)
    assert [row["unsure"] for row in rows] == [row["novel"] for row in rows]
    assert run.decision.at_precision(0.95).thresholds == run.decision.thresholds


def test_a_blank_frame_is_unsure_in_the_runs_own_figures_too(train, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(Novelty, "scores", lambda _, nearest, *__: 0 * nearest - 1e9)
    monkeypatch.setattr(
        "bcn_keras.inference.novelty.REACH_FACTOR", 1e9
    )  # So only its pixels can tell.
    data = shutil.copytree(photos, tmp_path / "data")
    Image.new("RGB", (48, 40), COLOURS["red"]).save(blank := data / "test/red/blank.png")
    rows = read_csv(train(tmp_path / "run", data=data, head="average") / "predictions.csv")
    assert [row["path"] for row in rows if row["novel"] == "true"] == [str(blank)]
    assert {row["unsure"] for row in rows if row["novel"] == "true"} == {"true"}
