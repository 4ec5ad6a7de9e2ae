"""The `adopt` job: makes a whole run around a model that the user has trained.

No weight changes. The model counts as having learnt from the data's train split, so only its val
split calibrates.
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
from bcn_keras.dataset.renaming import Vocabulary
from bcn_keras.dataset.splits import without_leaks
from bcn_keras.dataset.table import Dataset, random_rows
from bcn_keras.features.store import FeatureStore
from bcn_keras.images.framing import PictureSpec
from bcn_keras.inference.recall import wanted_recalls
from bcn_keras.jobs.class_order import choose_class_order, orders_to_try
from bcn_keras.jobs.ending import Job, complete
from bcn_keras.jobs.finalize import NewRun, finalize
from bcn_keras.jobs.options import refuse_other_flags
from bcn_keras.jobs.records import with_absolute_paths
from bcn_keras.models import adopted
from bcn_keras.models.classifier import Classifier, load_model
from bcn_keras.readers.class_lists import read_name_list
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from bcn_keras.runs.record import MODEL, RunRecord
from bcn_keras.training.fitted import Fitted
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.recipe.recipe import GOAL_FLAGS, Recipe

CLASS_NAMES = "class_names.txt"
ACCEPTED_FLAGS = ("model", "class_names", *DataOptions.flags(), *PictureSpec.flags(), *GOAL_FLAGS)
PICTURES_TRIED = 64  # Of the training pictures.
MIN_LEARNT_SHARE = 0.25  # Of the way from chance to no mistake, on those.


@collecting_caveats()
def adopt(
    given: Flags, model: keras.Model | None = None, class_names: Sequence[str] | None = None
) -> bool:
    """Makes a run of a model, and returns whether one was written.

    `model` and `class_names` stand in for the files that the flags of those names would give.
    """
    options = _checked_options(given)
    model = (
        _load(Path(options.model).expanduser())
        if options.model
        else adopted.saved_and_reloaded(model)
    )
    model = adopted.with_preprocessing(model)
    image_size = _image_size(model, given)
    classifier = adopted.as_classifier(model, image_size)
    table = read_dataset(options.dataset)
    if options.class_names:
        class_names = read_name_list(options.class_names, "class_names")
    has_names = class_names is not None
    orders = orders_to_try(table, options.dataset.data, class_names)
    orders = _orders_that_fit(orders, classifier, table, options.dataset.data)
    wanted_recalls(options.asked.min_recall, Vocabulary(orders[0]))  # It checks the names.
    if options.dry_run:
        log.info("Dry run: the model fits the data, and nothing was written.")
        return False

    table = check_pictures(table, options.dataset.strict_pictures)
    dataset = without_leaks(table)
    workdir = Path(options.workdir).expanduser()
    flags = _run_flags(given | {"image_size": image_size}, workdir, dataset, has_names)
    recipe = Recipe.of(flags)  # By default it trains every weight, as the user may have.
    store = FeatureStore(classifier.backbone, recipe.pictures, use_cache=False)

    sample, logits = _try_on_sample(store, dataset.split("train"))
    order = choose_class_order(orders, store, dataset.split("train"), is_given=has_names)
    table, dataset = table.relabelled(order), dataset.relabelled(order)
    _warn_unless_learnt(sample.relabelled(order), logits)
    custom_layers = adopted.custom_layer_names(model)
    if custom_layers:
        log.warning(
            "Only a script that defines %s can open this run. Its exports need none.",
            some(custom_layers),
        )

    record = RunRecord(
        request=flags,
        flags=flags,
        data_fingerprint=table.fingerprint(),
        class_names=list(table.class_names),
        class_counts=dataset.counts().tolist(),
        given=sorted(given.keys() & flags.keys()),
        model_fingerprint=_fingerprint(model, logits),
    )

    def make_run() -> NewRun:
        if has_names:
            write_text(workdir / CLASS_NAMES, "\n".join(["class", *order, ""]))
        places = Places(site_column(dataset) if options.dataset.find_groups else None)
        fitted = Fitted(classifier, recipe, store, dataset, places=places)
        return finalize(fitted, record, table, workdir)

    complete(Job(workdir, record, table), make_run)
    return True


def _checked_options(given: Flags) -> TrainOptions:
    """Returns the options, and refuses any flag that is about training."""
    if tf.distribute.has_strategy():
        raise UserError("Call `adopt` after the strategy's scope has ended.")
    if "val_fraction" in given:
        raise UserError(
            "--val_fraction would hold out pictures that the model has trained on. Put others in "
            "the data's val split."
        )
    accepted = (*ACCEPTED_FLAGS, "workdir", "dry_run")
    refuse_other_flags(given, accepted, "An adopted model is not trained")
    options = TrainOptions.of(given)
    options.require_workdir()
    return options


def _load(file: Path) -> keras.Model:
    if not file.is_file():
        raise UserError(f"--model={file} is no file. Give one that `model.save` has written.")
    if file.name.endswith(".weights.h5"):
        raise UserError(f"--model={file} holds only weights. Use `model.save('model.keras')`.")
    return load_model(file)


def _image_size(model: keras.Model, given: Flags) -> int:
    """Returns the side of the model's input, or `--image_size` for a model that takes any."""
    built_in, asked = adopted.input_side(model), given.get("image_size")
    if built_in and asked not in (None, built_in):
        raise UserError(f"--image_size={asked} differs from the model's {built_in}. Leave it out.")
    image_size = built_in or asked
    if not image_size:
        raise UserError("The model takes pictures of any size. Give the --image_size of training.")
    return image_size


def _orders_that_fit(
    orders: list[list[str]], classifier: Classifier, table: Dataset, data: str
) -> list[list[str]]:
    """Keeps the orders of classes that have one for each of the model's outputs.

    Raises:
        UserError: If none has, or `data`, which `table` was read from, has no training picture.
    """
    num_outputs = classifier.scorer.output.shape[1]
    fitting = [order for order in orders if len(order) == num_outputs]
    if not fitting:
        raise UserError(
            f"The model tells {num_outputs} classes apart, and there are "
            f"{len(orders[0])} classes: {some(orders[0])}. It needs a logit for each, or one logit "
            f"for two. If --data={data} lacks some classes, name all of them as --class_names."
        )
    if not table.counts().any():
        raise UserError(f"--data={data} needs the pictures that the model trained on.")
    return fitting


def _run_flags(given: Flags, workdir: Path, dataset: Dataset, has_names: bool) -> Flags:
    """Returns the flags that repeat the job. What came from Python is named by its stored copy."""
    flags = {name: TrainOptions.flags()[name].default for name in ACCEPTED_FLAGS}
    flags["model"] = str(workdir.absolute() / MODEL)
    flags["value_range"] = dataset.value_range()
    if has_names:
        flags["class_names"] = str(workdir.absolute() / CLASS_NAMES)
    flags |= {name: given[name] for name in ACCEPTED_FLAGS if name in given}
    return with_absolute_paths(flags)


def _try_on_sample(store: FeatureStore, train: Dataset) -> tuple[Dataset, np.ndarray]:
    """Returns some training pictures and the model's outputs for them, which must be logits."""
    sample = train.take(random_rows(len(train), PICTURES_TRIED, 0))
    logits = store.vectors(sample, "logits")
    if not np.isfinite(logits).all():
        raise UserError("The model's outputs are NaN or infinite. Its training has diverged.")
    if logits.min() >= 0 and np.allclose(logits.sum(axis=1), 1, atol=1e-3):
        raise UserError(
            "The model gives probabilities, and calibration needs logits. Take off its softmax."
        )
    return sample, logits


def _warn_unless_learnt(sample: Dataset, logits: np.ndarray) -> None:
    """Warns if the model is so often wrong on its training pictures that it must be misread."""
    accuracy = np.mean(logits.argmax(axis=1) == sample.labels)
    chance = 1 / logits.shape[1]
    if accuracy < chance + MIN_LEARNT_SHARE * (1 - chance):
        caveat(
            f"The model is right on only {accuracy:.0%} of its own training pictures. It must take "
            f"RGB pixels from 0 to 255, and give its classes in this order: "
            f"{some(sample.class_names)}."
        )


def _fingerprint(model: keras.Model, logits: np.ndarray) -> str:
    """Digests the model's weights and its first answers, which also show a weightless change."""
    digest = hashlib.sha256(logits.argsort(axis=1).tobytes())
    for weight in model.get_weights():
        digest.update(weight.tobytes())
    return digest.hexdigest()
