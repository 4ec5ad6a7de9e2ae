"""The model of a job that is still in training, which is rebuilt from its newest checkpoint.

A checkpoint holds only weights. So a job also stores its model's layers, its flags and its pictures
before its first step, and deletes them when it has finished.
"""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from bcn_keras.common.errors import UserError
from bcn_keras.common.files import write_json
from bcn_keras.common.options import Flags
from bcn_keras.dataset.table import Dataset
from bcn_keras.models.classifier import Classifier
from bcn_keras.runs.record import CHECKPOINTS, IN_TRAINING, write_pictures
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.recipe.stages import AdapterStage
from bcn_keras.training.tuning.blocks import with_adapters
from bcn_keras.training.tuning.checkpoints import (
    Checkpoint,
    assign_if_shapes_match,
    read_newest,
)

DESCRIPTION = "model.json"


class ModelInTraining(NamedTuple):
    """A job's model as its newest checkpoint has it.

    Attributes:
        flags: The recipe's flags, with what the race and the search have chosen.
    """

    model: keras.Model
    flags: Flags
    checkpoint: Checkpoint


def describe_job(folder: Path, recipe: Recipe, model: keras.Model, dataset: Dataset) -> None:
    """Stores in a run folder what `rebuild_model` and `evaluate` need beside a checkpoint."""
    seen_by = np.where(dataset.splits == "train", "backbone", dataset.seen_by)
    write_pictures(folder / IN_TRAINING, dataclasses.replace(dataset, seen_by=seen_by))
    layers = keras.saving.serialize_keras_object(model)
    write_json(folder / IN_TRAINING / DESCRIPTION, {"flags": recipe.values(), "layers": layers})


def rebuild_model(folder: Path) -> ModelInTraining:
    """Rebuilds the model of the unfinished job in a run folder, which may still be running.

    Raises:
        UserError: If the job has no checkpoint that fits.
    """
    file = folder / IN_TRAINING / DESCRIPTION
    checkpoint = read_newest(folder / CHECKPOINTS)
    no_checkpoint = UserError(
        f"The run in {folder} has not finished, and has no checkpoint to score yet. Its command "
        "will resume it."
    )
    if not (checkpoint and file.is_file()):
        raise no_checkpoint
    description = json.loads(file.read_bytes())
    model = keras.saving.deserialize_keras_object(description["layers"], safe_mode=True)
    if not assign_if_shapes_match(model.variables, checkpoint.weights[: len(model.variables)]):
        raise no_checkpoint
    adapters = Recipe.of(description["flags"]).adapters
    if adapters and checkpoint.stage == adapters.NUMBER:
        _merge_adapters(Classifier.from_model(model), adapters, checkpoint)
    return ModelInTraining(model, description["flags"], checkpoint)


def _merge_adapters(classifier: Classifier, spec: AdapterStage, checkpoint: Checkpoint) -> None:
    """Adds the checkpoint's adapters, which end its stage's state, to the backbone's weights."""
    stored = {id(variable) for variable in classifier.as_model().variables}
    adapted, blocks = with_adapters(classifier, spec.adapter_rank, seed=0)
    factors = [variable for variable in adapted.variables if id(variable) not in stored]
    for factor, array in zip(factors, checkpoint.optimizer[-len(factors) :], strict=True):
        factor.assign(array)
    for block in blocks:
        block.merge()
