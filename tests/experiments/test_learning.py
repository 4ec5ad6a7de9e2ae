"""Why the papers' flagfiles once failed to learn, on their own weights and real photos."""

import math
import re

import keras
import numpy as np
import pytest

import bcn_keras
from bcn_keras.cli import flags
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.features import engine
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.heads import Average
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from bcn_keras.training.fitting import fit_classifier
from bcn_keras.training.recipe import building
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.recipe.request import Request
from bcn_keras.training.recipe.resolving import resolve_recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.head_start import silence_residual_branches
from experiments import cifar
from experiments.benchmarks.recipes import SHORT_RUNS
from tests.helpers import ROOT, normal, read_json

FROZEN = "--epochs=0 --cache_features --augmentation=none"


@pytest.fixture
def trained(birds, tmp_path, monkeypatch):
    """Gives a classifier of five species, and each epoch's loss."""
    monkeypatch.setattr(Checkpointer, "save", lambda *_: None)  # VGG weighs half a gigabyte.
    monkeypatch.setattr(engine, "MIN_WEIGHTS_TO_CONVERT", math.inf)  # Not for so few pictures.
    built, build = [], building.build_backbone

    def build_once(*arguments):
        """The backbone stays frozen, so a test's runs can share it."""
        built[:] = built or [build(*arguments)]
        return built[0]

    monkeypatch.setattr(building, "build_backbone", build_once)

    def of(flagfile, more):
        arguments = [f"--flagfile={ROOT}/experiments/{flagfile}.flags", f"--data={birds}"]
        given = flags.parse(TrainOptions, [*arguments, *FROZEN.split(), *more.split()])
        dataset = check_pictures(read_dataset(DataOptions.of(given)))
        checkpointer = Checkpointer(tmp_path, Workers())
        recipe = resolve_recipe(Request(given).with_data(dataset))
        fitted = fit_classifier(recipe, dataset, building.Backbones(), checkpointer)
        return fitted, [epoch["loss"] for epoch in checkpointer.history]

    return of


def accuracy(fitted):
    test = fitted.dataset.split("test")
    answers = [each["logits"].argmax() for each in fitted.store.answers(test, fitted.classifier)]
    return np.mean(answers == test.labels)


def test_the_benchmark_and_a_status_line_cover_every_flagfile():
    folder = ROOT / "experiments"
    files = list(folder.rglob("*.flags"))
    names = {str(file.relative_to(folder).with_suffix("")) for file in files}
    assert names == SHORT_RUNS.keys() | {row.flagfile for row in cifar.ROWS}
    assert not [file for file in files if not re.search("short run|Run in full", file.read_text())]


def test_bcn_at_the_papers_strength_and_rate_needs_the_loss_scaled(trained):
    guessing = math.log(5) + 10 / 5
    (fitted, scaled), (_, plain) = (
        trained("cub", f"--image_size=112 --head_epochs=15 --normalize_loss={is_scaled}")
        for is_scaled in (True, False)
    )
    assert 11 * scaled[-1] < guessing < plain[-1]
    assert accuracy(fitted) > 0.4


def test_the_hinge_learns_from_a_whitened_projection(trained):
    fitted, _ = trained("dtd", "--image_size=96")
    assert accuracy(fitted) > 0.7


def test_vggs_dense_layers_survive_a_new_classifier(trained):
    # The cut leaves two steps an epoch.
    _, (first, last) = trained("variants/cub_fc", "--head_epochs=2 --imbalance_ratio=100")
    assert last < first < math.log(5)


@pytest.mark.parametrize("head", ["fc", "fisher"])
def test_a_wide_head_learns_from_few_pictures_and_steps(real_data, train, tmp_path, head):
    rows = ["path,label,split"]
    for fruit, count in {"Avocado": 24, "Banana": 12, "Kiwi": 8, "Lemon": 4}.items():
        for split, limit in {"train": count, "test": 15}.items():
            files = sorted(real_data.glob(f"grocery/{split}/Fruit/{fruit}/*.jpg"))[:limit]
            rows += [f"{file},{fruit},{split}" for file in files]
    (tmp_path / "fruit.csv").write_text("\n".join(rows))
    short = {"backbone": "resnet18", "image_size": 96, "head_epochs": 5, "epochs": 0}
    run = train(tmp_path / "run", data=tmp_path / "fruit.csv", recipe="auto", head=head, **short)
    assert (
        read_json(run / "metrics.json")["balanced_accuracy"] > 0.6
    )  # The plainest head gets 0.68.


def test_a_random_resnets_features_start_small():
    classifier = Classifier.build(bcn_keras.load_backbone("resnet50", 32, "none"), Average(), 2)

    def energy():
        features = classifier.backbone(128 + 50 * normal(8, 32, 32, 3), training=True)["mean"]
        return np.mean(keras.ops.square(features))

    before = energy()
    silence_residual_branches(classifier)
    assert math.isclose(energy(), 0.5, rel_tol=0.2)  # That of a rectified standard normal.
    assert before > 2
