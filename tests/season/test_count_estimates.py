import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.season.count_estimates import (
    UNLABELLED,
    Season,
    _Sample,
    estimate_counts,
    tally_counts,
)
from tests.helpers import normal

CLASSES = 8


def season_of(seed, total=800, audited=100, sites=1, absent=0):
    """Scores that are right for an even mix, in a season that has another, and the true counts."""
    rng = np.random.default_rng(seed)
    parts = np.arange(total) % sites
    shifts = rng.normal(size=CLASSES) + rng.normal(0, 0.6, (sites, CLASSES))
    shifts += absent
    mixes = scipy.special.softmax(shifts, axis=1)
    truths = rng.multinomial(1, mixes[parts]).argmax(axis=1)
    every = scipy.special.softmax(2 * rng.normal(2 * np.eye(CLASSES)[truths]), axis=1)
    best, is_audited = np.argsort(-every, axis=1), rng.permutation(total) < audited
    labels, scores = np.where(is_audited, truths, UNLABELLED), np.take_along_axis(every, best, 1)
    season = Season(best, scores, labels, 1.0 * is_audited, parts, np.full(CLASSES, 30), sites)
    return season, np.array(
        [np.bincount(truths[parts == x], minlength=CLASSES) for x in range(sites)]
    )


@pytest.mark.parametrize("sites", [1, 3])
def test_it_beats_the_tally_and_the_labels_and_its_intervals_hold_nine_times_in_ten(sites):
    errors, held = np.zeros(3), []
    for seed in range(40):
        season, true = season_of(seed, sites=sites)
        _, found = estimate_counts(season)
        rows = np.flatnonzero(season.weights)
        alone = season.totals(rows, season.labels[rows, None], 8)
        errors += [np.abs(x - true).sum() for x in (found.count, found.predicted, alone)]
        held.append((found.low <= true) & (true <= found.high))
    assert errors[0] < 0.7 * min(errors[1:])
    assert 0.86 <= np.mean(held) <= 0.98


def share_held(seasons):
    """Of each site's and class's intervals."""
    found = [(estimate_counts(season)[1], true) for season, true in seasons]
    return np.mean([(x.low <= true) & (true <= x.high) for x, true in found], axis=0)


def test_a_class_that_is_not_there_is_never_surely_there():
    absent = np.where(np.arange(CLASSES) < 3, -np.inf, 0)
    held = share_held(season_of(seed, absent=absent) for seed in range(30))[0]
    assert (held[:3] == 1).all()
    assert held[3:].mean() >= 0.85


def test_a_site_may_hold_one_class_alone():
    others = np.where(np.eye(CLASSES)[:3], 0, -np.inf)
    assert share_held(season_of(seed, sites=3, absent=others) for seed in range(20)).min() >= 0.85


def test_the_intervals_hold_when_a_person_cannot_tell_just_the_models_mistakes():
    def untold(season, true):
        is_mistake = season.labels != season.classes[:, 0]
        labels = np.where(is_mistake, UNLABELLED, season.labels)
        return season._replace(labels=labels, weights=8 * season.weights), true

    def skipped(season, true):
        return season._replace(weights=season.weights * (season.labels != UNLABELLED)), true

    seasons = [untold(*season_of(seed)) for seed in range(20)]
    assert share_held(skipped(*season) for season in seasons).mean() < 0.85
    assert share_held(seasons).mean() >= 0.9


@given(st.integers(0, 99), st.integers(1, 4), st.integers(1, 30))
def test_counts_add_up_and_allow_for_every_label(seed, sites, audited):
    season, true = season_of(seed, 30, audited, sites)
    (in_all, by_part), rows = estimate_counts(season), np.flatnonzero(season.weights)
    assert by_part.count.sum(axis=1).tolist() == true.sum(axis=1).tolist()
    assert in_all.count.tolist() == [by_part.count.sum(axis=0).tolist()]
    assert (season.totals(rows, season.labels[rows, None], 1) <= by_part.low).all()
    for counts in (in_all, by_part):
        assert ((counts.low <= counts.count) & (counts.count <= counts.high)).all()
    tally = np.bincount(season.classes[:, 0], minlength=CLASSES).tolist()
    assert tally_counts(season)[0].predicted.tolist() == in_all.predicted.tolist() == [tally]


def test_the_posterior_is_near_the_one_that_importance_sampling_gives():
    rng, features = np.random.default_rng(0), normal(40, 3, 2).astype(float)
    labels = (features[:, :, 0] + [1, 0, 0] + rng.gumbel(size=(40, 3))).argmax(axis=1)
    found = _Sample(features, labels, np.ones(40)).posterior(
        np.array([1, 0]), np.full(2, 0.4), 0.7, rng
    )
    fits = rng.normal([1, 0, 0, 0, 0], [0.4, 0.4, 0.7, 0.7, 0.7], (40_000, 5))
    logits = np.einsum("rcw,fw->frc", features, fits[:, :2]) + fits[:, None, 2:]
    likelihoods = scipy.special.softmax(logits, axis=2)[:, np.arange(40), labels].prod(axis=1)
    means = np.average(fits, axis=0, weights=likelihoods)
    deviations = np.average((fits - means) ** 2, axis=0, weights=likelihoods) ** 0.5
    np.testing.assert_allclose(found.best, means, atol=0.06)
    np.testing.assert_allclose(found.draws.std(axis=0), deviations, rtol=0.12)
    assert found.log_evidence == pytest.approx(np.log(likelihoods.mean()), abs=0.1)
