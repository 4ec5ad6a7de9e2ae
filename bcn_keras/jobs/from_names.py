"""Makes a first run from the classes' names alone. Nothing has tested it, so it claims nothing."""

import dataclasses
from pathlib import Path

import numpy as np

from bcn_keras.common.console import collecting_caveats, log
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.directions import centred_directions, near_duplicate_radius
from bcn_keras.dataset.pool import NO_PICTURES, check_pool
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.names import class_vectors
from bcn_keras.images.framing import PictureSpec
from bcn_keras.jobs.ending import Job, complete
from bcn_keras.jobs.finalize import NewRun
from bcn_keras.jobs.options import refuse_other_flags
from bcn_keras.jobs.records import new_record
from bcn_keras.jobs.requests import make_request
from bcn_keras.jobs.training_data import FROM_NAMES_FLAGS
from bcn_keras.readers.class_lists import read_class_names, with_descriptions
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.forecast import announce_downloads
from bcn_keras.training.recipe.building import Backbones, build_classifier
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.recipe.recipe import GOAL_FLAGS, Recipe
from bcn_keras.training.recipe.resolving import resolve_recipe

LOGIT_SCALE = 100.0  # Near SigLIP's own.
FIXED_FLAGS = {"recipe": "quick", "head": "token", "names_weight": LOGIT_SCALE}
ACCEPTED_FLAGS = (
    *("data", "classes", "unlabelled", "image_root", "path_column", "boxes", "workdir", "dry_run"),
    *("detections", "min_confidence", "recipe", "backbone", "weights", *PictureSpec.flags()),
    *(name for name in GOAL_FLAGS if name != "min_recall"),
)
# A few unlabelled pictures tell the range of deep pictures, and how near a near-duplicate is.
PICTURES_SAMPLED = 200


@collecting_caveats()
def train_from_names(given: Flags) -> bool:
    """Makes a zero-shot run from `--classes`, and returns whether one was written."""
    options = TrainOptions.of(given)
    refuse_other_flags(given, ACCEPTED_FLAGS, "Without --data there are no labels to learn from")
    options.require_workdir()
    classes = read_class_names(options.classes or "")
    if len(classes) < 2:
        raise UserError(f"--classes={options.classes} names one class. It needs two or more.")

    few = dataclasses.replace(options.pool, max_unlabelled=PICTURES_SAMPLED)
    sample = check_pool(few.listed(options.dataset.values(), NO_PICTURES), NO_PICTURES)
    request = make_request(FROM_NAMES_FLAGS | given | FIXED_FLAGS, Workers()).with_data(sample)
    request = dataclasses.replace(request, counts=np.zeros(len(classes), int))
    recipe = resolve_recipe(request)
    if not recipe.reads_names:
        raise UserError(f"--backbone={recipe.features.backbone} cannot read names. Leave it out.")
    if options.dry_run:
        log.info("Dry run: %d classes would be known by their names alone.", len(classes))
        return False

    table = with_descriptions(NO_PICTURES.relabelled(classes), options.classes or "")
    record = dataclasses.replace(new_record(request, table), named_classes=classes)
    job = Job(Path(options.workdir).expanduser(), record, table)
    complete(job, lambda: _make_run(job, recipe, sample))
    return True


def _make_run(job: Job, recipe: Recipe, sample: Dataset) -> NewRun:
    """Builds a classifier whose logits are the pictures' scaled cosines with the names."""
    record = job.record
    announce_downloads(recipe)
    store = Backbones().open(recipe)
    classifier = build_classifier(recipe, store, len(record.class_names))
    name_vectors = class_vectors(recipe.backbones[-1], record.class_names, job.table.descriptions)
    classifier.scorer.get_layer("linear").kernel.assign(np.zeros_like(name_vectors.T))
    classifier.add_cosines(LOGIT_SCALE * name_vectors)
    if len(sample):
        vectors = store.vectors(sample)
        predicted = (vectors @ name_vectors.T).argmax(axis=1)
        radius = near_duplicate_radius(centred_directions(vectors), predicted)
        record = dataclasses.replace(record, near_duplicate_radius=radius)
    run = StoredRun(job.folder, record, record.decision(None, None), classifier.as_model())
    return NewRun(run, job.table, recipe, scored=None)
