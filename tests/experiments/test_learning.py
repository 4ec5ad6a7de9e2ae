"""Why the papers' flagfiles once failed to learn, on their own weights and real photos."""

import math

import keras
import numpy as np
import pytest

import bcn_keras
from bcn_keras.cli import flags
from bcn_keras.finetune.journal import Journal
from bcn_keras.finetune.starts import silence_residual_branches
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.settings import ModelSettings
from bcn_keras.recipe.settings import TrainSettings
from experiments.benchmarks.recipes import SHORT_RUNS
from experiments.comparison import runs
from tests.helpers import ROOT, normal

FROZEN = "--epochs=0 --cache_features --augmentation=none"


@pytest.fixture
def trained(birds, monkeypatch):
    """Of five species. It stores no model, since VGG's dense layers weigh half a gigabyte."""
    monkeypatch.setattr(Journal, "save", lambda *_: None)

    def of(recipe, more):
        arguments = [f"--flagfile={ROOT}/experiments/{recipe}.flags", f"--data={birds}"]
        given = flags.parse(TrainSettings, [*arguments, *FROZEN.split(), *more.split()])
        return runs.train_variant(given)

    return of


def test_the_benchmark_and_a_status_line_cover_every_flagfile():
    folder = ROOT / "experiments"
    files = list(folder.rglob("*.flags"))
    assert {str(file.relative_to(folder).with_suffix("")) for file in files} == SHORT_RUNS.keys()
    assert not [file for file in files if "short run" not in file.read_text()]


def test_bcn_at_the_papers_strength_and_rate_needs_the_loss_scaled(trained):
    guessing = math.log(5) + 10 / 5
    scaled, plain = (
        trained("cub", f"--image_size=112 --head_epochs=15 --normalize_loss={is_scaled}")
        for is_scaled in (True, False)
    )
    assert 11 * scaled["losses"][-1] < guessing < plain["losses"][-1]
    assert scaled["top1"] > 0.4


def test_the_hinge_learns_from_a_whitened_projection(trained):
    assert trained("dtd", "--image_size=96")["top1"] > 0.7


def test_vggs_dense_layers_survive_a_new_classifier(trained):
    first, last = trained("variants/cub_fc", "--head_epochs=2")["losses"]
    assert last < first < math.log(5)


def test_a_random_resnets_features_start_small():
    classifier = Classifier.build(
        bcn_keras.load_backbone("resnet50", 32, "none"), ModelSettings(head="average"), 2
    )

    def energy():
        features = classifier.backbone(128 + 50 * normal(8, 32, 32, 3), training=True)["mean"]
        return np.mean(keras.ops.square(features))

    before = energy()
    silence_residual_branches(classifier)
    assert math.isclose(energy(), 0.5, rel_tol=0.2)  # That of a rectified standard normal.
    assert before > 2
