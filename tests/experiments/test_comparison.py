import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.common.errors import UserError
from bcn_keras.common.workers import Workers
from bcn_keras.readers.options import DataOptions
from bcn_keras.training.recipe.options import TrainOptions
from experiments.comparison import runs, schedules
from experiments.comparison.options import CompareOptions
from experiments.comparison.schedules import Schedule, best_epochs, best_rate
from experiments.comparison.variants import compare, read_variants
from tests.helpers import ROOT, read_json

START = Schedule("learning_rate", 0.01, "epochs", 5)


@pytest.fixture
def shared(photos, tiny_resnet):
    return {"data": str(photos), "backbone": tiny_resnet, "image_size": 32}


def options_for(folder, variants, **more):
    (folder / "list.txt").write_text(variants)
    return CompareOptions(str(folder / "list.txt"), str(folder), **more)


@pytest.mark.parametrize("name", ["bcn", "heads", "end_to_end"])
def test_the_lists_of_claims_keep_the_papers_backbones_and_widths(name):
    variants = read_variants(ROOT / f"experiments/claims/{name}.txt")
    assert len({TrainOptions.of(flags) for flags in variants.values()}) == len(variants) > 1
    for flags in variants.values():
        assert flags["backbone"] == ("vgg16" if name == "heads" else "resnet50")
        assert flags["epochs"] <= 3
        assert not flags.keys() & {"gaspp_filters", "sketch_dim"}


def test_compare(shared, tmp_path):
    variants = "--head_epochs=1\n--val_fraction=0\n# A note\nPlain:\n$x$: --head=lrbp\n"
    compare(options_for(tmp_path, variants, seeds="0,1"), shared)
    results = [read_json(path) for path in (tmp_path / "results").iterdir()]
    plain = [100 * r["balanced_accuracy"] for r in results if "head" not in r["flags"]]
    assert (len(results), len(plain)) == (4, 2)
    mean, spread = sum(plain) / 2, abs(plain[0] - plain[1]) / 2**0.5
    assert f"| Plain   | {mean:.1f} ± {spread:.1f}" in (tmp_path / "table.md").read_text()
    assert {path.stem for path in tmp_path.glob("*.png")} == {"accuracy", "norms", "entropy"}
    assert all(0 < x <= math.log(3) + 1e-6 for r in results for x in r["class_entropies"])


def test_compare_names_the_variant_that_fails(shared, tmp_path):
    options = options_for(tmp_path, "Wild: --optimizer=sgd --learning_rate=1e38\n")
    with pytest.raises(UserError, match=r"^Wild: .*learning_rate"):
        compare(options, shared | {"head_epochs": 3})


@given(st.integers(-5, 5))
def test_the_walk_finds_the_best_rate_past_any_that_diverge(steps):
    best = START.scaled(steps).rate

    def error_of(schedule):
        return math.inf if schedule.rate > 2 * best else 1 + abs(math.log(schedule.rate / best))

    assert best_rate(START, error_of).rate == best


def test_the_epochs_double_for_as_long_as_that_gains():
    found = best_epochs(START, lambda schedule: max(20 / schedule.epochs, 1))
    assert (found.epochs, found.has_converged) == (20, True)
    assert not best_epochs(START, lambda schedule: 1 / schedule.epochs).has_converged


def test_tuning_sees_no_test_picture_and_resumes(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(schedules, "MAX_RATE_STEPS", 0)
    monkeypatch.setattr(schedules, "MAX_DOUBLINGS", 0)
    scored, logits = [], runs._logits
    monkeypatch.setattr(runs, "_logits", lambda fit, x: scored.append(x) or logits(fit, x))
    variants = "A: --recipe=none --head_epochs=1 --epochs=0"
    options = options_for(tmp_path, variants, seeds="0", tune=True, per_class=5)
    for _ in range(2):
        compare(options, shared)
    assert [{*each.splits} for each in scored] == [{"val"}, {"val"}, {"test"}]
    pictures = runs.read_splits(DataOptions(shared["data"]), with_val=True, per_class=5)
    assert pictures.counts().max() == 5
    assert not {*scored[0].keys} & {*pictures.split("train").keys}


def test_a_shared_head_stage_changes_no_result(shared, tmp_path):
    flags = shared | {"recipe": "none", "head_epochs": 1, "head_learning_rate": 0.1, "epochs": 1}
    together, alone = (runs.Runs(tmp_path / x, Workers(), False, None) for x in "ab")
    together.test_result(flags | {"learning_rate": 0.1})
    first, second = (each.test_result(flags)["losses"] for each in (together, alone))
    assert first == pytest.approx(second, rel=1e-5)
