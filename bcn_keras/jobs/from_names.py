"""A first run from the classes' names alone. Nothing has tested it, so it claims nothing."""

import dataclasses
from pathlib import Path

import numpy as np

from bcn_keras.common.console import collecting_caveats, log
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.directions import centred_directions, near_duplicate_radius
from bcn_keras.dataset.pool import NO_PICTURES, check_pool
from bcn_keras.features.names import class_vectors
from bcn_keras.images.framing import PictureSpec
from bcn_keras.jobs import run_folder
from bcn_keras.jobs.train import new_record, request_of
from bcn_keras.jobs.training_data import BY_NAMES
from bcn_keras.readers.class_lists import read_class_names
from bcn_keras.reports.report import write_untested
from bcn_keras.reports.scores import summarize
from bcn_keras.runs.migrate import read_metrics
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.messages import tell_race
from bcn_keras.training.recipe.building import Backbones, build_classifier
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.recipe.recipe import WISHES

LOGIT_SCALE = 100.0  # Near SigLIP's own.
LOOKED_AT = 200  # Pictures.
TAKEN = (
    *("classes", "unlabelled", "image_root", "path_column", "boxes", "workdir", "dry_run"),
    *("recipe", "backbone", "weights", *PictureSpec.flags(), *WISHES),
)


@collecting_caveats()
def train_from_names(given: Flags) -> bool:
    """Gives whether a run was written."""
    job = TrainOptions.of(given)
    if idle := sorted(given.keys() - {*TAKEN, "data"}):
        names = ", ".join(f"--{name}" for name in idle)
        raise UserError(f"Without --data there are no labels to learn from, so leave out {names}.")
    if not (job.workdir or job.dry_run):
        raise UserError("--workdir is missing. Give a new folder for the run.")
    if len(classes := read_class_names(job.classes or "")) < 2:
        raise UserError(f"--classes={job.classes} names one class. It needs two or more.")
    # It tells the range of deep pictures, and what a near-duplicate is.
    few = dataclasses.replace(job.pool, max_unlabelled=LOOKED_AT)
    sample = check_pool(few.listed(job.dataset.values(), NO_PICTURES), NO_PICTURES)
    fixed = {"recipe": "quick", "head": "token", "names_weight": LOGIT_SCALE}
    request = request_of(BY_NAMES | given | fixed, Workers()).with_data(sample)
    request = dataclasses.replace(request, counts=np.zeros(len(classes), int))
    if not (recipe := request.recipe()).reads_names:
        raise UserError(f"--backbone={recipe.features.backbone} cannot read names. Leave it out.")
    if job.dry_run:
        log.info("Dry run: %d classes would be known by their names alone.", len(classes))
        return False

    workdir, table = Path(job.workdir).expanduser(), NO_PICTURES.relabelled(classes)
    record = dataclasses.replace(new_record(request, table), named_classes=classes)
    with run_folder.claim(workdir, record) as stored:
        if not stored.finished:
            tell_race(recipe, [], 0)
            store = Backbones().open(recipe)
            classifier = build_classifier(recipe, store, len(classes))
            texts = class_vectors(recipe.backbones[-1], classes)
            classifier.scorer.get_layer("linear").kernel.assign(np.zeros_like(texts.T))
            classifier.add_cosines(LOGIT_SCALE * texts)
            if len(sample):
                vectors = store.vectors(sample)
                guesses = (vectors @ texts.T).argmax(axis=1)
                radius = near_duplicate_radius(centred_directions(vectors), guesses)
                record = dataclasses.replace(record, near_duplicate_radius=radius)
            run = StoredRun(workdir, record, record.decision(None, None), classifier.as_model())
            write_untested(run)
            run_folder.finish(run, table, recipe)
    log.info("%s", summarize(read_metrics(workdir)))
    return True
