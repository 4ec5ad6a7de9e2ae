"""The dry run: says what a job will do, and times a few of its own steps on random weights."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bcn_keras.common.console import duration_in_words, in_silence, log, showing_progress
from bcn_keras.common.forecast import Pace, announce_time
from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.pictures import glance_at
from bcn_keras.dataset.table import Dataset, Record, random_rows
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.features.store import FeatureStore
from bcn_keras.images.framing import PictureSpec
from bcn_keras.jobs.plan import announce_plan
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.adapters_budget import with_affordable_adapters
from bcn_keras.training.probe.race import ROUNDS
from bcn_keras.training.recipe.building import Backbones, build_classifier
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.recipe.request import Request
from bcn_keras.training.recipe.stages import FrozenStage, StageSpec
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.fine_tuning import run_stages
from bcn_keras.training.tuning.validation import watched_pictures

LONG_JOB_PICTURES = 10**5  # A job whose steps take so many through the backbone is timed unasked.
SECONDS_TIMED = 3  # For each stage.
MAX_STEPS_TIMED = 30
PIXELS_AT_ONCE = {"CPU": 8 * 224**2, "GPU": 64 * 224**2}  # For each replica.
MAX_AT_ONCE = 64  # Pictures, for each replica.
PICTURES_SAMPLED = 32
SAMPLE_REPEATED_TO = 1024
INVENTED_PHOTO_SIZE = (800, 600)  # It stands in for pictures that are not downloaded yet.
BFLOAT16_COST = 0.6  # Its share of float32's time. int8 saves none on many CPUs.
DAY = 24 * 3600


def rehearse(
    recipe: Recipe, request: Request, dataset: Dataset, num_unlabelled: int, workers: Workers
) -> None:
    """Prints a job's plan, its model's size and its time, without training or writing anything."""
    announce_plan(recipe, request.replicas)
    _announce_sizes(recipe, request.origin, len(dataset.class_names))
    forecast(recipe, request, dataset, num_unlabelled, workers)
    log.info("Dry run: no weights were downloaded, and nothing was trained or written.")


def is_long(recipe: Recipe, num_pictures: int) -> bool:
    """Returns whether a job tunes its backbone for so long that it should be timed first."""
    stage = recipe.adapters or recipe.full_stage
    return bool(stage and stage.num_epochs * num_pictures >= LONG_JOB_PICTURES)


def forecast(
    recipe: Recipe, request: Request, dataset: Dataset, num_unlabelled: int, workers: Workers
) -> None:
    """Times the backbone and each stage on a few pictures, and says how long the job will take.

    It downloads no weights, and leaves those of an old run as they are.
    """
    if not workers.is_alone:  # Each would stop its steps at another moment.
        log.info("A job on several machines is not timed. Try it on one of them.")
        return
    num_trained = request.num_pictures + num_unlabelled
    with tempfile.TemporaryDirectory() as name, in_silence(), showing_progress(False):
        stages = with_affordable_adapters(recipe, num_trained).stages
        scratch = Path(name)
        sample = _sample(dataset, recipe.pictures, scratch)
        real = Backbones(workers, request.origin, download=False).open(recipe)
        store = _InventedCache(real.backbone, real.pictures, workers, real.use_cache)
        pass_seconds = _seconds_per_frozen_pass(store, sample)
        weights = store.backbone.get_weights()
        training_seconds = [
            _seconds_per_trained_picture(stage, recipe, store, sample, scratch) for stage in stages
        ]
        store.backbone.set_weights(weights)

    log.info("Here the backbone sees %s pictures a second.", _rounded(1 / pass_seconds))
    total = pass_seconds * (len(dataset) + num_unlabelled)
    for stage, seconds in zip(stages, training_seconds, strict=True):
        epoch_seconds = seconds * num_trained
        if not _reads_cache(stage, store):
            epoch_seconds += pass_seconds * len(watched_pictures(dataset))
        total += stage.num_epochs * epoch_seconds
        log.info(
            "The %s stage takes %s s a step, and %s in all.",
            stage.NAME,
            _rounded(seconds * stage.batch_size),
            duration_in_words(stage.num_epochs * epoch_seconds),
        )
    _announce_total(total, recipe)


def _announce_total(seconds: float, recipe: Recipe) -> None:
    announce_time("On this machine the job", seconds)
    rivals = [
        entrant.recipe for list_entrants in ROUNDS.values() for entrant in list_entrants(recipe)
    ]
    if rivals and _pass_cost(recipe):
        slowest = max(map(_pass_cost, rivals)) / _pass_cost(recipe)
        announce_time("With the slowest choice that it tries, it", seconds * slowest)
    if seconds > DAY and not has_gpu():
        log.warning(
            "A job of %s needs a GPU, or fewer epochs or pixels.", duration_in_words(seconds)
        )


def _pass_cost(recipe: Recipe) -> float:
    """Returns the float32 operations that take as long as a picture's pass, or 0 if unknown."""
    cost = sum(recipe.backbone_operations())
    if recipe.features.feature_precision == "bfloat16":
        cost *= BFLOAT16_COST
    return cost


def _announce_sizes(recipe: Recipe, origin: StoredRun | None, num_classes: int) -> None:
    """Builds every head that the job may end with, and prints its size and the backbone's."""
    store = Backbones(origin=origin, download=False).open(recipe)
    log.info(
        "The backbone has %s weights and gives a %s map.",
        f"{store.backbone.count_params():,}",
        " × ".join(map(str, store.backbone.output[recipe.head.map_name].shape[1:])),
    )
    # The last candidate of each head is its largest.
    largest = {variant.values()["head"]: variant for variant in recipe.variants()}
    for head, variant in largest.items():
        size = build_classifier(variant, store, num_classes).head_bytes() / 2**20
        log.info("With --head=%s the head weighs %.1f MB.", head, size)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _sample(dataset: Dataset, spec: PictureSpec, scratch: Path) -> Dataset:
    """Returns a few readable training pictures, or else one that is made up, many times over."""
    train = dataset.split("train")
    sample = train.take(random_rows(len(train), PICTURES_SAMPLED, 0))
    is_readable = np.fromiter(glance_at(sample.records(), spec, bool), bool)
    sample = sample.take(is_readable)
    if not len(sample):
        file = scratch / "photo.jpg"
        noise = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
        Image.fromarray(noise).resize(INVENTED_PHOTO_SIZE).save(file)
        invented = Dataset.from_records([Record(str(file), dataset.class_names[0])])
        sample = invented.relabelled(dataset.class_names)
    return sample.take(np.resize(np.arange(len(sample)), SAMPLE_REPEATED_TO))


def _pictures_at_once(store: FeatureStore) -> int:
    """Returns how many pictures one replica gets through the backbone in a moment."""
    pixels = PIXELS_AT_ONCE["GPU" if has_gpu() else "CPU"]
    return int(np.clip(pixels // store.pictures.image_size**2, 2, MAX_AT_ONCE))


def _reads_cache(stage: StageSpec, store: FeatureStore) -> bool:
    return store.use_cache and isinstance(stage, FrozenStage)


def _seconds_per_frozen_pass(store: FeatureStore, sample: Dataset) -> float:
    """Times the decoding of a picture and its pass through the frozen backbone."""
    pipeline = dataclasses.replace(store, use_cache=False).read(sample, ["mean"])
    rows = np.arange(_pictures_at_once(store))
    pace = Pace(warm_up=len(rows))  # The first batch also builds the graph.
    for _ in range(2):
        list(pace.timing(pipeline.outputs(rows=rows)))
    return pace.seconds_per_item


def _seconds_per_trained_picture(
    stage: StageSpec, recipe: Recipe, store: FeatureStore, sample: Dataset, scratch: Path
) -> float:
    """Times a few of a stage's steps. A large batch is timed in part, since it may take minutes."""
    per_replica = MAX_AT_ONCE if _reads_cache(stage, store) else _pictures_at_once(store)
    batch_size = min(stage.batch_size, per_replica * store.workers.strategy.num_replicas_in_sync)
    other_stages_off = {"head_epochs": 0, "epochs": 0, "adapter_rank": 0, "rebalance": "none"}
    del other_stages_off[stage.SWITCH or "rebalance"]
    # The sample has other class counts than the data, and a regulariser takes no time.
    plain = {"regularizer": "none", "sampler": "instance", "accumulation_steps": 1}
    no_learning = {"learning_rate": 0.0, "head_learning_rate": 0.0}
    size = {stage.EPOCHS: MAX_STEPS_TIMED, "batch_size": batch_size}
    brief = Recipe.of(recipe.values() | other_stages_off | plain | no_learning | size)

    classifier = build_classifier(brief, store, len(sample.class_names))
    stopwatch = _Stopwatch(scratch, store.workers)
    if _reads_cache(stage, store):
        sample = sample.take(slice(batch_size))  # Or a fixed pooling would first be made of all.
    with contextlib.suppress(_TimeIsUpError):
        run_stages(brief, classifier, store, sample, stopwatch)
    return stopwatch.pace.seconds_per_item / batch_size


class _InventedCache(FeatureStore):
    """A store that makes up the features which would come from the cache."""

    def read(self, dataset: Dataset, names: Collection[str]) -> InputPipeline:
        """Returns the same random features for every picture, if the cache is to be used."""
        if not self.use_cache:
            return super().read(dataset, names)
        rng = np.random.default_rng(0)
        outputs = self.backbone.output
        row = {name: rng.random(outputs[name].shape[1:], np.float32) for name in names}
        return InputPipeline(len(dataset), lambda rows: [row] * len(rows), self.workers)


class _TimeIsUpError(Exception):
    """Ends a stage that has been timed for long enough."""


class _Stopwatch(Checkpointer):
    """A checkpointer that times the steps, ends the stage early, and stores nothing."""

    def __init__(self, folder: Path, workers: Workers) -> None:
        super().__init__(folder, workers)
        self.pace = Pace()

    def record_steps(self, figures: np.ndarray) -> None:
        """Times the steps, and raises `_TimeIsUpError` once there have been enough."""
        for _ in figures:
            self.pace.tick()
        if self.pace.seconds_timed > SECONDS_TIMED or self.pace.done >= MAX_STEPS_TIMED:
            raise _TimeIsUpError

    def record_epoch(self, *_: Any) -> None:
        """Ignores the epoch's figures."""
