import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.dataset.directions import unit_vectors
from bcn_keras.season.review_order import Unreviewed, assign_clusters, review_order
from tests.helpers import normal

COUNTS = np.array([100, 100, 3])


def pool(rows, directions=None):
    """Each row is the two best classes, the first's score, and whether it is novel."""
    classes, scores, novel = map(np.array, zip(*rows, strict=True))
    directions = np.eye(len(rows)) if directions is None else directions
    return Unreviewed(directions, classes, np.column_stack([scores, 1 - scores]), novel)


def test_novel_comes_first_then_the_doubtful_of_rare_classes_and_the_sure_last():
    sure, unsure = ((0, 1), 0.99, False), ((0, 1), 0.55, False)
    rare, novel = ((2, 0), 0.9, False), ((0, 1), 0.99, True)
    assert review_order(pool([sure, unsure, rare, novel]), COUNTS, 9, 0.1) == ([3, 2, 1, 0], 0)


def test_junk_does_not_fill_the_page():
    rows = [((0, 1), 0.99, True)] * 60 + [((2, 0), 0.6, False)]
    assert 60 in review_order(pool(rows), COUNTS, 30, 0.1)[0]


@given(st.integers(0, 99), st.integers(1, 12))
def test_of_near_duplicates_one_is_shown(seed, limit):
    subjects = np.sort(np.random.default_rng(seed).integers(0, 8, 80))
    directions = np.eye(8)[subjects] + 0.005 * normal(80, 8, seed=seed)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    order, twins = review_order(pool([((0, 1), 0.6, False)] * 80, directions), COUNTS, limit, 0.1)
    assert len(order) == len({*subjects[order]}) == min(limit, len({*subjects}))
    assert limit <= 8 or twins == 80 - len(order)


def test_clusters_keep_kinds_apart_and_the_largest_comes_first():
    kinds = np.repeat([0, 1, 2], [6, 20, 10])
    directions = unit_vectors(normal(3, 16)[kinds] + 0.1 * normal(36, 16, seed=1))
    numbers, distances = np.array(assign_clusters(directions)).T
    assert numbers.tolist() == np.array([2, 0, 1])[kinds].tolist()
    centre = unit_vectors(directions[:6].mean(axis=0)[None])
    np.testing.assert_allclose(distances[:6], np.linalg.norm(directions[:6] - centre, axis=1), 1e-3)
