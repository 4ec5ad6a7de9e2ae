"""The `distill` job: a small network, the student, learns a run's labels and its pseudo-labels."""

import dataclasses
from pathlib import Path

import numpy as np

from bcn_keras.common.console import collecting_caveats, log
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import file_digest
from bcn_keras.common.options import Flags
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.pictures import sample_sizes
from bcn_keras.dataset.places import Places
from bcn_keras.dataset.pool import check_pool, without_test_neighbours
from bcn_keras.dataset.splits import without_leaks
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.framing import PictureSpec
from bcn_keras.jobs.ending import Job, complete
from bcn_keras.jobs.failures import explaining_failures
from bcn_keras.jobs.finalize import NewRun, finalize
from bcn_keras.jobs.options import DistillOptions
from bcn_keras.jobs.records import as_trained, new_record
from bcn_keras.jobs.requests import make_request
from bcn_keras.jobs.teacher import Teacher
from bcn_keras.models.backbones import describe
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from bcn_keras.reports.student import comparison_table
from bcn_keras.runs.record import MODEL
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit_draws import inherit_draws
from bcn_keras.training.fitted import FitInputs, Fitted
from bcn_keras.training.hold_out import with_hold_out
from bcn_keras.training.probe.symmetry import strongest_augmentation
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.recipe import GOAL_FLAGS, Recipe
from bcn_keras.training.recipe.resolving import resolve_recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.fine_tuning import run_stages
from bcn_keras.training.tuning.head_start import start_head

STUDENT_FLAGS = {
    "recipe": "none",
    "head": "average",
    "batch_size": 32,
    "warmup_epochs": 1.0,
    "optimizer": "adamw",
    "learning_rate": 2e-3,
    "weight_decay": 0.05,
}
INHERITED_FLAGS = (*DataOptions.flags(), *PictureSpec.flags(), *GOAL_FLAGS)
# The network shrinks a picture 32 times. In the same time, more steps gain more than more pixels.
IMAGE_SIZES = (96, 128)
ENLARGEMENT = 1.5
TOTAL_PIXELS = 64_000 * 128**2  # In all the steps, which then take 15 minutes on two cores.
MIN_EPOCHS, MAX_EPOCHS = 5, 60
HELD_OUT_PICTURES = 250
MIN_HELD_OUT_SHARE, MAX_HELD_OUT_SHARE = 0.1, 0.2  # Of the labelled pictures.


@collecting_caveats()
def distill(run: StoredRun, options: DistillOptions) -> None:
    """Trains a student of the `run`, or goes on with one, and prints the two side by side."""
    output = Path(options.output).expanduser()
    if output.resolve() == run.folder.resolve():
        raise UserError(f"--output={output} is the run itself. Give a new folder.")
    workers = Workers()
    with explaining_failures(workers):
        teacher = Teacher(run, _teachers_pictures(run, options))
        table = dataclasses.replace(teacher.table, seen_by=np.full_like(teacher.table.seen_by, ""))
        dataset = without_leaks(table)
        # The teacher's seed draws the pictures whose features its own job has cached.
        listing = {name: run.record.flags.get(name) for name in ("group_column", "seed")}
        pool = check_pool(options.pool.listed(options.values() | listing, table), table)
        request = make_request(_student_flags(run, options, dataset, pool), workers).with_data(
            dataset
        )
        recipe = resolve_recipe(request)

        teacher_digest = file_digest(run.folder / MODEL)
        record = dataclasses.replace(
            new_record(request, table, pool, teacher_digest),
            teacher=run.source,
            named_classes=run.record.named_classes,
            renames=run.record.renames,
        )

        def make_run() -> NewRun:
            checkpointer = Checkpointer(output, workers)
            fitted = _train_student(recipe, dataset, pool, teacher, checkpointer)
            inherit_draws(run.notes_folder, output)
            return finalize(fitted, as_trained(record, fitted.recipe, checkpointer), table, output)

        complete(Job(output, record, table, pool, teacher_digest, flag="output"), make_run)
        log.info("%s", comparison_table(run, StoredRun.open(output), dataset.split("train")))


def _teachers_pictures(run: StoredRun, options: DistillOptions) -> Dataset:
    """Finds and checks the pictures that the teacher's own job had."""
    table = run.dataset(options.data).relabelled(run.class_names)
    if run.is_archive and options.data:
        listed = read_dataset(DataOptions(options.data), classes=run.class_names)
        given = check_pictures(listed.relabelled(run.class_names))
        learnt = set(table.digests)
        is_learnt = [digest in learnt for digest in given.digests]
        table = dataclasses.replace(given, seen_by=np.where(is_learnt, "backbone", given.seen_by))
    if not (table.labels >= 0).any():
        raise UserError(
            f"The run in {run.source} has no labelled pictures, or they are gone. Say where "
            "they lie with --data, or label some with `review` and `train --add_to`."
        )
    return check_pictures(table)


def _student_flags(
    run: StoredRun, options: DistillOptions, dataset: Dataset, pool: Dataset
) -> Flags:
    """Returns the flags with which `train` would train the student."""
    old = run.record.flags
    inherited = {
        name: old[name] for name in old if name in INHERITED_FLAGS and old[name] is not None
    }
    num_labelled = dataset.counts().sum()
    image_size = options.image_size or _image_size(options, dataset)
    epochs = round(TOTAL_PIXELS / image_size**2 / max(num_labelled + len(pool), 1))
    held_out_share = HELD_OUT_PICTURES / max(num_labelled, 1)
    chosen = {
        "image_size": image_size,
        "epochs": options.epochs or int(np.clip(epochs, MIN_EPOCHS, MAX_EPOCHS)),
        "loss": "logit_adjusted" if inherited["goal"] == "balanced" else "cross_entropy",
        "val_fraction": float(np.clip(held_out_share, MIN_HELD_OUT_SHARE, MAX_HELD_OUT_SHARE)),
    }
    for name in ("backbone", "weights", "checkpoint_minutes", "seed"):
        if getattr(options, name) is not None:
            chosen[name] = getattr(options, name)
    return inherited | STUDENT_FLAGS | chosen


def _image_size(options: DistillOptions, dataset: Dataset) -> int:
    """Chooses the student's input. Small pictures need no large one, whose area costs time."""
    backbone = describe(options.backbone, options.weights)
    if backbone.patch_size > 1:
        return backbone.sizes[0]
    wanted = ENLARGEMENT * np.median([max(size) for size in sample_sizes(dataset)])
    return min(IMAGE_SIZES, key=lambda side: abs(side - wanted))


def _train_student(
    recipe: Recipe, dataset: Dataset, pool: Dataset, teacher: Teacher, checkpointer: Checkpointer
) -> Fitted:
    """Holds out pictures, lets the teacher pseudo-label the pool, and trains on both."""
    store = dataclasses.replace(Backbones().open(recipe), use_cache=True)
    places = Places(teacher.run.record.place_column, teacher.run.record.holds_out_places)
    if teacher.can_forget or not (len(pool) and teacher.has_learnt_any):
        dataset = with_hold_out(
            FitInputs(store, dataset, places=places), recipe, checkpointer
        ).dataset
    else:
        dataset = teacher.hold_out_unseen(dataset)
    train = dataset.split("train")
    pool = without_test_neighbours(
        pool, dataset.take(dataset.splits != "train"), store.vectors, store.vectors
    )

    assert recipe.full_stage
    augmentation = strongest_augmentation(store, train, recipe.seed)
    full_stage = recipe.full_stage.with_augmentation(augmentation)
    recipe = dataclasses.replace(recipe, full_stage=full_stage)
    log.info(
        "The student is %s at %d pixels. It learns from %s labelled and %s unlabelled pictures.",
        recipe.features.backbone,
        recipe.pictures.image_size,
        f"{len(train):,}",
        f"{len(pool):,}",
    )
    if not len(pool):
        log.warning("With no --unlabelled pictures, the student learns nothing from the teacher.")
    pseudo_labels = teacher.pseudo_label(pool, train) if len(pool) else None

    classifier = start_head(recipe, store, train, origin=None)
    store = run_stages(recipe, classifier, store, dataset, checkpointer, pseudo_labels)
    findings = {"unlabelled_used": len(pool)}
    return Fitted(classifier, recipe, store, dataset, findings=findings, places=places)
