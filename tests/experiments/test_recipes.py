import dataclasses

import keras
import pytest

from bcn_keras.cli import flags
from bcn_keras.errors import UserError
from bcn_keras.training import building, job
from bcn_keras.training.options import TrainOptions
from experiments.comparison.runs import compare, read_variants
from tests.helpers import ROOT, read_json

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
def test_every_recipe_describes_itself_and_passes_a_dry_run(recipe, tmp_path, monkeypatch, caplog):
    text = recipe.read_text()
    assert f"--flagfile={recipe.relative_to(ROOT)}" in text
    assert all(f"# {title}: " in text for title in ("Data", "The paper's figure", "Status"))

    monkeypatch.setattr(building, "build_backbone", build_once)
    monkeypatch.chdir(tmp_path)
    # In this scope no weight gets a value. A dry run needs only their shapes.
    with caplog.at_level("INFO", "bcn_keras"), keras.StatelessScope(initialize_variables=False):
        job.train(flags.parse(TrainOptions, [f"--flagfile={recipe}", "--dry_run"]))
    assert "the head weighs" in caplog.text
    assert "No effect" not in caplog.text or recipe.parent.name == "variants"
    assert not list(tmp_path.iterdir())


def test_without_its_data_the_missions_command_says_what_to_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"data/inat2018\. Download train_val2018\.tar\.gz"):
        job.train(flags.parse(TrainOptions, [f"--flagfile={ROOT}/experiments/inat.flags"]))


@pytest.mark.parametrize("name", ["bcn", "gaspp", "heads", "end_to_end"])
def test_the_lists_of_claims_parse(name):
    variants = read_variants(ROOT / f"experiments/claims/{name}.txt")
    assert len({TrainOptions.of(given) for given in variants.values()}) == len(variants) > 1


def test_compare(photos, tiny_resnet, tmp_path):
    (tmp_path / "list.txt").write_text(
        "--head_epochs=1\n--val_fraction=0\n# A note\nPlain:\n$x$: --head=lrbp\n"
    )
    shared = {"data": str(photos), "backbone": tiny_resnet, "image_size": 32}
    compare(str(tmp_path / "list.txt"), str(tmp_path), "0,1", shared)
    results = [read_json(path) for path in (tmp_path / "results").iterdir()]
    plain = [100 * r["balanced_accuracy"] for r in results if "head" not in r["flags"]]
    assert (len(results), len(plain)) == (4, 2)
    mean, spread = sum(plain) / 2, abs(plain[0] - plain[1]) / 2**0.5
    assert f"| Plain   | {mean:.1f} ± {spread:.1f}" in (tmp_path / "table.md").read_text()
    assert {path.name for path in tmp_path.glob("*.png")} == {"accuracy.png", "norms.png"}


def test_compare_names_the_variant_that_fails(photos, tiny_resnet, tmp_path):
    (tmp_path / "list.txt").write_text("Wild: --optimizer=sgd --learning_rate=1e38\n")
    shared = {"data": str(photos), "backbone": tiny_resnet, "image_size": 32, "head_epochs": 3}
    with pytest.raises(UserError, match=r"^Wild, seed 4: .*learning_rate"):
        compare(str(tmp_path / "list.txt"), str(tmp_path), "4", shared)
