"""The product's probe on a run's cached vectors, for measurements that train hundreds of times."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from bcn_keras.backbones import describe
from bcn_keras.backbones.joining import members
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_dataset
from bcn_keras.data.splits import Splits
from bcn_keras.features.names import class_vectors
from bcn_keras.features.store import FeatureStore
from bcn_keras.finetune.settings import ObjectiveSettings
from bcn_keras.metrics import novelty
from bcn_keras.metrics.calibration import fit_temperature
from bcn_keras.probe import search
from bcn_keras.probe.candidates import Candidate
from bcn_keras.probe.design import Design, Reader, weighted
from bcn_keras.probe.examples import FOLDS, Examples, Names
from bcn_keras.probe.trials import choose
from bcn_keras.recipe import grid
from bcn_keras.runs.run import Run


class Answers(NamedTuple):
    """The logits are calibrated."""

    logits: np.ndarray
    novelty: np.ndarray
    novel: np.ndarray
    directions: np.ndarray


@dataclasses.dataclass(frozen=True)
class Cached:
    """`parts` are each backbone's unit vectors, and `names` the classes', if it reads them."""

    dataset: Dataset
    parts: dict[str, np.ndarray]
    shares: dict[str, float]
    names: np.ndarray | None

    @classmethod
    def of(cls, run: Run, manifest: Path, first_alone: bool = False) -> Self:
        dataset, flags = (
            check_pictures(read_dataset(DataSettings(str(manifest)))).usable(),
            run.record.flags,
        )
        backbones, parts = members(run.model.get_layer("backbone"))[: 1 if first_alone else 2], {}
        for name, (backbone, _) in zip(("vector", "second_vector"), backbones, strict=False):
            strategy, precision = tf.distribute.get_strategy(), run.record.precision
            vectors = FeatureStore(
                backbone, run.pictures, strategy, True, precision=precision
            ).vectors(dataset)
            parts[name] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        second = flags["second_share"] * (len(parts) > 1)
        spec = describe(flags["second_backbone" if second else "backbone"])
        names = class_vectors(spec, dataset.class_names) if spec.embed_texts else None
        return cls(dataset, parts, dict(zip(parts, (1 - second, second), strict=False)), names)

    @property
    def vectors(self) -> np.ndarray:
        return np.hstack(list(self.parts.values()))

    def answers(self, train: np.ndarray, asked: np.ndarray, seed: int = 0) -> Answers:
        """For the `asked` rows, from ridge regression on the classes of the `train` rows."""
        classes, labels = np.unique(self.dataset.labels[train], return_inverse=True)
        splits = Splits.of(self.dataset.take(train), self.parts["vector"][train], FOLDS)
        folds, counts = splits.folds(FOLDS, seed), np.bincount(labels)
        design = Design.fit(self._reader(train), len(train), 0, seed)
        tokens = [*self.parts.values()][-1]
        names = None if self.names is None else Names(tokens[train], self.names[classes])
        examples = Examples.load(design, labels, folds, counts, names, seed)
        weights = grid.NAMES_WEIGHTS if names else (0.0,)
        candidates = tuple(
            Candidate({}, self.shares, "ridge", fit["l2"], ObjectiveSettings(), weights)
            for fit in grid.RIDGE
        )
        spec = search.SearchSpec(candidates, grid.PRIOR_CORRECTIONS["balanced"])
        trials = search.cross_validate(spec, examples)
        candidate, mix, held_out, _ = trials[choose(trials, True)]

        columns = design.over(self._reader(asked)).load(np.arange(len(asked)), self.shares)
        scores = search.solve(candidate, examples)(weighted(columns, self.shares))
        logits = mix.logits(scores, tokens[asked] @ names.classes.T if names else 0.0, counts)
        known = novelty.Pictures(self.vectors[train], labels, folds)
        detector, _ = novelty.fit(
            known, novelty.Pictures(*(x[held_out.rows] for x in known)), held_out
        )
        vectors = self.vectors[asked]
        novel = detector.scores(detector.distances(vectors).min(axis=1), logits)
        calibrated, directions = (
            logits / fit_temperature(held_out),
            detector.centred(vectors),
        )
        return Answers(calibrated, novel, detector.flags(vectors, logits, np.inf)[0], directions)

    def _reader(self, own: np.ndarray) -> Reader:
        return lambda rows: [{name: part[own[rows]] for name, part in self.parts.items()}]
