import dataclasses

import keras
import pytest

from bcn_keras.cli import flags
from bcn_keras.common.errors import UserError
from bcn_keras.jobs import dry_run, train
from bcn_keras.training.recipe import building
from bcn_keras.training.recipe.options import TrainOptions
from tests.helpers import ROOT

RECIPES = sorted((ROOT / "experiments").rglob("*.flags"))
built, build_backbone = {}, building.build_backbone


def build_once(spec, *options):
    """Many recipes share a backbone, and building it is most of a dry run."""
    if spec.blocks:  # A transformer's blocks are all alike.
        spec = dataclasses.replace(spec, config=spec.config | {"num_hidden_layers": 1})
    if (key := (spec.weights, *options)) not in built:
        built[key] = build_backbone(spec, *options)
    return built[key]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_every_recipe_describes_itself_and_passes_a_dry_run(
    recipe, tfds, tmp_path, monkeypatch, caplog
):
    text = recipe.read_text()
    assert f"--flagfile={recipe.relative_to(ROOT)}" in text
    assert all(f"# {title}: " in text for title in ("Data", "The paper's figure", "Status"))
    if "--init_from" in text:
        return  # It needs a finished run, which test_cifar.py gives it.

    monkeypatch.setattr(building, "build_backbone", build_once)
    monkeypatch.setattr(dry_run, "forecast", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    # In this scope no weight gets a value. A dry run needs only their shapes.
    with caplog.at_level("INFO", "bcn_keras"), keras.StatelessScope(initialize_variables=False):
        train.train(flags.parse(TrainOptions, [f"--flagfile={recipe}", "--dry_run"]))
    assert "the head weighs" in caplog.text
    assert "No effect" not in caplog.text or recipe.parent.name == "variants"
    assert not list(tmp_path.iterdir())


def test_without_its_data_the_missions_command_says_what_to_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"data/inat2018\. Download train_val2018\.tar\.gz"):
        train.train(flags.parse(TrainOptions, [f"--flagfile={ROOT}/experiments/inat.flags"]))
