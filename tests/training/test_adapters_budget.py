"""The limit on the work that `thorough` spends on adapters on a CPU."""

import json

import numpy as np
import pytest

import bcn_keras
from bcn_keras.training import adapters_budget
from bcn_keras.training.adapters_budget import with_affordable_adapters
from bcn_keras.training.recipe.request import Request
from bcn_keras.training.recipe.resolving import resolve_recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer
from tests.helpers import read_json

JOINED = {"backbone": "dinov2_small", "second_backbone": "siglip2_base"}


def epochs_of(num_pictures, on_gpu=False, **given):
    counts = np.full(2, num_pictures // 2)
    recipe = resolve_recipe(Request({"recipe": "thorough"} | given, counts, on_gpu=on_gpu))
    adapters = with_affordable_adapters(recipe, num_pictures).adapters
    return adapters.adapter_epochs if adapters else 0


# A pass takes 12 billion operations in DINOv2-small, 46 in DINOv2-base and 35 in SigLIP 2.
@pytest.mark.parametrize(
    ("num_pictures", "given", "epochs"),
    [
        (500, JOINED, 8),
        (10_000, {"backbone": "dinov2_small"}, 8),
        (10_000, {"backbone": "dinov2_small", "mirror": True}, 4),
        (5_000, {"backbone": "dinov2_small", "image_size": 448}, 3),
        (10_000, JOINED, 3),
        (10_000, {"backbone": "dinov2_base"}, 2),
        (10_000, JOINED | {"backbone": "dinov2_base"}, 0),
    ],
)
def test_more_work_gets_fewer_epochs(num_pictures, given, epochs):
    assert epochs_of(num_pictures, **given) == epochs


@pytest.mark.parametrize("given", [{"on_gpu": True}, {"adapter_rank": 8}, {"adapter_epochs": 8}])
def test_a_gpu_or_a_users_own_adapters_have_no_budget(given):
    assert epochs_of(10**6, **JOINED, **given) == 8


def test_a_job_that_cannot_afford_adapters_says_so_and_takes_no_step(
    train, tiny_dinov2, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(adapters_budget, "MAX_OPERATIONS", 1)
    with caplog.at_level("INFO", "bcn_keras"):
        run = bcn_keras.open_run(train(tmp_path, recipe="thorough", backbone=tiny_dinov2))
    assert "Adapters would take too long" in caplog.text
    assert "Holding out" not in caplog.text
    assert (run.record.flags["adapter_rank"], run.record.calibrated_on) == (0, "folds")


def test_a_stopped_job_of_format_3_goes_on_with_its_adapters(
    train, tiny_dinov2, tmp_path, monkeypatch, caplog
):
    flags = {"recipe": "thorough", "backbone": tiny_dinov2, "head": "token", "mirror": False}
    flags["checkpoint_minutes"] = 0
    save = Checkpointer.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpointer, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, **flags)
    monkeypatch.setattr(Checkpointer, "save", save)
    record = read_json(tmp_path / "run.json") | {"format_version": 3}
    (tmp_path / "run.json").write_text(json.dumps(record))

    monkeypatch.setattr(adapters_budget, "MAX_OPERATIONS", 1)
    with caplog.at_level("INFO", "bcn_keras"):
        train(tmp_path, **flags)
    assert "Going on from the checkpoint" in caplog.text
    assert "with adapters" in caplog.text
