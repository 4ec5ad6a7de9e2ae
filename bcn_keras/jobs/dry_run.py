"""How long a job will take here, from a few of its own steps on random weights."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bcn_keras.common.console import in_silence, in_words, log, showing_progress
from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.pictures import glance_at
from bcn_keras.dataset.table import Dataset, Record, random_rows
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.features.store import FeatureStore
from bcn_keras.images.framing import Augmentation, PictureSpec
from bcn_keras.training.messages import operations
from bcn_keras.training.probe.race import ROUNDS, entrants
from bcn_keras.training.recipe.automatic import Request
from bcn_keras.training.recipe.building import Backbones, build_classifier
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.recipe.stages import FrozenStage, StageSpec
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.fine_tuning import run_stages

LONG_JOB = 10**5  # Steps' pictures through the backbone, from which a job is timed unasked.
SECONDS, MOST_STEPS = 3, 30  # Of timing, for each stage.
PIXELS_AT_ONCE = {"CPU": 8 * 224**2, "GPU": 64 * 224**2}  # For each replica.
SAMPLED, REPEATED_TO = 32, 1024  # Pictures.
PHOTO = (800, 600)  # What stands in for pictures that are not downloaded yet.
DAY = 24 * 3600


def is_long(recipe: Recipe, pictures: int) -> bool:
    stage = recipe.adapters or recipe.full_stage
    return bool(stage and stage.num_epochs * pictures >= LONG_JOB)


def tell_time(
    recipe: Recipe, request: Request, dataset: Dataset, unlabelled: int, workers: Workers
) -> None:
    """It downloads no weights, and leaves those of an old run as they are."""
    if not workers.is_alone:  # Each would stop its steps at another moment.
        log.info("A job on several machines is not timed. Try it on one of them.")
        return
    with tempfile.TemporaryDirectory() as scratch, in_silence(), showing_progress(False):
        sample = _sample(dataset, recipe.pictures, Path(scratch))
        own = Backbones(workers, request.origin, download=False).open(recipe)
        store = _Uncached(own.backbone, own.pictures, workers, own.use_cache)
        looking = _seconds_to_look(store, sample)
        weights = store.backbone.get_weights()
        rates = [_seconds_to_learn(x, recipe, store, sample, Path(scratch)) for x in recipe.stages]
        store.backbone.set_weights(weights)
    total, trained = looking * (len(dataset) + unlabelled), request.counts.sum() + unlabelled
    validated = np.count_nonzero(dataset.splits == "val")
    log.info("Here the backbone sees %s pictures a second.", _figure(1 / looking))
    for stage, seconds in zip(recipe.stages, rates, strict=True):
        validating = 0 if _reads_cache(stage, store) else validated * looking
        total += (taken := stage.num_epochs * (seconds * trained + validating))
        step = _figure(seconds * stage.batch_size)
        log.info(
            "The %s stage takes %s s a step, and %s in all.", stage.NAME, step, in_words(taken)
        )
    advice = " It needs a GPU, or fewer epochs or pixels." if total > DAY and not has_gpu() else ""
    tell = log.warning if advice else log.info
    tell("On this machine the job should take %s.%s", in_words(total), advice)
    rivals = [x.recipe for name in ROUNDS for x in entrants(request, recipe, name, {})]
    if rivals and (own_cost := operations(recipe)):
        longest = total * max(map(operations, rivals)) / own_cost
        log.info("With the slowest choice that it tries, that would be %s.", in_words(longest))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _sample(dataset: Dataset, spec: PictureSpec, scratch: Path) -> Dataset:
    """A few training pictures that can be read, or else one that is made up, many times over."""
    train = dataset.split("train")
    few = train.take(random_rows(len(train), SAMPLED, 0))
    if not len(few := few.take(np.fromiter(glance_at(few.records(), spec, bool), bool))):
        noise = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
        Image.fromarray(noise).resize(PHOTO).save(file := scratch / "photo.jpg")
        made_up = Dataset.from_records([Record(str(file), dataset.class_names[0])])
        few = made_up.relabelled(dataset.class_names)
    return few.take(np.resize(np.arange(len(few)), REPEATED_TO))


def _at_once(store: FeatureStore) -> int:
    pixels = PIXELS_AT_ONCE["GPU" if has_gpu() else "CPU"]
    return int(np.clip(pixels // store.pictures.image_size**2, 2, 64))


def _reads_cache(stage: StageSpec, store: FeatureStore) -> bool:
    return store.use_cache and isinstance(stage, FrozenStage)


def _seconds_to_look(store: FeatureStore, sample: Dataset) -> float:
    """For each picture."""
    stream = dataclasses.replace(store, use_cache=False).read(sample, ["mean"])
    rows = np.arange(_at_once(store))
    list(stream.outputs(rows=rows))  # The first time also builds the graph.
    began = time.perf_counter()
    list(stream.outputs(rows=rows))
    return (time.perf_counter() - began) / len(rows)


def _seconds_to_learn(
    stage: StageSpec, recipe: Recipe, store: FeatureStore, sample: Dataset, scratch: Path
) -> float:
    """For each picture. A large batch is timed in part, since it may take minutes."""
    replicas = store.workers.strategy.num_replicas_in_sync
    size = min(stage.batch_size, (64 if _reads_cache(stage, store) else _at_once(store)) * replicas)
    alone = {"head_epochs": 0, "epochs": 0, "adapter_rank": 0, "rebalance": "none"}
    alone.pop(stage.SWITCH or "rebalance")
    # The sample has other class counts than the data, and a regulariser takes no time.
    plain = {"regularizer": "none", "sampler": "instance", "accumulation_steps": 1}
    still = {"learning_rate": 0.0, "head_learning_rate": 0.0, stage.EPOCHS: MOST_STEPS}
    brief = Recipe.of(recipe.values() | alone | plain | still | {"batch_size": size})
    classifier = build_classifier(brief, store, len(sample.class_names))
    watch = _Stopwatch(scratch, store.workers)
    if _reads_cache(stage, store):
        sample = sample.take(slice(size))  # Or a fixed pooling would first be made of them all.
    with contextlib.suppress(_TimedError):
        run_stages(brief, classifier, store, sample, watch)
    return float(np.median(np.diff(watch.times))) / size


class _Uncached(FeatureStore):
    """Makes up the features that would come from the cache."""

    def read(
        self, dataset: Dataset, names: Collection[str], augmentation: Augmentation = "none"
    ) -> InputPipeline:
        if not self.use_cache:
            return super().read(dataset, names, augmentation)
        shapes, rng = self.backbone.output, np.random.default_rng(0)
        row = {name: rng.random(shapes[name].shape[1:], np.float32) for name in names}
        return InputPipeline(len(dataset), lambda *_: row, self.workers)


class _TimedError(Exception):
    """Ends a stage that has run long enough."""


class _Stopwatch(Checkpointer):
    """Notes when each step ends, and stores nothing."""

    def __init__(self, folder: Path, workers: Workers) -> None:
        super().__init__(folder, workers)
        self.times: list[float] = []

    def record_step(self, loss: float, accuracy: float) -> None:
        self.times.append(time.perf_counter())
        if self.times[-1] - self.times[0] > SECONDS or len(self.times) == MOST_STEPS:
            raise _TimedError

    def record_epoch(self, *_: Any) -> None:
        pass
