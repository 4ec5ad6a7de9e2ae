import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.dataset.table import picture_weights
from bcn_keras.images.framing import contrast
from bcn_keras.inference import novelty
from bcn_keras.inference.calibration import HeldOut
from bcn_keras.inference.novelty import LabelledVectors, Novelty
from tests.helpers import normal

CENTRES = normal(12, 48, seed=99)


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def drawn(labels, seed, spread=1.0):
    return 3 + CENTRES[labels] + spread * normal(len(labels), 48, seed=seed)


def fitted(per_class, spread=1.0, burst=1):
    labels = np.repeat(np.arange(8), per_class)
    known = LabelledVectors(drawn(labels, 0, spread), labels, np.arange(len(labels)) % 5)
    held_out = HeldOut(logits_of(known.vectors), labels, picture_weights(labels, True))
    return novelty.fit(known, known, held_out, len(labels) // burst)


def logits_of(vectors):
    return (vectors - 3) @ unit(CENTRES[:8]).T


@given(st.integers(0, 99), st.integers(2, 20))
def test_the_distance_is_mahalanobis_with_a_shrunk_covariance(seed, width):
    labels = np.array([4] * 20 + [1] * 7 + [9])
    train, asked = 1 + normal(28, width, seed=seed), 1 + normal(5, width, seed=seed + 1)
    own, x = (unit(unit(each) - unit(train).mean(axis=0)) for each in (train, asked))
    means = {label: own[labels == label].mean(axis=0) for label in (1, 4, 9)}
    covariance = np.cov((own - [means[label] for label in labels]).T, bias=True)
    inverse = np.linalg.inv(np.eye(width) + covariance * width / (5 * np.trace(covariance)))
    expected = [
        np.einsum("ni,ij,nj->n", x - mean, inverse, x - mean) / (1 + 0.5 / np.sum(labels == label))
        for label, mean in means.items()
    ]
    np.testing.assert_allclose(
        Novelty.from_vectors(train, labels).distances(asked).T, expected, atol=1e-4
    )


def test_it_keeps_known_pictures_and_catches_new_classes_at_a_fixed_size():
    detector, held_out_flags, caught = fitted(per_class=60, spread=1.3)
    known, new = (drawn(np.repeat(classes, 200), 1, 1.3) for classes in (range(8), range(8, 12)))
    assert held_out_flags.mean() == pytest.approx(0.05, abs=0.005)
    assert detector.flags(known, logits_of(known), 99)[0].mean() == pytest.approx(0.05, abs=0.025)
    assert detector.flags(new, logits_of(new), 99)[0].mean() > max(caught - 0.05, 0.8)
    assert caught > 0.5
    assert list(map(np.shape, detector)) == list(map(np.shape, fitted(per_class=5)[0]))


def test_a_few_bursts_set_no_threshold_inside_what_they_cover():
    assert fitted(per_class=10, spread=2)[1].any()
    assert not fitted(per_class=10, spread=2, burst=5)[1].any()


def test_where_held_out_classes_lie_far_off_hardly_a_known_picture_is_marked():
    assert fitted(per_class=60, spread=0.3)[1].mean() <= 0.005


def test_another_kind_of_picture_is_novel_to_two_classes_that_overlap():
    rng, plane = np.random.default_rng(0), normal(8, 64)
    centre, labels = 4 * normal(64, seed=1), np.arange(300) % 2
    vectors = centre + rng.normal(size=(600, 8)) @ plane + rng.normal(0, 0.1, (600, 64))
    train = LabelledVectors(vectors[:300], labels, np.arange(300) % 5)
    held_out = HeldOut(rng.normal(size=(300, 2)), labels, np.full(300, 1 / 300))
    detector = novelty.fit(train, train, held_out, 300).novelty
    # As far from the centre as the known ones, in directions in which those do not vary.
    foreign = vectors[300:] + rng.normal(0, 0.5, (300, 64))
    known, new = (detector.flags(x, held_out.logits, 99)[0] for x in (vectors[300:], foreign))
    assert (known.mean() < 0.08, new.mean()) == (True, 1)
    by_classes_alone = detector._replace(outside_from=np.inf)
    assert by_classes_alone.flags(foreign, held_out.logits, 99)[0].mean() < 0.5


def test_copies_of_one_picture_for_each_class_break_nothing():
    detector, flags, _ = fitted(per_class=5, spread=0)
    new = drawn(np.arange(8, 12), 0, 0)
    assert detector.flags(new, logits_of(new), 99)[0].all()
    assert not flags.any()


@given(st.integers(0, 99))
def test_the_area_under_the_curve_is_the_chance_of_outscoring(seed):
    scores, weights = normal(2, 30, seed=seed), np.random.default_rng(seed).dirichlet(np.ones(30))
    expected = weights @ (scores[1] > scores[0][:, None]) @ weights
    assert novelty._auroc(scores, weights) == pytest.approx(expected)


def test_no_logit_excuses_a_far_picture_and_a_blank_is_novel_unless_a_class_is_as_faint():
    detector = fitted(per_class=20, spread=0.5)[0]._replace(logit_weight=1.0)
    vectors, logits = drawn(np.array([0, 0, 11]), 1, 0.5), np.full((3, 8), 1e3)
    contrasts = np.array([99, 3, 99])
    assert detector.with_blank_threshold([40]).flags(vectors, logits, contrasts)[0].tolist() == [
        False,
        True,
        True,
    ]
    assert detector.with_blank_threshold([40, 0]).flags(vectors, logits, contrasts)[0].tolist() == [
        False,
        False,
        True,
    ]


@given(st.integers(0, 99), st.integers(16, 23))
def test_the_contrast_is_the_widest_range_of_a_channels_blocks(seed, size):
    pixels, starts = 50 * normal(2, size, size, 3, seed=seed), range(0, size - 3, 4)
    blocks = [pixels[:, y : y + 4, x : x + 4].mean(axis=(1, 2)) for y in starts for x in starts]
    np.testing.assert_allclose(contrast(pixels), np.ptp(blocks, axis=0).max(axis=1), 1e-4)


def test_with_nothing_held_out_only_what_is_far_is_novel():
    labels = np.repeat(np.arange(8), 20)
    detector = novelty.fit_without_held_out(
        LabelledVectors(drawn(labels, 0, 0.5), labels, np.arange(160) % 5)
    )
    assert (
        detector.flags(drawn(np.arange(12), 1, 0.5), normal(12, 8), 99)[0].tolist()
        == [False] * 8 + [True] * 4
    )
