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

HELD_OUT = 0.2  # Of the training pictures, for each split that the data lacks.
BACKBONE_SCHEDULE = ("learning_rate", "epochs", "adapter_epochs")


class Runs:
    """Every variant and seed sees the same splits. Each result is kept in `folder`."""

    def __init__(
        self, folder: Path, workers: Workers, validates: bool, per_class: int | None
    ) -> None:
        self.folder, self.workers = folder, workers
        self.divided = functools.cache(lambda data: divided(data, validates, per_class))
        self._frozen = Backbones(workers)
        # The chosen schedule is one of the last two that were tried, and need not train again.
        self._recent = functools.lru_cache(2)(lambda flags: self._train(dict(flags)))
        self._heads = tempfile.TemporaryDirectory()

    def request(self, given: Flags) -> Request:
        return make_request(given, self.workers).with_data(self._to_fit(given))

    def validation_error(self, given: Flags) -> float:
        """The calibrated Brier score, all classes alike. It is steadier than the accuracy."""

        def validate() -> Result:
            val = self.divided(DataOptions.of(given)).split("val")
            try:
                logits = _logits(self._fit(given).fitted, val)
            except DivergedError:
                return {"error": None}
            held_out = HeldOut(logits, val.labels, picture_weights(val.labels, balanced=True))
            if not np.isfinite(logits).all():
                return {"error": None}
            return {"error": float(held_out.weights @ held_out.squared_errors())}

        error = self._kept("val", given, validate)["error"]
        return math.inf if error is None else error

    def tested(self, given: Flags) -> Result:
        return self._kept("test", given, lambda: self._test(given))

    def _test(self, given: Flags) -> Result:
        fitted, losses, seconds = self._fit(given)
        test = fitted.dataset.split("test")
        record = new_record(self.request(given), fitted.dataset)
        decision = record.decision(None, None)
        evidence = decision.evidence({"logits": _logits(fitted, test)})
        scored = Scored("test", test, decision.answers(evidence, TOP_K), record, decision)
        entropies = scipy.special.entr(decision.verdicts(evidence)["scores"]).sum(axis=1)
        classes, by_size = rows_by_class(test.labels), (-fitted.dataset.counts()).argsort()
        return scored.metrics | {
            "per_class": None,
            "losses": losses,
            "seconds": seconds,
            "head_bytes": fitted.classifier.head_bytes(),
            "class_norms": fitted.classifier.class_norms()[by_size].tolist(),
            "class_entropies": [float(entropies[rows].mean()) for rows in classes],
            "class_accuracies": [float(scored.right[rows].mean()) for rows in classes],
        }

    def _fit(self, given: Flags) -> "_Trained":
        return self._recent(frozenset(given.items()))

    def _train(self, given: Flags) -> "_Trained":
        request = self.request(given)
        recipe = resolve_recipe(request)
        # Runs that differ only in the backbone's schedule go on from one head stage.
        shared = self._name({k: x for k, x in given.items() if k not in BACKBONE_SCHEDULE})
        is_shared = recipe.tunes_backbone and "head_learning_rate" in given
        checkpointer = _HeadCheckpointer(Path(self._heads.name, shared), self.workers, is_shared)
        stays = recipe.features.is_pretrained and not (recipe.tunes_backbone or request.origin)
        backbones = self._frozen if stays else Backbones(self.workers, request.origin)
        start = time.perf_counter()
        fitted = fit_classifier(recipe, self._to_fit(given), backbones, checkpointer)
        losses = [epoch["loss"] for epoch in checkpointer.history]
        return _Trained(fitted, losses, time.perf_counter() - start)

    def _to_fit(self, given: Flags) -> Dataset:
        dataset = self.divided(DataOptions.of(given))
        return dataset.take(dataset.splits != "val")

    def _kept(self, split: str, given: Flags, measure: Callable[[], Result]) -> Result:
        path = self.folder / f"{self._name(given, split)}.json"
        if not path.exists():
            with showing_progress(False):
                write_json(path, {"flags": given, **measure()})
        return json.loads(path.read_text())

    def _name(self, given: Flags, split: str = "") -> str:
        """Of a job, wherever its data lies."""
        flags = given | {"data": self.divided(DataOptions.of(given)).fingerprint()}
        job = split, sorted(each for each in flags.items() if each[0] != "workdir")
        return hashlib.sha256(repr(job).encode()).hexdigest()[:16]


class _Trained(NamedTuple):
    """`losses` are each epoch's, and `seconds` leave out the scoring."""

    fitted: Fitted
    losses: list[float]
    seconds: float


class _HeadCheckpointer(Checkpointer):
    """It stores the head stage at most. Many a checkpoint takes longer to write than its run."""

    savepoints = None

    def __init__(self, folder: Path, workers: Workers, keeps_head: bool) -> None:
        super().__init__(folder if keeps_head else folder / "nothing", workers)
        self.keeps_head = keeps_head

    def save(self, stage: int, step: int, state: Variables) -> None:
        if self.keeps_head and stage == HeadStage.NUMBER:
            super().save(stage, step, state)

    def plot(self, *_: Any) -> None:
        pass


def divided(data: DataOptions, validates: bool, per_class: int | None) -> Dataset:
    """The pictures with a test split and, if it `validates`, a val split."""
    dataset = without_leaks(check_pictures(read_dataset(data), data.strict_pictures))
    splits = dataset.splits.copy()
    if "test" not in splits:
        splits[splits == "val"] = "test"
    for split in ("test", "val") if validates else ("test",):
        if split not in splits:
            rows = np.flatnonzero(splits == "train")
            splits[rows[Splits.of(dataset.take(rows)).hold_out(HELD_OUT, seed=0)]] = split
    rows, rng = np.flatnonzero(splits == "train"), np.random.default_rng(0)
    for own in rows_by_class(dataset.labels[rows]) if per_class else ():
        splits[rng.permutation(rows[own])[per_class:]] = ""
    return dataclasses.replace(dataset, splits=splits).take(splits != "")


def _logits(fitted: Fitted, pictures: Dataset) -> np.ndarray:
    head = fitted.classifier.pooling, fitted.classifier.scorer
    return np.stack(list(fitted.store.through(pictures, *head).outputs()))
