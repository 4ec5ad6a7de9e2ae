"""`adopt`: a whole run around a model that the user has trained. No weight changes.

The model counts as having learnt from the data's train split, so only its val split calibrates.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.common.console import caveat, collecting_caveats, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import write_text
from bcn_keras.common.options import Flags
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.places import Places, site_column
from bcn_keras.dataset.splits import for_fitting
from bcn_keras.dataset.table import Dataset, random_rows
from bcn_keras.features.store import FeatureStore
from bcn_keras.images.framing import PictureSpec
from bcn_keras.jobs import run_folder
from bcn_keras.jobs.class_order import orders_to_try, tested_order
from bcn_keras.jobs.finalize import finalize
from bcn_keras.models import adopted
from bcn_keras.models.classifier import Classifier, load_model
from bcn_keras.readers.class_lists import names_in
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from bcn_keras.reports.report import REPORT, write_results
from bcn_keras.reports.scores import summarize
from bcn_keras.runs.migrate import comparable, read_metrics
from bcn_keras.runs.record import MODEL, RunRecord
from bcn_keras.training.probe.solving import Fitted
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.recipe.recipe import WISHES, Recipe

CLASS_NAMES = "class_names.txt"
FLAGS = ("model", "class_names", *DataOptions.flags(), *PictureSpec.flags(), *WISHES)
TRIED_ON = 64  # Training pictures.
LEAST_LEARNT = 0.25  # Of the way from chance to no mistake, on those.


@collecting_caveats()
def adopt(
    given: Flags, model: keras.Model | None = None, class_names: Sequence[str] | None = None
) -> bool:
    """Makes a run of a model, and gives whether one was written.

    `model` and `class_names` stand in for the files that the flags of those names would give.
    """
    job = _options(given)
    model = _loaded(Path(job.model).expanduser()) if job.model else adopted.copied(model)
    model = adopted.with_preprocessing(model)
    side = _side(model, given)
    classifier = adopted.as_classifier(model, side)
    table = read_dataset(job.dataset)
    names = names_in(job.class_names, "class_names") if job.class_names else class_names
    orders = orders_to_try(table, job.dataset.data, names)
    orders = _fitting(orders, classifier, table, job)
    if job.dry_run:
        log.info("Dry run: the model fits the data, and nothing was written.")
        return False

    table = check_pictures(table, job.dataset.strict_pictures)
    dataset = for_fitting(table)
    workdir = Path(job.workdir).expanduser()
    flags = {name: TrainOptions.flags()[name].default for name in FLAGS}
    flags |= {"model": str(workdir.absolute() / MODEL), "value_range": dataset.value_range()}
    if names is not None:
        flags["class_names"] = str(workdir.absolute() / CLASS_NAMES)
    flags |= {name: given[name] for name in FLAGS if name in given} | {"image_size": side}
    flags = run_folder.with_absolute_paths(flags)
    recipe = Recipe.of(flags)  # By default it trains every weight, as the user may have.
    store = FeatureStore(classifier.backbone, recipe.pictures, use_cache=False)
    sample, logits = _tried(store, dataset.split("train"))
    order = tested_order(orders, store, dataset.split("train"), is_given=names is not None)
    table, dataset = table.relabelled(order), dataset.relabelled(order)
    _warn_unless_learnt(sample.relabelled(order), logits)
    record = RunRecord(
        *(flags, flags, table.fingerprint(), list(table.class_names), dataset.counts().tolist()),
        given=sorted(given.keys() & flags.keys()),
        model_fingerprint=_fingerprint(model, logits),
    )
    if own := adopted.own_layers(model):
        log.warning(
            "Only a script that defines %s can open this run. Its exports need none.", some(own)
        )
    with run_folder.claim(
        workdir, comparable(record, run_folder.work_in(workdir), table)
    ) as stored:
        if stored.finished:
            log.info("The run in %s is already finished.", workdir)
        else:
            places = Places(site_column(dataset) if job.dataset.find_groups else None)
            fitted = Fitted(classifier, recipe, store, dataset, places=places)
            run, table, scored = finalize(fitted, record, table, workdir, None)
            write_results(workdir, run, scored)
            if names is not None:
                write_text(workdir / CLASS_NAMES, "\n".join(["class", *order, ""]))
            run_folder.finish(run, table, recipe)
            log.info("The report is %s.", workdir / REPORT)
    log.info("%s", summarize(read_metrics(workdir)))
    return True


def _options(given: Flags) -> TrainOptions:
    if tf.distribute.has_strategy():
        raise UserError("Call `adopt` after the strategy's scope has ended.")
    if "val_fraction" in given:
        raise UserError(
            "--val_fraction would hold out pictures that the model has trained on. Put others in "
            "the data's val split."
        )
    if idle := sorted(given.keys() - {*FLAGS, "workdir", "dry_run"}):
        names = ", ".join(f"--{name}" for name in idle)
        raise UserError(f"An adopted model is not trained, so leave out {names}.")
    if not ((job := TrainOptions.of(given)).workdir or job.dry_run):
        raise UserError("--workdir is missing. Give a new folder for the run.")
    return job


def _loaded(file: Path) -> keras.Model:
    if not file.is_file():
        raise UserError(f"--model={file} is no file. Give one that `model.save` has written.")
    if file.name.endswith(".weights.h5"):
        raise UserError(f"--model={file} holds only weights. Use `model.save('model.keras')`.")
    return load_model(file)


def _side(model: keras.Model, given: Flags) -> int:
    own, asked = adopted.input_side(model), given.get("image_size")
    if own and asked not in (None, own):
        raise UserError(f"--image_size={asked} differs from the model's {own}. Leave it out.")
    if not (side := own or asked):
        raise UserError("The model takes pictures of any size. Give the --image_size of training.")
    return side


def _fitting(
    orders: list[list[str]], classifier: Classifier, table: Dataset, job: TrainOptions
) -> list[list[str]]:
    """Keeps those `orders` that have a class for each of the model's outputs."""
    outputs, data = classifier.scorer.output.shape[1], job.dataset.data
    fitting = [order for order in orders if len(order) == outputs]
    if not fitting:
        raise UserError(
            f"The model tells {outputs} classes apart, and there are "
            f"{len(orders[0])} classes: {some(orders[0])}. It needs a logit for each, or one logit "
            f"for two. If --data={data} lacks some classes, name all of them as --class_names."
        )
    if not table.counts().any():
        raise UserError(f"--data={data} needs the pictures that the model trained on.")
    return fitting


def _tried(store: FeatureStore, train: Dataset) -> tuple[Dataset, np.ndarray]:
    """Gives some training pictures and the model's outputs for them, which must be logits."""
    sample = train.take(random_rows(len(train), TRIED_ON, 0))
    logits = store.vectors(sample, "logits")
    if not np.isfinite(logits).all():
        raise UserError("The model's outputs are NaN or infinite. Its training has diverged.")
    if logits.min() >= 0 and np.allclose(logits.sum(axis=1), 1, atol=1e-3):
        raise UserError(
            "The model gives probabilities, and calibration needs logits. Take off its softmax."
        )
    return sample, logits


def _warn_unless_learnt(sample: Dataset, logits: np.ndarray) -> None:
    accuracy, chance = np.mean(logits.argmax(axis=1) == sample.labels), 1 / logits.shape[1]
    if accuracy < chance + LEAST_LEARNT * (1 - chance):
        caveat(
            f"The model is right on only {accuracy:.0%} of its own training pictures. It must take "
            f"RGB pixels from 0 to 255, and give its classes in this order: "
            f"{some(sample.class_names)}."
        )


def _fingerprint(model: keras.Model, logits: np.ndarray) -> str:
    """Its weights, and its first answers, which change with a layer that has none."""
    digest = hashlib.sha256(logits.argsort(axis=1).tobytes())
    for weight in model.get_weights():
        digest.update(weight.tobytes())
    return digest.hexdigest()
