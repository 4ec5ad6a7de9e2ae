"""The race, joined backbones and class names, on tiny checkpoints."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import bcn_keras
from bcn_keras.cli import flags
from bcn_keras.features.names import class_vectors
from bcn_keras.models.backbones import describe
from bcn_keras.training.probe import race
from bcn_keras.training.recipe import defaults, resolving
from bcn_keras.training.recipe.options import TrainOptions
from tests.helpers import COLOURS, draw, normal, top_scores


@pytest.fixture(scope="module")
def wide_photos(tmp_path_factory):
    """The class shows only at the two ends, which a centre crop cuts off."""
    folder, rng = tmp_path_factory.mktemp("wide"), np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir()
        for number in range(8):
            pixels = colour + rng.normal(0, 20, (32, 96, 3))
            pixels[:, 28:68] = rng.uniform(100, 156, 3)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                folder / name / f"{number}.png"
            )
    return folder


def test_the_winning_framing_is_stored_and_served(train, wide_photos, tmp_path):
    run = bcn_keras.open_run(train(tmp_path, data=wide_photos, recipe="auto", head="average"))
    scores = {each["flags"]["framing"]: each["accuracy"] for each in run.record.race}
    assert scores["crop"] < 0.7 < scores[run.pictures.framing]
    picture = wide_photos / "red/0.png"
    [answer], signatures = run.predict(picture), tf.saved_model.load(run.export()).signatures
    assert answer.label == "red"
    for served in (
        signatures["serving_default"](image_bytes=tf.constant([picture.read_bytes()])),
        signatures["serving_pixels"](pixels=tf.constant(np.asarray(Image.open(picture))[None])),
    ):
        np.testing.assert_allclose(served["scores"][0], answer.scores, atol=1e-4)


def test_backbones_race_and_one_that_is_missing_stops_the_job(
    photos, tiny_dinov2, one_patch_backbone, tiny_siglip, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text((Path(tiny_siglip) / "config.json").read_text())
    monkeypatch.setattr(defaults, "BACKBONES", {"CPU": tiny_dinov2})
    monkeypatch.setattr(resolving, "LARGER_BACKBONE", one_patch_backbone)
    monkeypatch.setattr(resolving, "NAMING_BACKBONE", str(tmp_path))
    small = {"image_size": 32, "framing": "crop", "head": "token"}
    with pytest.raises(bcn_keras.UserError, match=r"Run it again .* --recipe=quick"):
        bcn_keras.fit(photos, tmp_path / "run", **small)
    monkeypatch.setattr(resolving, "NAMING_BACKBONE", tiny_siglip)
    run = bcn_keras.fit(photos, tmp_path / "run", **small)
    assert {tuple(trial["flags"].values()) for trial in run.record.race} == {
        (tiny_dinov2,),
        (tiny_siglip,),
        (one_patch_backbone,),
        (tiny_dinov2, tiny_siglip),
        (one_patch_backbone, tiny_siglip),
    }
    assert run.record.flags["second_backbone"] is None  # Either alone tells colours apart.
    assert run.metrics["top1"] > 0.9


def test_a_join_with_names_works_all_the_way(
    train, photos, tiny_dinov2, tiny_siglip, tmp_path, empty_cache
):
    joined = {"backbone": tiny_dinov2, "second_backbone": tiny_siglip, "head": "fused"}
    fixed = {
        "l2": 0.5,
        "second_share": 0.5,
        "map_stage": "last",
        "token_share": 0.5,
        "prior_correction": 0.0,
    }
    plain, named = (
        bcn_keras.open_run(train(tmp_path / str(weight), names_weight=weight, **joined | fixed))
        for weight in (0.0, 3.0)
    )
    assert len(list(empty_cache.glob("features/*"))) == 2  # One for each, as if it ran alone.
    x = 128 + 50 * normal(2, 32, 32, 3)
    tokens = bcn_keras.load_backbone(tiny_siglip)(x)["token"].numpy()
    cosines = tokens @ class_vectors(describe(tiny_siglip), named.class_names).T
    cosines /= np.linalg.norm(tokens, axis=1, keepdims=True)
    np.testing.assert_allclose(named.model(x) - plain.model(x), 3 * cosines, atol=1e-3)

    picture = photos / "test/red/0.jpg"
    assert named.embed(picture).shape == (1, 16 + 16)
    assert len(named.explain(picture, output=tmp_path / "maps")) == 1
    served = tf.saved_model.load(named.export()).signatures["serving_default"]
    scores = served(image_bytes=tf.constant([picture.read_bytes()]))["scores"][0]
    np.testing.assert_allclose(scores, named.predict(picture)[0].scores, atol=1e-4)
    again = flags.parse(TrainOptions, [f"--flagfile={named.folder}/run.flags"])
    bcn_keras.fit(**again, workdir=tmp_path / "again")
    np.testing.assert_allclose(top_scores(tmp_path / "again"), top_scores(named.folder), atol=1e-4)
    more = bcn_keras.fit(photos, tmp_path / "more", init_from=named.folder, l2=0.5)
    assert more.metrics["top1"] > 0.9


def test_the_default_recipe_goes_the_whole_way(
    tiny_dinov2, tiny_siglip, tmp_path, monkeypatch, caplog
):
    """With no flag: the race, two backbones, the names, the search, and every answer after."""
    monkeypatch.setattr(defaults, "BACKBONES", {"CPU": tiny_dinov2})
    monkeypatch.setattr(resolving, "LARGER_BACKBONE", tiny_dinov2)
    monkeypatch.setattr(resolving, "NAMING_BACKBONE", str(tiny_siglip))
    monkeypatch.setattr("bcn_keras.models.backbones.dinov2.SIDES", (32, 48))
    # Tiny weights tell colours apart alone, so the costliest entrant is made to win each choice.
    monkeypatch.setattr(race, "simplest_of_the_best", lambda errors, *_: len(errors) - 1)
    monkeypatch.setattr("bcn_keras.training.recipe.grid.NAMES_WEIGHTS", (3.0,))
    for split, seeds in {"train": range(6), "test": range(50, 53)}.items():
        for (name, colour), seed in itertools.product(COLOURS.items(), seeds):
            draw(tmp_path / f"data/{split}/{name}/{seed}.jpg", colour, seed, size=(90, 50))
    with caplog.at_level("INFO", "bcn_keras"):
        run = bcn_keras.fit(tmp_path / "data", tmp_path / "run")

    assert [each["round"] for each in run.record.race] == ["framing"] * 3 + ["backbone"] * 3 + [
        "size"
    ] * 2
    chosen = {
        "framing": "pad",
        "image_size": 48,
        "second_backbone": str(tiny_siglip),
        "names_weight": 3,
    }
    assert run.record.flags.items() >= chosen.items()
    assert {each["flags"]["second_share"] for each in run.record.search} == {0.25, 0.5, 0.75}
    assert run.metrics["top1"] == 1
    answers = run.predict(tmp_path / "data/test")
    np.testing.assert_allclose([x.score for x in answers], top_scores(run.folder), atol=1e-4)
    assert all(words in caplog.text for words in ("padded square, at 48 pixels", "classes' names"))
    *said, next_command = caplog.text.splitlines()
    # The only flags that it names are those of the lower precisions that it can prove.
    assert not re.search(r"--(?!target_precision=)\w|Brier|\|", "".join(said))
    assert (
        next_command.strip()
        == f"python -m bcn_keras.predict --workdir={run.folder} --images=FOLDER"
    )
    assert "--second_backbone" in (run.folder / "report.html").read_text()


def test_the_thorough_recipe_goes_the_whole_way(train, tiny_dinov2, photos, tmp_path, caplog):
    """Any backbone tells colours apart, so neither mirroring nor adapters can earn their cost."""
    with caplog.at_level("INFO", "bcn_keras"):
        run = bcn_keras.open_run(train(tmp_path, recipe="thorough", backbone=tiny_dinov2))
    assert [result["flags"] for result in run.record.race][-2:] == [
        {"mirror": False},
        {"mirror": True},
    ]
    assert "are dropped" in caplog.text
    assert (run.record.flags["mirror"], run.record.flags["adapter_rank"]) == (False, 0)
    assert (run.record.calibrated_on, run.metrics["top1"]) == ("folds", 1)
    assert [answer.label for answer in run.predict(photos / "test/red")] == ["red"] * 11


def test_only_entrants_that_may_yet_win_go_on():
    weights, noise = np.full(200, 1 / 200), normal(4, 200)
    noise -= noise.mean(axis=1, keepdims=True)
    leader = np.full(200, 0.3)
    hopeless, unclear, alike = 0.5 + 0.3 * noise[0], 0.3 + 0.3 * noise[1], 0.3 + 0.01 * noise[2]
    assert race.contenders([hopeless, leader, unclear, alike], [0, 1, 2, 2], weights) == [1, 2]


def test_a_clear_loser_sees_only_the_first_sample(train, wide_photos, tmp_path, monkeypatch):
    monkeypatch.setattr(race, "MIN_SAMPLE", 12)
    run = bcn_keras.open_run(train(tmp_path, data=wide_photos, recipe="auto", head="average"))
    assert {x["flags"]["framing"]: x["pictures"] for x in run.record.race}["crop"] == 12
    assert run.pictures.framing != "crop"


@pytest.mark.parametrize(
    ("pictures", "sizes"),
    [
        (100, [100]),
        (418, [150, 300, 418]),
        (1800, [300, 500]),
        (10_800, [500, 1000, 1800]),
        (400_000, [500, 1000, 2000]),
    ],
)
def test_a_large_set_can_afford_larger_samples(pictures, sizes):
    assert race._sample_sizes(pictures) == sizes
