"""The `distill` job: a small network, the student, learns a run's labels and its guesses."""

import dataclasses
from pathlib import Path

import numpy as np

from bcn_keras.common.console import collecting_caveats, log
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import file_digest
from bcn_keras.common.options import Flags
from bcn_keras.common.workers import Workers
from bcn_keras.dataset import pool as pools
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.pictures import sample_sizes
from bcn_keras.dataset.places import Places
from bcn_keras.dataset.splits import for_fitting
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.framing import PictureSpec
from bcn_keras.jobs import run_folder
from bcn_keras.jobs.finalize import finalize
from bcn_keras.jobs.options import DistillOptions
from bcn_keras.jobs.teacher import Teacher
from bcn_keras.jobs.train import as_trained, explained, new_record, request_of
from bcn_keras.models.backbones import describe
from bcn_keras.readers.options import DataOptions
from bcn_keras.reports.report import REPORT, write_results
from bcn_keras.reports.scores import summarize
from bcn_keras.reports.student import side_by_side
from bcn_keras.runs.migrate import as_known_to, comparable
from bcn_keras.runs.record import MODEL
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit_draws import inherit_draws
from bcn_keras.training.fitting import with_hold_out
from bcn_keras.training.probe.solving import Fitted
from bcn_keras.training.probe.symmetry import strongest_augmentation
from bcn_keras.training.recipe.automatic import Request
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.recipe import WISHES
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.fine_tuning import run_stages
from bcn_keras.training.tuning.head_start import start_head

TRAINING = {
    **{"recipe": "none", "head": "average", "batch_size": 32, "warmup_epochs": 1.0},
    **{"optimizer": "adamw", "learning_rate": 2e-3, "weight_decay": 0.05},
}
# The network shrinks a picture 32 times. In the same time, more steps gain more than more pixels.
SIDES, ENLARGEMENT = (96, 128), 1.5
PIXELS = 64_000 * 128**2  # In all the steps, which then take a quarter of an hour on two cores.
FEWEST_EPOCHS, MOST_EPOCHS = 5, 60
HELD_OUT = 250  # Pictures.
HELD_OUT_SHARES = 0.1, 0.2  # The least and the most of the labels that they may be.


@collecting_caveats()
def distill(teacher: StoredRun, options: DistillOptions) -> None:
    """Runs the job, or goes on with it, and prints the two runs side by side."""
    output, workers = Path(options.output).expanduser(), Workers()
    if output.resolve() == teacher.folder.resolve():
        raise UserError(f"--output={output} is the run itself. Give a new folder.")
    with explained(workers):
        own = _pictures_of(teacher, options)
        pictures = dataclasses.replace(own, seen_by=np.full_like(own.seen_by, ""))
        dataset = for_fitting(pictures)
        # The teacher's seed draws the pictures whose features its own job has cached.
        taken = {name: teacher.record.flags.get(name) for name in ("group_column", "seed")}
        pool = pools.check_pool(options.pool.listed(options.values() | taken, pictures), pictures)
        request = request_of(_flags(teacher, options, dataset, pool), workers).with_data(dataset)
        request.recipe()  # Refuses bad flags before anything is written.
        teachers_model = file_digest(teacher.folder / MODEL)
        record = dataclasses.replace(
            new_record(request, pictures),
            pool_fingerprint=pools.fingerprint(pool, teachers_model),
            teacher=str(teacher.folder),
            named_classes=teacher.record.named_classes,
            renames=teacher.record.renames,
        )
        begun = run_folder.work_in(output)
        same_way = dataclasses.replace(
            comparable(record, begun, pictures),
            pool_fingerprint=pools.fingerprint(as_known_to(begun, pool), teachers_model),
        )
        with run_folder.claim(output, same_way, "output") as stored:
            if stored.finished:
                log.info("The run in %s is already finished.", output)
            else:
                checkpointer = Checkpointer(output, workers)
                fitted = _train(request, dataset, pool, Teacher(teacher, own), checkpointer)
                record = as_trained(record, fitted.recipe, checkpointer)
                run, marked, scored = finalize(fitted, record, pictures, output, origin=None)
                write_results(output, run, scored)
                inherit_draws(teacher.folder, output)
                run_folder.finish(run, marked, fitted.recipe)
                log.info("Finished. The report is %s.", output / REPORT)
        student, train = StoredRun.open(output), dataset.split("train")
        log.info("%s\n%s", summarize(student.metrics), side_by_side(teacher, student, train))


def _pictures_of(teacher: StoredRun, options: DistillOptions) -> Dataset:
    own = teacher.dataset(options.data).relabelled(teacher.class_names)
    if not (own.labels >= 0).any():
        raise UserError(
            f"The run in {teacher.folder} has no labelled pictures, or they are gone. Say where "
            "they lie with --data, or label some with `review` and `train --add_to`."
        )
    return check_pictures(own)


def _flags(teacher: StoredRun, options: DistillOptions, dataset: Dataset, pool: Dataset) -> Flags:
    """The student's, as `train` takes them."""
    inherited, labelled = (*DataOptions.flags(), *PictureSpec.flags(), *WISHES), dataset.counts()
    old = {k: v for k, v in teacher.record.flags.items() if k in inherited and v is not None}
    side = options.image_size or _side(options, dataset)
    epochs = round(PIXELS / side**2 / max(labelled.sum() + len(pool), 1))
    chosen = {
        "image_size": side,
        "epochs": options.epochs or int(np.clip(epochs, FEWEST_EPOCHS, MOST_EPOCHS)),
        "loss": "logit_adjusted" if old["goal"] == "balanced" else "cross_entropy",
        "val_fraction": float(np.clip(HELD_OUT / max(labelled.sum(), 1), *HELD_OUT_SHARES)),
    }
    named = {x: getattr(options, x) for x in ("backbone", "weights", "checkpoint_minutes", "seed")}
    return old | TRAINING | chosen | {name: x for name, x in named.items() if x is not None}


def _side(options: DistillOptions, dataset: Dataset) -> int:
    """Small pictures need no large input, and the time goes with its area."""
    if (backbone := describe(options.backbone, options.weights)).patch_size > 1:
        return backbone.sizes[0]
    wanted = ENLARGEMENT * np.median([max(size) for size in sample_sizes(dataset)])
    return min(SIDES, key=lambda side: abs(side - wanted))


def _train(
    request: Request, dataset: Dataset, pool: Dataset, teacher: Teacher, checkpointer: Checkpointer
) -> Fitted:
    store = Backbones().open(recipe := request.recipe())
    store = dataclasses.replace(store, use_cache=True)
    places = Places(teacher.run.record.place_column, teacher.run.record.holds_out_places)
    if teacher.can_forget or not len(pool):
        dataset = with_hold_out(dataset, recipe, store, checkpointer, places)
    else:
        dataset = teacher.with_own_hold_out(dataset)
    train, tests = dataset.split("train"), dataset.take(dataset.splits != "train")
    pool = pools.apart_from(pool, tests, store.vectors, store.vectors)
    augmentation = strongest_augmentation(store, train, recipe.seed)
    recipe = request.recipe({"augmentation": augmentation})
    log.info(
        "The student is %s at %d pixels. It learns from %s labelled and %s unlabelled pictures.",
        *(recipe.features.backbone, recipe.pictures.image_size),
        *(f"{len(train):,}", f"{len(pool):,}"),
    )
    if not len(pool):
        log.warning("With no --unlabelled pictures, the student learns nothing from the teacher.")
    guesses = teacher.guesses(pool, train) if len(pool) else None
    classifier = start_head(recipe, store, train, origin=None)
    store = run_stages(recipe, classifier, store, dataset, checkpointer, guesses)
    findings = {"unlabelled_used": len(pool)}
    return Fitted(classifier, recipe, store, dataset, findings=findings, places=places)
