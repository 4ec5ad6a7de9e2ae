import os
import shutil

import numpy as np
import pytest

import bcn_keras
from bcn_keras.common.errors import UserError
from bcn_keras.jobs import train
from bcn_keras.reports import report
from tests.helpers import COLOURS, draw, draw_classes, normal, read_json


@pytest.fixture(scope="module")
def more_classes(photos, tmp_path_factory):
    data = shutil.copytree(photos, tmp_path_factory.mktemp("more") / "data")
    for number in range(10):  # It sorts between two old classes.
        draw(
            data / ("train" if number < 6 else "test") / f"gold/{number}.jpg", (230, 200, 0), number
        )
    return str(data)


def test_old_classes_keep_their_logits(one_replica_run, more_classes, tmp_path):
    flags = {"recipe": "none", "head_epochs": 1, "epochs": 0, "learning_rate": 0.0}
    train.train(
        {"init_from": str(one_replica_run), "data": more_classes, "workdir": tmp_path} | flags
    )
    old, new = bcn_keras.load_model(one_replica_run), bcn_keras.load_model(tmp_path)
    assert new.class_names == ["blue", "gold", "green", "red"]
    x = 128 + 50 * normal(3, 32, 32, 3)
    np.testing.assert_allclose(new(x).numpy()[:, [0, 2, 3]], old(x), atol=1e-5)


def test_the_automatic_recipe_keeps_the_trained_backbone(one_replica_run, more_classes, tmp_path):
    train.train({"init_from": str(one_replica_run), "data": more_classes, "workdir": tmp_path})
    old, new = (bcn_keras.load_model(r).get_layer("backbone") for r in (one_replica_run, tmp_path))
    for pair in zip(old.get_weights(), new.get_weights(), strict=True):
        np.testing.assert_array_equal(*pair)
    assert read_json(tmp_path / "metrics.json")["per_class"]["gold"]["recall"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"image_size": 64}, "old run's --image_size=32"),
        ({"weights": "none"}, "Give one"),
        ({"init_from": "nowhere"}, "Check --init_from"),
    ],
)
def test_what_does_not_fit_is_refused(one_replica_run, photos, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        bcn_keras.fit(photos, tmp_path, **{"init_from": one_replica_run} | flags)


def test_a_start_from_an_old_run_names_the_classes_that_it_drops(finished_run, tmp_path, caplog):
    data = draw_classes(tmp_path, {"red": 2, "blue": 2})
    bcn_keras.fit(data, init_from=finished_run, dry_run=True)
    assert "which --data lacks: green. To keep them, give --add_to" in caplog.text


def test_adding_keeps_every_class_and_choice_however_often(finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render", lambda *_: "")
    gold = [draw(tmp_path / f"gold/{number}.jpg", (230, 200, 0), number) for number in range(5)]
    asked = shutil.move(gold[4], tmp_path), shutil.move(gold[3], tmp_path)
    (tmp_path / "gold/Thumbs.db").touch()
    old = bcn_keras.open_run(finished_run)
    run = bcn_keras.fit(tmp_path / "gold", tmp_path / "second", add_to=finished_run)
    assert run.record.class_counts == [24, 3, 10, 4]
    assert [trial["flags"] for trial in run.record.search] == [old.record.search[0]["flags"]]
    assert (old.predict(asked)[0].novel, run.predict(asked)[0].label) == (True, "gold")
    assert run.metrics["top1"] == old.metrics["top1"]

    (tmp_path / "c.csv").write_text("path,label\n4.jpg,GOLD\n")
    run = bcn_keras.fit(
        workdir=tmp_path / "third", add_to=run.folder, corrections=tmp_path / "c.csv"
    )
    shutil.rmtree(tmp_path / "second")
    (tmp_path / "c.csv").unlink()
    assert run.dataset().counts().tolist() == run.record.class_counts == [24, 4, 10, 4]

    for flags, message in [({}, "something to add"), ({"init_from": run.folder}, "Give one")]:
        with pytest.raises(UserError, match=message):
            bcn_keras.fit(workdir=tmp_path / "no", add_to=run.folder, **flags)
    for file in (*gold[:3], asked[0]):
        os.remove(file)
    with pytest.raises(UserError, match="finds none of gold"):
        bcn_keras.fit(
            draw_classes(tmp_path / "more", {"red": 1}), tmp_path / "no", add_to=run.folder
        )


@pytest.mark.parametrize("flags", [{"goal": "plain"}, {"epochs": 1}, {"head": "bilinear"}])
def test_adding_under_other_flags_chooses_as_a_new_job_would(finished_run, train, tmp_path, flags):
    def plan(run):
        record = bcn_keras.open_run(run).record
        names = ("head", "start", "loss", "regularizer", "l2", "prior_correction", "goal")
        return [record.flags[name] for name in names], len(record.search)

    whole = shutil.copytree(bcn_keras.open_run(finished_run).record.flags["data"], tmp_path / "all")
    draw(whole / "train/red/new.jpg", COLOURS["red"], 99)
    added = tmp_path / "added"
    bcn_keras.fit(whole, added, add_to=finished_run, batch_size=8, **flags)
    assert plan(added) == plan(train(tmp_path / "afresh", data=whole, **flags))
    if "epochs" in flags:
        assert bcn_keras.open_run(added).record.flags["loss"] == "logit_adjusted"


def test_a_head_that_the_user_chose_outlasts_other_flags(train, photos, tmp_path):
    first = train(tmp_path / "1", head="lrbp", rank=4)
    second = bcn_keras.fit(photos, tmp_path / "2", add_to=first)
    third = bcn_keras.fit(photos, tmp_path / "3", add_to=second.folder, goal="plain")
    assert (third.record.flags["head"], third.record.flags["rank"]) == ("lrbp", 4)
    assert third.record.flags["prior_correction"] <= 0
