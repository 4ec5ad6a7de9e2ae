"""Learning from unlabelled pictures, and from other views of the labelled ones."""

import shutil

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import bcn_keras
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.pool import NO_PICTURES, check_pool, without_test_neighbours
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.inference.calibration import HeldOut
from bcn_keras.inference.novelty import LabelledVectors, are_far_from_classes
from bcn_keras.models import solvers
from bcn_keras.readers.options import ImagesOptions
from bcn_keras.readers.unlabelled import list_unlabelled_pool
from bcn_keras.training.probe import search
from bcn_keras.training.probe.design import Design
from bcn_keras.training.probe.examples import Examples
from bcn_keras.training.probe.fits import fit_all_rows
from bcn_keras.training.probe.self_training import UnlabelledExamples, most_confident, self_train
from bcn_keras.training.probe.unlabelled import objection_to_pool
from bcn_keras.training.recipe.request import Request
from bcn_keras.training.recipe.resolving import resolve_recipe
from bcn_keras.training.tuning.feed import Feed
from tests.helpers import draw, draw_classes, draw_mosaics, normal, top_scores

CLASSES, WIDTH = 4, 150


def clusters(each, seed, apart):
    labels = np.repeat(np.arange(CLASSES), each)
    return normal(len(labels), WIDTH, seed=seed) + apart * normal(CLASSES, WIDTH)[labels], labels


def taught(apart, pooled=(250, 100, 30, 20)):
    """A head on five labels a class, before and after a pool of another mix."""
    (vectors, labels), (others, truth) = clusters(5, 1, apart), clusters(pooled, 2, apart)
    flags = {"recipe": "quick", "head": "token", "start": "ridge", "l2": 0.5}
    recipe = resolve_recipe(Request(flags, counts := np.bincount(labels)))
    design = Design.fit(lambda rows: [{"vector": vectors[rows]}], len(labels), 0, 0)
    examples = Examples.load(design, labels, np.arange(20) % 5, counts, None, 0)

    def columns(x):
        return design.reading(lambda _: [{"vector": x}]).load(np.arange(len(x)), ["vector"])

    start = search.choose_winner(
        search.cross_validate(recipe, examples), recipe, examples, Workers()
    )
    after = self_train(
        start,
        recipe,
        examples,
        UnlabelledExamples(NO_PICTURES, np.arange(len(others)), columns(others), None),
    )
    fits = fit_all_rows(start.candidate, examples), after.fit
    return *(lambda x, fit=fit: fit(columns(x)["vector"]) for fit in fits), others, truth


def test_a_pool_of_another_mix_lifts_the_accuracy():
    before, after, *_ = taught(apart=0.35, pooled=(150, 100, 70, 50))
    new, labels = clusters(200, 3, 0.35)
    assert np.mean(after(new).argmax(1) == labels) > np.mean(before(new).argmax(1) == labels) + 0.05


def test_so_it_does_where_the_search_sees_only_a_sample(monkeypatch):
    monkeypatch.setattr("bcn_keras.training.probe.examples.MAX_ROWS", 15)
    test_a_pool_of_another_mix_lifts_the_accuracy()


def test_ridge_on_features_and_on_their_kernel_agree_for_soft_targets():
    design, targets = normal(30, 6), scipy.special.softmax(normal(30, 3, seed=1), axis=1)
    shares = scipy.special.softmax(normal(30, seed=2))
    blocks = np.split(design, [7])
    [primal] = solvers.weighted_ridge(blocks, scipy.sparse.csr_array(targets), shares, [0.5])
    dual = solvers.kernel_ridge(design @ design.T, targets, shares, 0.5)
    np.testing.assert_allclose(primal(design), dual(design @ design.T), atol=1e-5)


def test_the_head_is_no_surer_of_the_pool_than_of_new_pictures():
    """Where the classes cannot be told apart, any lead is one that it has talked itself into."""
    _, after, pool, _ = taught(apart=0.0, pooled=25)
    sure = [
        scipy.special.softmax(8 * after(x), 1).max(1).mean() for x in (pool, clusters(99, 3, 0)[0])
    ]
    assert sure[0] < sure[1] + 0.08


def test_each_class_keeps_its_share_of_the_most_confident_predictions():
    logits = np.array([[9, 0], [8, 0], [7, 0], [6, 0], [0, 1], [0, 2]])
    assert sorted(most_confident(logits, 0.5)) == [0, 1, 5]


def test_things_of_no_class_are_found():
    vectors, labels = clusters(30, 1, 1.0)
    known = LabelledVectors(vectors, labels, np.arange(len(labels)) % 5)
    assert are_far_from_classes(known, clusters(50, 2, 1.0)[0]).mean() < 0.1
    assert are_far_from_classes(known, normal(50, WIDTH, seed=3) + normal(WIDTH, seed=4)).all()


def test_a_pool_holds_nothing_of_a_test_pictures_group(tmp_path):
    files = [draw(tmp_path / f"{i}.jpg", seed=i) for i in range(6)]
    rows = "".join(f"{file.name},{'ab'[i % 2]}\n" for i, file in enumerate(files))
    (tmp_path / "pool.csv").write_text(f"path,group\n{rows}")
    tests = Dataset.from_records([Record(str(files[0]), "x", "test", "a")])
    pool = check_pool(
        list_unlabelled_pool(ImagesOptions(str(tmp_path / "pool.csv")), None, tests, 100, 0), tests
    )
    assert len(pool) == 5

    def vectors(part):
        return normal(len(part), 64, seed=len(part))

    assert [*without_test_neighbours(pool, tests, vectors, vectors).paths] == list(
        map(str, files[1::2])
    )


def answers(right, confidence):
    """Held-out answers for two classes, each with the logit that it gives its own answer."""
    labels = np.arange(len(right)) % 2
    chosen = np.where(right, labels, 1 - labels)
    logits = np.eye(2)[chosen] * np.reshape(confidence, (-1, 1))
    return HeldOut(logits, labels, np.full(len(labels), 1 / len(labels)))


def test_a_pool_needs_a_clear_lead_and_may_not_cost_the_sure_answers():
    rows = np.arange(400)
    is_easy = rows < 200
    confidence = np.where(is_easy, 6.0, 0.5)
    before = answers(is_easy | (rows % 5 > 1), confidence)

    def objection(taught):
        return objection_to_pool(taught, before, rows, 0.95)

    swapped = answers(is_easy | (rows % 5 < 3) | (rows == 399), confidence)
    assert objection(swapped) == "bring no clear gain"
    assert objection(answers(is_easy | (rows % 5 > 0), np.where(is_easy, 6.0, 1.5))) == ""
    assert objection(answers(rows % 12 > 0, np.full(400, 3.0))) == "would cost sure answers"


PATTERNS = np.random.default_rng(0).normal(size=(8, 4, 4, 3))


@pytest.fixture
def few_labels(train, one_patch_backbone, tmp_path):
    """Trains on five noisy pictures of each class, too few to find its pattern exactly."""
    data = tmp_path / "data"
    draw_mosaics(data / "train", PATTERNS, 5, noise=1.4, seed=3)
    draw_mosaics(data / "test", PATTERNS, 25, noise=1.4, seed=4)
    usual = {"data": data, "backbone": one_patch_backbone, "head": "average"}
    return lambda name, **flags: bcn_keras.open_run(train(tmp_path / name, **usual | flags))


def test_a_pool_of_the_same_classes_is_kept_and_helps(few_labels, tmp_path, monkeypatch):
    season = draw_mosaics(tmp_path / "season", PATTERNS, 40, noise=1.4, seed=2)
    shutil.copy(tmp_path / "data/test/0/0.png", season / "copy.png")
    monkeypatch.chdir(tmp_path)
    pattern = "season/**/*.png"
    plain, run = few_labels("plain"), few_labels("run", unlabelled=pattern)
    assert 300 <= run.record.unlabelled_used <= 320
    assert run.metrics["num_images"] == plain.metrics["num_images"] == 200
    assert run.metrics["top1"] > plain.metrics["top1"]

    draw_mosaics(tmp_path / "more", PATTERNS[:1], 1, noise=1.4, seed=5)
    monkeypatch.chdir(season)
    later = bcn_keras.fit(tmp_path / "more/0", tmp_path / "later", add_to=run.folder)
    assert later.record.flags["unlabelled"] == str(tmp_path / pattern)
    draw(season / "one_more.png")
    with pytest.raises(bcn_keras.UserError, match="the unlabelled pictures differ"):
        few_labels("run", unlabelled=season)


def test_a_pool_of_mere_noise_is_dropped_whole(few_labels, tmp_path, caplog):
    season = draw_mosaics(tmp_path / "season", 0 * PATTERNS, 40, noise=1.4, seed=2)
    with caplog.at_level("INFO", "bcn_keras"):
        plain, run = few_labels("plain"), few_labels("run", unlabelled=season)
    assert "bring no clear gain, and are not used" in caplog.text
    assert run.record.unlabelled_used == 0
    assert top_scores(run.folder) == top_scores(plain.folder)


def test_views_train_but_are_never_tested(train, tiny_dinov2, tmp_path):
    more = draw_classes(tmp_path / "photos", {"blue": 24, "green": 10, "red": 3})
    flags = {"data": more, "backbone": tiny_dinov2, "head": "token", "block_share": 0.5}
    run = bcn_keras.open_run(train(tmp_path / "run", rare_views=True, **flags))
    assert run.record.flags["rare_views"]
    assert run.metrics["split"] == "folds"
    assert run.metrics["num_images"] == run.record.labels_checked == 37
    assert run.model.get_layer("scorer").get_layer("block_linear").kernel.numpy().any()
    assert [each.label for each in run.predict(more / "red")] == ["red"] * 3


def test_adapters_learn_the_pseudo_labels_too(few_labels, tmp_path, monkeypatch):
    learnt, take = [], Feed.take

    def watched(feed):
        [(_, targets)] = passes = take(feed)
        learnt.extend(targets.numpy())
        return passes

    monkeypatch.setattr(Feed, "take", watched)
    season = draw_mosaics(tmp_path / "season", PATTERNS, 40, noise=1.4, seed=2)
    # With no hold-out to compare on, adapters are kept.
    run = few_labels("run", unlabelled=season, adapter_rank=2, adapter_epochs=1, val_fraction=0.0)
    assert run.record.flags["adapter_rank"] == 2
    soft = [row for row in learnt if np.count_nonzero(row) > 1]
    assert len(np.unique(soft, axis=0)) == run.record.unlabelled_used > 0
