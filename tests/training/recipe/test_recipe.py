"""The automatic recipe."""

import itertools
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import bcn_keras
from bcn_keras.cli import flags
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.features.store import FeatureStore
from bcn_keras.jobs import train
from bcn_keras.models.classifier import Classifier
from bcn_keras.training.probe import search
from bcn_keras.training.probe.design import Design
from bcn_keras.training.probe.race import ROUNDS
from bcn_keras.training.recipe.defaults import Draft
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.recipe.request import Request
from bcn_keras.training.recipe.resolving import idle_flags, resolve_recipe
from tests.helpers import TRAIN_COUNTS, cached_features, draw, draw_classes, read_json, top_scores


def request_of(on_gpu=False, picture="", **given):
    index = Dataset.from_records(Record(str(picture), label) for label in "aaaab")
    return Request(given, on_gpu=on_gpu).with_data(index)


def recipe_of(**given):
    return resolve_recipe(request_of(**given))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"backbone": "dinov2_small", "start": "ridge", "epochs": 0, "head_epochs": 0}),
        ({"on_gpu": True}, {"backbone": "dinov2_base", "recipe": "auto", "adapter_rank": 0}),
        ({"adapter_rank": 4}, {"start": "ridge", "loss": "logit_adjusted", "learning_rate": 1e-3}),
        ({"regularizer": "bcn"}, {"start": "lbfgs"}),
        ({"backbone": "resnet18", "rank": 4}, {"fit_mirrored": True, "rank": 4}),
        ({"head": "fisher"}, {"start": "data", "loss": "logit_adjusted", "head_epochs": 50}),
        ({"gaspp": True, "regularizer": "bcn"}, {"start": "data", "loss": "cross_entropy"}),
        ({"epochs": 3}, {"start": "ridge", "optimizer": "adamw", "learning_rate": 1e-5}),
        ({"epochs": 3, "learning_rate": 0.1}, {"optimizer": "sgd"}),
        ({"weights": "none"}, {"backbone": "resnet18", "epochs": 100, "head_epochs": 0}),
        ({"recipe": "none"}, {"backbone": "resnet50", "epochs": 30, "optimizer": "sgd"}),
    ],
)
def test_what_it_fills_in(given, expected):
    assert Draft(request_of(**given)).flags.items() >= expected.items()


@pytest.mark.parametrize(
    ("pictures", "replicas", "so_far", "batch"),
    [(5000, 1, 0, 32), (5000, 4, 0, 128), (600, 8, 0, 64), (50, 3, 0, 33), (5000, 2, 128, 128)],
)
def test_the_batch_grows_with_the_replicas_unless_the_job_has_begun(
    pictures, replicas, so_far, batch
):
    begun = {"batch_size": so_far} if so_far else {}
    request = Request(
        {"epochs": 1}, np.full(2, pictures // 2), replicas=replicas, resumed_flags=begun
    )
    assert resolve_recipe(request).full_stage.batch_size == batch


@pytest.mark.parametrize(("side", "size"), [(100, 224), (900, 280)])
def test_the_quick_input_grows_only_as_far_as_the_photos(tmp_path, side, size):
    picture = draw(tmp_path / "a.jpg", size=(side, side))
    assert recipe_of(picture=picture, recipe="quick").pictures.image_size == size


@pytest.mark.parametrize(
    ("shape", "given", "expected"),
    [
        ((300, 300), {}, {"backbone": 5, "size": 2}),
        ((300, 100), {}, {"framing": 3, "filter": 2, "backbone": 5}),
        ((300, 100), {"recipe": "quick"}, {}),
        (
            (300, 100),
            {"image_size": 280, "framing": "pad", "resampling": "bicubic"},
            {"backbone": 2},
        ),
        ((300, 100), {"head": "fisher"}, {}),
        ((300, 100), {"epochs": 1}, {"framing": 3, "filter": 2}),
        ((300, 100), {"backbone": "dinov2_small", "crop_fraction": 1.0}, {"filter": 2}),
        ((350, 350), {"recipe": "thorough"}, {"backbone": 5, "size": 3, "mirror image": 2}),
    ],
)
def test_the_race_compares_only_what_is_open(tmp_path, shape, given, expected):
    request = request_of(picture=draw(tmp_path / "a.jpg", size=shape), **given)
    sizes = {name: len(entrants(resolve_recipe(request))) for name, entrants in ROUNDS.items()}
    assert {name: size for name, size in sizes.items() if size} == expected


def test_each_round_of_the_race_keeps_what_the_rounds_before_have_chosen(tmp_path):
    recipe = recipe_of(picture=draw(tmp_path / "a.jpg", size=(600, 350)), recipe="thorough")
    for list_entrants in ROUNDS.values():
        entrants = list_entrants(recipe)  # Nothing is enlarged, so no filters compete.
        recipe = entrants[-1].recipe if entrants else recipe
    chosen = {
        "framing": "pad",
        "second_backbone": "siglip2_base",
        "image_size": 336,
        "mirror": True,
    }
    assert recipe.values().items() >= (chosen | {"adapter_rank": 8}).items()
    assert recipe.without_adapters.values().items() >= (chosen | {"adapter_rank": 0}).items()


@pytest.mark.parametrize(
    "given",
    [
        {"head": "lrbp"},
        {"map_stage": "last"},
        {"regularizer": "bcn", "bcn_strength": 7.0},
        {"regularizer": "none"},
        {"loss": "cross_entropy"},
        {"l2": 3.0, "token_share": 0.1},
    ],
)
def test_no_candidate_overrides_the_user(given):
    variants = recipe_of(**given).variants()
    assert len(variants) > 1
    for values in (each.values() for each in variants):
        assert all(values.get(name, value) == value for name, value in given.items())


def test_the_search_cannot_change_the_objective_of_the_stages():
    recipe = recipe_of(epochs=2)
    assert {each.probe.objective for each in recipe.candidates} == {recipe.full_stage.objective}


def test_a_local_folder_gets_the_recipe_of_its_family(tiny_dinov2):
    named, local = request_of(head_epochs=1), request_of(head_epochs=1, backbone=tiny_dinov2)
    its_own = {"backbone": tiny_dinov2, "resampling": "bilinear"}  # It names no filter.
    assert dict(Draft(local).flags) == dict(Draft(named).flags) | its_own
    assert dict(Draft(local).flags).items() >= {"head": "token", "learning_rate": 1e-5}.items()


@pytest.mark.parametrize(
    ("given", "unused"),
    [
        ({"augmentation": "flip", "learning_rate": 0.1}, {"augmentation", "learning_rate"}),
        ({"augmentation": "flip", "learning_rate": 0.1, "epochs": 1}, set()),
        ({"augmentation": "flip", "head_epochs": 1, "xla": True}, {"xla"}),
        ({"augmentation": "flip", "head_epochs": 1, "cache_features": True}, {"augmentation"}),
        ({"rank": 4, "bcn_tau": 0.0, "sketch_dim": 8}, {"sketch_dim"}),
        ({"rank": 4, "head": "average", "pc_strength": 1.0}, {"rank", "pc_strength"}),
        ({"recipe": "none", "l2": 1.0, "optimizer": "adamw", "momentum": 0.5}, {"l2", "momentum"}),
    ],
)
def test_a_flag_that_does_nothing_is_known(given, unused):
    request = request_of(**given)
    assert given.keys() & idle_flags(request, resolve_recipe(request)).keys() == unused


@pytest.mark.parametrize(
    ("given", "follows"),
    [
        ({}, True),
        ({"epochs": 0, "head_epochs": 1}, False),
        ({"frozen_fraction": 0.5}, False),
        ({"freeze_batch_norm": True}, False),
        ({"backbone": "dinov2_small"}, False),
        ({"rebalance_batch_norm": False}, False),
    ],
)
def test_batch_norm_follows_the_balanced_batches_where_it_has_learnt_the_long_tail(given, follows):
    assert recipe_of(recipe="none", rebalance="crt", **given).rebalance.changes_backbone == follows


@pytest.mark.parametrize(
    "solver", [{"start": "blend"}, {"start": "lbfgs", "loss": "logit_adjusted"}], ids=str
)
def test_data_that_outgrows_an_old_searchs_solver_gets_another(solver):
    old = {"head": "token", "block_share": 0.5, "l2": 0.1} | solver

    def starts(num_pictures, chosen_before):
        index = Dataset.from_records(Record("", str(i % 2)) for i in range(num_pictures))
        recipe = resolve_recipe(Request(old, chosen_before=chosen_before).with_data(index))
        return {variant.values()["start"] for variant in recipe.variants()}

    assert starts(4000, frozenset(old)) == {solver["start"]}
    assert starts(4001, frozenset(old)) == {"ridge"}
    with pytest.raises(bcn_keras.UserError, match="more than 4,000 pictures"):
        starts(4001, frozenset())


@pytest.mark.parametrize("given", [{}, {"recipe": "none"}, {"head": "fisher", "rebalance": "lws"}])
def test_every_flag_is_taken_or_says_what_it_needs(given):
    request = request_of(**given)
    taken = {name for each in resolve_recipe(request).variants() for name in each.values()}
    assert (
        taken | idle_flags(request, resolve_recipe(request)).keys() - {"unlabelled"}
        == Recipe.flags().keys()
    )


@pytest.mark.parametrize(
    ("flag", "need"),
    [
        ("bcn_tau", "--regularizer=bcn"),
        ("sketch_dim", "--head=maclaurin or --head=tensor_sketch"),
        ("mixup", "--adapter_rank or --epochs"),
        ("momentum", "--optimizer=sgd"),
    ],
)
def test_an_idle_flag_is_told_the_nearest_thing_that_it_lacks(flag, need):
    request = request_of(head_epochs=1)
    assert idle_flags(request, resolve_recipe(request))[flag] == need


def test_a_dry_run_names_idle_flags_and_the_heads_that_would_be_tried(photos, caplog):
    with caplog.at_level("INFO", "bcn_keras"):
        assert bcn_keras.fit(photos, dry_run=True, backbone="dinov2_small", learning_rate=1) is None
    assert re.search(
        "No effect without --head_epochs or .*--epochs.*: --learning_rate", caplog.text
    )
    assert re.findall(r"With --head=(\w+)", caplog.text) == ["token", "fused", "lrbp"]


def test_it_tries_heads_and_regularisers_and_keeps_the_best(finished_run):
    record = read_json(finished_run / "run.json")
    tried = [trial["flags"] for trial in record["search"]]
    assert {each["head"] for each in tried} == {"average", "fused", "lrbp"}
    assert {each.get("map_stage") for each in tried} == {None, "last", "earlier", "both"}
    assert {each.get("bcn_strength") for each in tried} == {None, 1, 2}
    assert record["flags"].items() >= tried[0].items()
    assert record["class_counts"] == list(TRAIN_COUNTS.values())
    assert read_json(finished_run / "metrics.json")["balanced_accuracy"] > 0.95


def test_run_flags_repeats_the_result(finished_run, tmp_path):
    train.train(
        flags.parse(TrainOptions, [f"--flagfile={finished_run}/run.flags", f"--workdir={tmp_path}"])
    )
    assert len(read_json(tmp_path / "run.json")["search"]) == 1
    np.testing.assert_allclose(top_scores(tmp_path), top_scores(finished_run), atol=1e-4)


def test_nothing_is_chosen_or_fitted_on_the_test_split(train, finished_run, photos, tmp_path):
    run = train(tmp_path / "run", data=str(shutil.copytree(photos / "train", tmp_path / "data")))
    ours, theirs = bcn_keras.load_model(run), bcn_keras.load_model(finished_run)
    assert ours.temperature == theirs.temperature
    for pair in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_array_equal(*pair)
    metrics = read_json(run / "metrics.json")
    assert (metrics["split"], metrics["num_images"]) == ("folds", 38)


def test_the_plain_goal_adds_the_prior(train, tmp_path):
    run = train(tmp_path, goal="plain", prior_correction=-1.0, head="average")
    shift = Classifier.from_model(bcn_keras.load_model(run)).layer("affine").shift
    np.testing.assert_allclose(shift, np.log([24 / 38, 10 / 38, 4 / 38]), rtol=1e-5)
    assert -1 in recipe_of(goal="plain").open_choices.prior_corrections


def test_the_keras_head_scores_what_the_solver_fitted(
    train, tiny_dinov2, photos, tmp_path, monkeypatch
):
    install, seen = Design.install, {}

    def spy(design, classifier, shares, fit):
        install(design, classifier, shares, fit)
        seen["solver"] = fit(next(design.blocks(np.arange(38), shares)))
        seen["keras"] = np.concatenate([classifier.scorer(x) for x in design.read(np.arange(38))])

    monkeypatch.setattr(Design, "install", spy)
    train(tmp_path, backbone=tiny_dinov2, head="fused", map_stage="both", reduced_dim=12, rank=24)
    np.testing.assert_allclose(seen["keras"], seen["solver"], atol=2e-3)


@pytest.mark.parametrize("start", ["ridge", "lbfgs"])
def test_a_large_set_streams_to_the_same_answers(train, tmp_path, monkeypatch, start):
    fixed = {"start": start, "l2": 0.5, "prior_correction": 0.0, "loss": "cross_entropy"}
    fixed["head"] = "fused" if start == "ridge" else "average"
    whole = train(tmp_path / "whole", token_share=0.5, **fixed)
    monkeypatch.setattr("bcn_keras.training.probe.examples.MAX_ROWS", 30)
    streamed = train(tmp_path / "streamed", token_share=0.5, **fixed)
    x = np.random.default_rng(0).uniform(0, 255, (6, 1, 1, 3)) * np.ones((32, 32, 1))
    logits = [bcn_keras.load_model(run)(x).numpy() for run in (whole, streamed)]
    # Each is scaled on held-out pictures of its own.
    np.testing.assert_allclose(*(each / np.linalg.norm(each) for each in logits), atol=5e-3)


def test_one_picture_a_class_still_trains(train, tmp_path):
    data = draw_classes(tmp_path / "data", {"red": 1, "blue": 1})
    metrics = read_json(train(tmp_path / "run", data=str(data)) / "metrics.json")
    assert (metrics["split"], metrics["top1"]) == ("train", 1)


def test_without_room_for_maps_it_pools_or_streams(train, tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(FeatureStore, "has_room", lambda _, index, names: "map" not in names)
    assert read_json(train(tmp_path / "pooled") / "run.json")["flags"]["head"] == "average"
    assert read_json(train(tmp_path / "streamed", head="lrbp") / "metrics.json")["top1"] > 0.95
    assert not list(empty_cache.rglob("*.map"))


def test_with_room_for_one_map_it_keeps_the_last(train, tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(
        FeatureStore, "has_room", lambda _, index, names: "earlier_map" not in names
    )
    tried = [trial["flags"] for trial in read_json(train(tmp_path / "run") / "run.json")["search"]]
    assert {(each["head"], each.get("map_stage")) for each in tried} >= {("lrbp", "last")}
    assert not list(empty_cache.rglob("*.earlier_map"))


def test_the_mirrored_view_caches_only_what_the_winner_reads(
    train, tmp_path, empty_cache, monkeypatch
):
    monkeypatch.setattr(
        search, "index_of_best", lambda *_: 0
    )  # The first reads the last map alone.
    train(tmp_path / "run", head="lrbp", l2=0.1)
    cached = [sum(map(len, cached_features(empty_cache, name))) for name in ("earlier_map", "map")]
    assert cached == [38, 2 * 38 + 35]


def test_identical_pictures_train_and_untested_classes_are_counted(train, tmp_path):
    data = draw_classes(tmp_path / "data", {"red": 4, "green": 4, "blue": 1})
    for number in range(1, 5):
        shutil.copy(data / "blue/0.jpg", data / f"blue/{number}.jpg")
    run = bcn_keras.open_run(train(tmp_path / "run", data=data, report=True))
    assert (run.metrics["balanced_accuracy"], run.metrics["unscored_classes"]) == (1, 1)
    assert "leaves out 1 of the 3 classes" in repr(run)
    assert "it would be 66.7%" in repr(run)


def test_where_every_class_is_one_picture_repeated_it_trains_and_checks(
    train, tiny_resnet, tmp_path
):
    data = draw_classes(tmp_path / "data", {"red": 1, "blue": 1})
    for first, number in itertools.product(list(data.glob("*/0.jpg")), range(1, 4)):
        Image.open(first).save(first.with_name(f"{number}.png"), compress_level=number)
    assert read_json(train(tmp_path / "run", data=data) / "metrics.json")["top1"] == 1
    assert bcn_keras.check(data, backbone=tiny_resnet, image_size=32)
