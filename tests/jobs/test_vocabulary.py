"""`--classes` and `--rename`."""

import shutil

import numpy as np
import pytest

import bcn_keras
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.renaming import Vocabulary
from bcn_keras.features.names import class_vectors
from bcn_keras.models.backbones import describe
from bcn_keras.readers.class_lists import read_class_names, read_renames
from tests.helpers import COLOURS, draw, draw_classes, read_csv


def written(folder, text):
    (folder / "file.csv").write_text(text)
    return str(folder / "file.csv")


def test_names_alone_give_a_model_that_claims_nothing_and_then_learns(
    tiny_siglip, photos, tmp_path, monkeypatch
):
    names = written(tmp_path, "red\nblue\n\ngreen\ngold\n")
    flags = {"backbone": tiny_siglip, "image_size": 32, "unlabelled": photos / "test"}
    run = bcn_keras.fit(workdir=tmp_path / "run", classes=names, **flags)
    assert (run.metrics["balanced_accuracy"], run.metrics["num_images"]) == (None, 0)
    assert "%" not in repr(run) + (run.folder / "report.html").read_text()
    answers, vectors = run.predict(photos / "test"), run.embed(photos / "test")
    cosines = vectors @ class_vectors(describe(tiny_siglip), run.class_names).T
    assert [x.label for x in answers] == [run.class_names[i] for i in cosines.argmax(axis=1)]
    assert all(each.unsure for each in answers)
    with pytest.raises(UserError, match="has no labelled pictures"):
        run.evaluate()
    rows = (f"{x.path},{x.label.upper()}" for x in answers)
    assert run.evaluate(written(tmp_path, "\n".join(["path,label", *rows])))["top1"] == 1

    monkeypatch.setattr("bcn_keras.season.review.MIN_NAME_CONFIDENCE", 1.1)
    assert '"pile": 0' in run.review(photos / "train", tmp_path).read_text()
    rows = (f"{x},{x.parent.name}" for x in photos.glob("train/*/[0-3].jpg"))
    corrections = written(tmp_path, "\n".join(["path,label", *rows]))
    monkeypatch.setattr("bcn_keras.reports.report.render", lambda *_: "")
    second = bcn_keras.fit(workdir=tmp_path / "2", add_to=run.folder, corrections=corrections)
    assert dict(zip(second.class_names, second.record.class_counts, strict=True))["gold"] == 0
    assert np.mean([x.label in x.path for x in second.predict(photos / "test")]) > 0.9


def test_a_backbone_that_reads_no_text_is_refused(tiny_resnet, tmp_path):
    with pytest.raises(UserError, match=r"cannot read names|has none"):
        bcn_keras.fit(
            workdir=tmp_path / "run", classes=written(tmp_path, "a\nb"), backbone=tiny_resnet
        )
    with pytest.raises(UserError, match=r"--unlabelled needs .* --classes"):
        bcn_keras.fit(workdir=tmp_path / "run", unlabelled=tmp_path)


def test_classes_are_renamed_and_merged_for_good(finished_run, train, photos, tmp_path):
    rename = written(tmp_path, "old,new\nblue,cold\nGreen,cold\nred,Rot")
    run = bcn_keras.open_run(train(tmp_path / "2", data="", add_to=finished_run, rename=rename))
    assert (run.class_names, run.record.class_counts) == (["Rot", "cold"], [4, 34])
    assert (run.metrics["against"]["before"], run.metrics["num_images"]) == (1, 35)
    new = draw_classes(tmp_path / "new", {"green": 2}, seed=8)
    draw(new / "red/0.jpg", COLOURS["red"], 88)
    later = bcn_keras.open_run(train(tmp_path / "3", data=new, add_to=run.folder))
    assert (later.class_names, later.record.class_counts) == (["Rot", "cold"], [5, 36])
    later.evaluate(photos, output=tmp_path / "out")
    assert {x["true_label"] for x in read_csv(tmp_path / "out/predictions.csv")} == {"Rot", "cold"}


def test_a_name_that_has_passed_to_another_class_merges_nothing(
    finished_run, train, photos, tmp_path
):
    rename = written(tmp_path, "old,new\ngreen,lime\nblue,green")
    run = bcn_keras.open_run(train(tmp_path / "2", data="", add_to=finished_run, rename=rename))
    grown = shutil.copytree(photos, tmp_path / "grown")
    draw(grown / "train/green/new.jpg", COLOURS["green"], 88)
    later = bcn_keras.fit(grown, tmp_path / "3", add_to=run.folder)
    assert (later.class_names, later.record.class_counts) == (["green", "lime", "red"], [24, 11, 4])
    assert later.evaluate(photos, against=finished_run)["against"]["mended"] == 0
    assert later.metrics["top1"] == later.evaluate(photos)["top1"] == 1

    for split in grown.iterdir():  # The user brings the folders up to date.
        (split / "green").rename(split / "lime")
        (split / "blue").rename(split / "green")
    assert bcn_keras.fit(grown, tmp_path / "4", add_to=later.folder).record.class_counts[:2] == [
        24,
        11,
    ]


@pytest.mark.parametrize(
    ("labels", "meanings"),
    [
        (["river", "Sea_Lake"], ["canal", "river"]),
        (["river", "canal"], ["river", "canal"]),
        (["river", "field"], ["river", "field"]),
    ],
)
def test_a_name_that_is_out_of_use_dates_its_file(labels, meanings):
    vocabulary = Vocabulary(["canal", "river"], [{"river": "canal", "sea lake": "river"}])
    assert list(vocabulary.translation(labels).values()) == meanings


@pytest.mark.parametrize(
    "text", ["old,new\na b,c\nc,d", "\ufeffMine\n\nNew name; Old name\nc;A_b\n;\nd;C\nc;a b"]
)
def test_a_file_of_renames_is_read_as_users_save_it(tmp_path, text):
    assert read_renames(written(tmp_path, text), {"a b", "c"}) == {"a b": "c", "c": "d"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b", "needs a header"),
        ("old,new", "no row"),
        ("old,new\nx,b", "line 2: 'x' is no class"),
        ("old,new\na,", "needs an old and a new name"),
        ("old,new\na,b\na,c", "line 3 gives 'a' a second"),
        ("old,new\na,b,c", "too many cells"),
    ],
)
def test_a_bad_one_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_renames(written(tmp_path, text), {"a"})


def test_a_file_of_names_is_read_as_users_save_it(tmp_path):
    text = '\ufeffClass;\r\n"Fox, red";\r\n;\r\n great tit \r\nGreat-Tit\r\nWREN'
    assert read_class_names(written(tmp_path, text), {"wren"}) == ["Fox, red", "great tit", "wren"]
