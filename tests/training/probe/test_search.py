import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn import linear_model
from sklearn.utils import compute_sample_weight

from bcn_keras.common.workers import Workers
from bcn_keras.dataset.splits import Splits
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.models import solvers
from bcn_keras.models.cross_validation import Fold, split_into_folds
from bcn_keras.models.heads import Average, LowRank, Token
from bcn_keras.training.probe import estimates, search
from bcn_keras.training.probe.design import Design
from bcn_keras.training.probe.examples import Examples, NameVectors, class_sample
from bcn_keras.training.probe.fits import fit_all_rows
from bcn_keras.training.probe.loading import fold_numbers
from bcn_keras.training.probe.paired_test import (
    ANY_LEAD,
    CLEAR_LEAD,
    Lead,
    has_lead,
    simplest_of_the_best,
)
from bcn_keras.training.recipe.grid import NAMES_WEIGHTS
from bcn_keras.training.recipe.recipe import Blend, Candidate, Lbfgs, Recipe, Ridge
from tests.helpers import normal

LABELS = np.repeat(np.arange(10), 5)


def examples_of(parts, names=None, labels=LABELS):
    design = Design.fit(lambda rows: [{k: x[rows] for k, x in parts.items()}], len(labels), 6, 0)
    return Examples.load(design, labels, np.arange(len(labels)) % 5, np.bincount(labels), names, 0)


def ridge(part="vector", names_weights=(0.0,), head=None):
    return Candidate(head or Average(), Ridge(l2=0.5), {part: 1.0}, names_weights, {})


def blend(part="vector"):
    return ridge(part)._replace(probe=Blend(l2=0.5))


def recipe_of(*candidates):
    return Recipe(candidates=candidates)


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


@pytest.mark.parametrize("width", [8, 200], ids=["narrow", "wider than long"])
def test_held_out_ridge_scores_are_scikit_learns(width):
    labels = np.repeat([0, 1, 2], [25, 10, 5])
    vectors = normal(40, width) + 0.3 * normal(3, width, seed=1)[labels]
    examples = examples_of({"vector": vectors}, labels=labels)
    [(_, mix, held_out, _)] = search.cross_validate(recipe_of(ridge()), examples)
    x, expected = examples.loaded.parts["vector"], np.zeros((40, 3))
    for tested in examples.fold_numbers == np.arange(5)[:, None]:
        known, weights = labels[~tested], compute_sample_weight("balanced", labels[~tested])
        peer = linear_model.Ridge(0.5).fit(x[~tested], np.eye(3)[known], weights)
        expected[tested] = peer.predict(x[tested])
    logits = mix.logits(expected[held_out.rows], 0.0, examples.counts)
    np.testing.assert_allclose(held_out.logits, logits, atol=2e-3 * mix.logit_scale)


def test_a_blend_is_the_mean_of_ridge_and_softmax_regression_at_one_spread():
    labels = np.repeat([0, 1, 2], [25, 10, 5])
    vectors = normal(40, 4) + 0.5 * normal(3, 4, seed=1)[labels]
    examples = examples_of({"vector": vectors}, labels=labels)
    x, log_prior = examples.loaded.parts["vector"], np.log(np.bincount(labels) / 40)

    def adjusted_loss(weights):
        logits = x @ weights.reshape(4, 3) + log_prior
        return -log_softmax(logits, axis=1)[np.arange(40), labels].sum() + 0.005 * weights @ weights

    softmax = x @ minimize(adjusted_loss, np.zeros(12)).x.reshape(4, 3)
    balanced = compute_sample_weight("balanced", labels)
    squares = linear_model.Ridge(0.5).fit(x, np.eye(3)[labels], balanced).predict(x)
    expected = (squares + softmax * squares.std(axis=1).mean() / softmax.std(axis=1).mean()) / 2
    np.testing.assert_allclose(fit_all_rows(blend(), examples)(x), expected, atol=5e-3)


def test_blends_are_tried_on_the_best_features_that_have_any():
    signal = normal(10, 8, seed=1)[LABELS]
    strengths = {"noise": 0, "good": 1, "best": 5}
    parts = {name: strength * signal + normal(50, 8) for name, strength in strengths.items()}
    spec = recipe_of(ridge("noise"), blend("noise"), ridge("good"), blend("good"), ridge("best"))
    trials = search.search_heads(spec, examples_of(parts), Workers())
    assert [trial.candidate for trial in trials] == [*map(ridge, parts), blend("good")]


def test_blends_alone_are_all_tried():
    spec = recipe_of(blend("one"), blend("other"))
    examples = examples_of({"one": normal(50, 8), "other": normal(50, 8, seed=1)})
    assert len(search.search_heads(spec, examples, Workers())) == 2


def test_a_few_labelled_classes_do_not_swallow_those_that_have_only_names():
    meanings, labels = unit(normal(10, 60)), np.repeat([0, 1, 2], 10)
    pictures, asked = (
        unit(meanings[x] + 0.2 * normal(len(x), 60, seed=len(x))) for x in (labels, LABELS)
    )
    table = Dataset.from_records(Record(f"{i:02d}", str(y)) for i, y in enumerate(labels))
    reader = SimpleNamespace(embed_texts=True, weights=SimpleNamespace(is_random=False))
    recipe = Recipe(
        head=Token(unit_features=True),
        backbones=(reader,),
        candidates=(ridge(names_weights=NAMES_WEIGHTS),),
        named_share=0.7,
    )
    examples = dataclasses.replace(
        examples_of({"vector": pictures}, NameVectors(pictures, meanings), labels),
        fold_numbers=fold_numbers(recipe, Splits.of(table)),
        counts=np.bincount(labels, minlength=10),
    )
    [(candidate, mix, held_out, _)] = search.cross_validate(recipe, examples)
    columns = (asked - examples.design.centres["vector"]) / examples.design.scales["vector"]
    logits = mix.logits(
        fit_all_rows(candidate, examples)(columns), asked @ meanings.T, examples.counts
    )
    assert np.mean(logits.argmax(axis=1) == LABELS) >= 0.95
    assert (len(held_out.labels), mix.logit_scale < 0.1 * mix.names_weight) == (30, True)


@pytest.mark.parametrize("names", ["right", "shuffled", "all alike"])
def test_names_count_only_where_they_help(names):
    meanings = unit(normal(10, 60))
    pictures = unit(meanings[LABELS] + 0.4 * normal(50, 60, seed=1))
    texts = {
        "right": meanings,
        "shuffled": np.roll(meanings, 1, 0),
        "all alike": meanings[[0] * 10],
    }
    examples = examples_of({"vector": pictures}, NameVectors(pictures, texts[names]))
    spec = recipe_of(ridge(), ridge(names_weights=(0.0, 5.0, 20.0, 80.0)))
    plain, named = search.cross_validate(spec, examples)
    if names == "right":
        assert named.held_out.accuracy() > plain.held_out.accuracy() + 0.1
    else:
        np.testing.assert_array_equal(named.held_out.logits, plain.held_out.logits)


def test_the_estimate_owes_nothing_to_the_luck_of_the_winner():
    """On noise the best of many candidates looks well above chance."""
    winners, nested = [], []
    for seed in range(8):
        parts = {str(i): normal(50, 8, seed=100 * seed + i) for i in range(30)}
        spec = recipe_of(*map(ridge, parts))
        examples = examples_of(parts, labels=np.arange(50) // 25)
        trials = search.cross_validate(spec, examples)
        winners.append((winner := trials[search.index_of_best(trials)]).held_out.accuracy())
        nested.append(estimates.nested_cross_validation(winner, spec, examples).accuracy())
    assert np.mean(winners) > 0.6
    assert np.mean(nested) == pytest.approx(0.5, abs=0.06)


def test_the_estimate_is_of_the_head_at_its_stored_rank():
    labels = np.repeat(np.arange(2), 40)
    spreads = np.float32([[1.25, 0.8] * 3, [0.8, 1.25] * 3])
    examples = examples_of({"local": normal(80, 4, 6) * spreads[labels, None]}, labels=labels)
    whole, cut = (recipe_of(ridge("local", head=LowRank(rank=rank))) for rank in (12, 2))
    [trial] = search.cross_validate(whole, examples)
    uncut = estimates.nested_cross_validation(trial, whole, examples)
    assert uncut.accuracy() == trial.held_out.accuracy()
    assert (
        estimates.nested_cross_validation(trial, cut, examples).squared_errors().mean()
        > uncut.squared_errors().mean() + 0.02
    )


def test_a_costlier_model_must_win_by_more_than_the_noise():
    weights, simple, noise = np.full(100, 0.01), np.full(100, 0.5), np.tile([0.3, -0.3], 50)
    assert not has_lead(simple + noise - 0.029, simple, weights, CLEAR_LEAD)  # 0.3 / √100 = 0.03.
    assert simplest_of_the_best([simple + noise - 0.029, simple], [1, 0], weights) == 1
    assert simplest_of_the_best([simple + noise - 0.031, simple], [1, 0], weights) == 0


@pytest.mark.parametrize(
    ("lead", "needed"),
    [(ANY_LEAD, 0), (CLEAR_LEAD, 0.03), (Lead(2, margin=0.01), 0.07), (Lead(-1, 0.005), -0.025)],
)
def test_a_lead_is_its_standard_errors_and_its_margin(lead, needed):
    weights, rival, noise = np.full(100, 0.01), np.full(100, 0.5), np.tile([0.3, -0.3], 50)
    assert has_lead(rival + noise - needed - 0.001, rival, weights, lead)
    assert not has_lead(rival + noise - needed + 0.001, rival, weights, lead)


def test_a_sample_thins_large_classes_before_it_leaves_any_out():
    labels = np.repeat([0, 1, 2], [100, 30, 2])
    assert np.bincount(labels[class_sample(labels, 42, 5, seed=0)]).tolist() == [20, 20, 2]
    assert len(class_sample(labels, 6, 5, seed=0)) == 6


@pytest.mark.parametrize("solver", [Ridge, Lbfgs, Blend])
def test_a_stopped_fit_on_a_large_set_goes_on_where_it_was(tmp_path, monkeypatch, solver):
    monkeypatch.setattr(solvers, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr("bcn_keras.training.probe.design.BLOCK_ROWS", 16)
    monkeypatch.setattr("bcn_keras.training.probe.examples.MAX_ROWS", 20)
    examples = examples_of({"vector": normal(10, 8)[LABELS] + normal(50, 8, seed=1)})
    mirrored = examples.design.reading(lambda rows: [{"vector": normal(50, 8, seed=2)[rows]}])
    candidate, offers = ridge()._replace(probe=solver(l2=0.5)), []
    offer = solvers.Savepoint.offer

    def solve(folder, stop_after=None):
        def counted(*arguments, **state):
            offers.append(offer(*arguments, **state))
            if len(offers) == stop_after:
                raise KeyboardInterrupt

        offers.clear()
        monkeypatch.setattr(solvers.Savepoint, "offer", counted)
        return fit_all_rows(candidate, dataclasses.replace(examples, savepoints=folder), [mirrored])

    expected, steps = solve(None).weights, len(offers)
    with pytest.raises(KeyboardInterrupt):
        solve(tmp_path, stop_after=5)
    tolerance = 1e-6 if solver is Ridge else 0.05  # L-BFGS learns its curvature anew.
    np.testing.assert_allclose(solve(tmp_path).weights, expected, atol=tolerance)
    assert 0 < len(offers) < steps
    np.testing.assert_allclose(solve(tmp_path).weights, expected, atol=tolerance)
    assert len(offers) == (1 if solver is Blend else 0)  # A blend's ridge is quick, and is redone.

    [stored] = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:100])
    np.testing.assert_array_equal(solve(tmp_path).weights, expected)


def test_halving_keeps_every_class_and_the_same_test_rows():
    labels, folds = np.repeat([0, 1, 2], [20, 5, 2]), np.arange(27) % 5
    for train, test in split_into_folds(labels, folds):
        half, same = estimates.halve_training_rows(Fold(train, test), labels, folds)
        assert ({*half} <= {*train}, same.tolist()) == (True, test.tolist())
        assert (
            np.bincount(labels[half]).tolist() == np.ceil(np.bincount(labels[train]) / 2).tolist()
        )
        assert len({*folds[half[labels[half] == 0]]}) == 2


def test_doubling_pays_where_pictures_are_scarce_and_not_where_they_say_nothing():
    def errors_left(signal):
        labels = np.repeat(np.arange(10), 20)
        vectors = signal * normal(10, 200, seed=1)[labels] + normal(200, 200)
        examples = examples_of({"vector": vectors}, labels=labels)
        [trial] = search.cross_validate(spec := recipe_of(ridge()), examples)
        return estimates.errors_after_doubling(trial, spec, examples)

    assert errors_left(0.25) < 0.9 < 0.97 < errors_left(0)
