"""Trains variants in this one process, and keeps their figures but not their models."""

import dataclasses
import functools
import hashlib
import json
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from bcn_keras.common.console import showing_progress
from bcn_keras.common.files import write_json
from bcn_keras.common.options import Flags
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.splits import Splits, without_leaks
from bcn_keras.dataset.table import Dataset, picture_weights, rows_by_class
from bcn_keras.inference.calibration import HeldOut
from bcn_keras.jobs.records import new_record
from bcn_keras.jobs.requests import make_request
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from bcn_keras.reports.scores import TOP_K, Scored
from bcn_keras.training.fitted import Fitted
from bcn_keras.training.fitting import fit_classifier
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.request import Request
from bcn_keras.training.recipe.resolving import resolve_recipe
from bcn_keras.training.recipe.stages import HeadStage
from bcn_keras.training.tuning.checkpoints import Checkpointer, Variables
from bcn_keras.training.tuning.loop import DivergedError

Result = dict[str, Any]

HELD_OUT_SHARE = 0.2  # Of the training pictures, for each split that the data lacks.
BACKBONE_SCHEDULE_FLAGS = ("learning_rate", "epochs", "adapter_epochs")


class _Trained(NamedTuple):
    """A classifier with the record of its training.

    Attributes:
        losses: Each epoch's mean loss.
        seconds: The time that it took to train, without the scoring.
    """

    fitted: Fitted
    losses: list[float]
    seconds: float


class Runs:
    """Trains and scores jobs, each of which is given by its flags of `train`.

    Every variant and seed sees the same splits. A job whose result is stored is not run again.

    Args:
        folder: Keeps each result.
        workers: The devices to train on.
        with_val: Whether to set a validation split aside if the data has none.
        per_class: The most training pictures that a class keeps, or `None` for all.
    """

    def __init__(
        self, folder: Path, workers: Workers, with_val: bool, per_class: int | None
    ) -> None:
        self.folder = folder
        self.workers = workers
        self._read_splits = functools.cache(lambda data: read_splits(data, with_val, per_class))
        self._frozen_backbones = Backbones(workers)
        # The chosen schedule is one of the last two that were tried, and need not train again.
        self._train_cached = functools.lru_cache(2)(lambda items: self._train(dict(items)))
        self._head_checkpoints = tempfile.TemporaryDirectory()

    def request(self, given: Flags) -> Request:
        """Returns a job's request, with the facts of the pictures that it trains on."""
        return make_request(given, self.workers).with_data(self._pictures_without_val(given))

    def validation_error(self, given: Flags) -> float:
        """Returns a job's error on the validation split, or infinity if it diverges.

        That is the calibrated Brier score, with all classes alike. It is steadier than accuracy.
        """
        error = self._stored_result("val", given, self._validate)["error"]
        return math.inf if error is None else error

    def test_result(self, given: Flags) -> Result:
        """Returns a job's metrics on the test split, with the figures that the report plots."""
        return self._stored_result("test", given, self._test)

    def _validate(self, given: Flags) -> Result:
        """Trains a job and returns its validation `error`, which is `None` if it diverges."""
        val = self._pictures(given).split("val")
        try:
            logits = _logits(self._trained(given).fitted, val)
        except DivergedError:
            return {"error": None}
        if not np.isfinite(logits).all():
            return {"error": None}
        held_out = HeldOut(logits, val.labels, picture_weights(val.labels, balanced=True))
        return {"error": float(held_out.weights @ held_out.squared_errors())}

    def _test(self, given: Flags) -> Result:
        """Trains a job and scores it on the test split, with no calibration or novelty test."""
        trained = self._trained(given)
        fitted = trained.fitted
        test = fitted.dataset.split("test")
        record = new_record(self.request(given), fitted.dataset)
        decision = record.decision(novelty=None, trade_off=None)
        evidence = decision.evidence({"logits": _logits(fitted, test)})
        scored = Scored("test", test, decision.answers(evidence, TOP_K), record, decision)
        entropies = scipy.special.entr(decision.verdicts(evidence)["scores"]).sum(axis=1)
        class_rows = rows_by_class(test.labels)
        largest_first = (-fitted.dataset.counts()).argsort()
        return scored.metrics | {
            "per_class": None,
            "losses": trained.losses,
            "seconds": trained.seconds,
            "head_bytes": fitted.classifier.head_bytes(),
            "class_norms": fitted.classifier.class_norms()[largest_first].tolist(),
            "class_entropies": [float(entropies[rows].mean()) for rows in class_rows],
            "class_accuracies": [float(scored.right[rows].mean()) for rows in class_rows],
        }

    def _trained(self, given: Flags) -> _Trained:
        """Returns a job's classifier, which is trained unless it is one of the last two."""
        return self._train_cached(frozenset(given.items()))

    def _train(self, given: Flags) -> _Trained:
        """Trains a job, and shares what it can with the others: a head stage, a frozen backbone."""
        request = self.request(given)
        recipe = resolve_recipe(request)

        # Runs that differ only in the backbone's schedule go on from one head stage.
        head_flags = {name: given[name] for name in given if name not in BACKBONE_SCHEDULE_FLAGS}
        checkpointer = _HeadCheckpointer(
            Path(self._head_checkpoints.name, self._job_key(head_flags)),
            self.workers,
            keeps_head=recipe.tunes_backbone and "head_learning_rate" in given,
        )
        if recipe.features.is_pretrained and not recipe.changes_backbone and not request.origin:
            backbones = self._frozen_backbones
        else:
            backbones = Backbones(self.workers, request.origin)

        start = time.perf_counter()
        fitted = fit_classifier(recipe, self._pictures_without_val(given), backbones, checkpointer)
        losses = [epoch["loss"] for epoch in checkpointer.history]
        return _Trained(fitted, losses, time.perf_counter() - start)

    def _pictures(self, given: Flags) -> Dataset:
        """Returns a job's pictures in their splits. Each data set is read once."""
        return self._read_splits(DataOptions.of(given))

    def _pictures_without_val(self, given: Flags) -> Dataset:
        dataset = self._pictures(given)
        return dataset.take(dataset.splits != "val")

    def _stored_result(
        self, split: str, given: Flags, measure: Callable[[Flags], Result]
    ) -> Result:
        """Reads a job's result on a split. If there is none, `measure` makes it first."""
        path = self.folder / f"{self._job_key(given, split)}.json"
        if not path.exists():
            with showing_progress(False):
                write_json(path, {"flags": given, **measure(given)})
        return json.loads(path.read_text())

    def _job_key(self, given: Flags, split: str = "") -> str:
        """Returns a digest of a job's flags and pictures, which is the same wherever they lie."""
        flags = given | {"data": self._pictures(given).fingerprint()}
        flags.pop("workdir", None)
        job = (split, sorted(flags.items()))
        return hashlib.sha256(repr(job).encode()).hexdigest()[:16]


class _HeadCheckpointer(Checkpointer):
    """A checkpointer that stores the head stage at most, and no logs.

    Many a checkpoint would take longer to write than its run takes.

    Args:
        folder: Where the runs that share a head stage keep it.
        workers: The devices to train on.
        keeps_head: Whether to store the head stage, and to go on from one that is stored.
    """

    savepoints = None

    def __init__(self, folder: Path, workers: Workers, keeps_head: bool) -> None:
        super().__init__(folder if keeps_head else folder / "nothing", workers)
        self.keeps_head = keeps_head

    def save(self, stage: int, step: int, state: Variables) -> None:
        """Writes a checkpoint only if it is of a head stage that is to be kept."""
        if self.keeps_head and stage == HeadStage.NUMBER:
            super().save(stage, step, state)

    def log_to_tensorboard(self, *_: Any) -> None:
        """Writes nothing to TensorBoard's log."""


def read_splits(data: DataOptions, with_val: bool, per_class: int | None) -> Dataset:
    """Reads and checks the pictures, and holds out the splits that a comparison needs.

    If the data has no test split, its validation split becomes that. A split that is still missing
    is drawn from the training pictures.

    Args:
        data: The pictures to read.
        with_val: Whether a validation split is needed beside the test split.
        per_class: The most training pictures that a class keeps, or `None` for all.
    """
    dataset = without_leaks(check_pictures(read_dataset(data), data.strict_pictures))
    splits = dataset.splits.copy()
    if "test" not in splits:
        splits[splits == "val"] = "test"
    needed = ("test", "val") if with_val else ("test",)
    for split in needed:
        if split not in splits:
            train = np.flatnonzero(splits == "train")
            held_out = Splits.of(dataset.take(train)).hold_out(HELD_OUT_SHARE, seed=0)
            splits[train[held_out]] = split

    if per_class:
        rng = np.random.default_rng(0)
        train = np.flatnonzero(splits == "train")
        for of_class in rows_by_class(dataset.labels[train]):
            surplus = rng.permutation(train[of_class])[per_class:]
            splits[surplus] = ""
    return dataclasses.replace(dataset, splits=splits).take(splits != "")


def _logits(fitted: Fitted, pictures: Dataset) -> np.ndarray:
    """Returns the classifier's logits for the pictures, before calibration."""
    pipeline = fitted.store.through(pictures, fitted.classifier.pooling, fitted.classifier.scorer)
    return np.stack(list(pipeline.outputs()))
