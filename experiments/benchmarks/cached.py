"""Runs the package's probe on vectors in memory, for measurements that train hundreds of times."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
import scipy.special

from bcn_keras.common.options import Flags
from bcn_keras.dataset.directions import unit_vectors
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.splits import BY_SIZE, FOLDS, Splits
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.names import class_vectors
from bcn_keras.features.store import FeatureStore
from bcn_keras.inference import novelty
from bcn_keras.inference.calibration import HeldOut, fit_temperature
from bcn_keras.inference.decision import Evidence
from bcn_keras.inference.hierarchy import Hierarchy
from bcn_keras.inference.recall import ClassScores
from bcn_keras.inference.trade_off import TradeOff
from bcn_keras.models.backbones import member_backbones
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.probe import search
from bcn_keras.training.probe.design import DescriptorReader, Design, design_matrix
from bcn_keras.training.probe.examples import Examples, NameVectors
from bcn_keras.training.probe.fits import fit_all_rows
from bcn_keras.training.probe.loading import fold_numbers
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.recipe.request import Request
from bcn_keras.training.recipe.resolving import resolve_recipe

SEARCH_FLAGS = {"recipe": "quick", "head": "token", "start": "ridge"}


class ProbeAnswers(NamedTuple):
    """A probe's answers for some pictures, and what its cross-validation has shown.

    Attributes:
        evidence: The pictures' logits, which are calibrated already, and their novelty flags.
        novelty: Each picture's novelty score.
        directions: Each picture's vector, centred and of unit length.
        trade_off: The held-out answers, from which a confidence threshold is chosen.
        class_scores: The held-out scores, from which a threshold of `--min_recall` is chosen.
        caught: About the share of a new class that would be marked novel, if that is known.
    """

    evidence: Evidence
    novelty: np.ndarray
    directions: np.ndarray
    trade_off: TradeOff
    class_scores: ClassScores
    caught: float | None


@dataclasses.dataclass(frozen=True)
class Cached:
    """A data set with its backbones' vectors, on any rows of which a probe can be trained.

    Attributes:
        recipe: Has the search that `--head=token --start=ridge` makes.
        parts: Each backbone's unit vectors of the pictures, by their name in the design matrix.
        name_vectors: The vectors of the classes' names, if the recipe reads them.
    """

    dataset: Dataset
    recipe: Recipe
    parts: dict[str, np.ndarray]
    name_vectors: np.ndarray | None

    @classmethod
    def of(cls, run: StoredRun, manifest: str, first_backbone_only: bool = False) -> Self:
        """Returns the pictures of a manifest as a run's backbones see them."""
        # Read afresh: in the run's own table the pictures are seen, and none may be held out.
        dataset = check_pictures(read_dataset(DataOptions(manifest))).usable()
        kept_flags = ["backbone", "image_size"]
        if not first_backbone_only:
            kept_flags += ["second_backbone", "second_share"]
        given = {name: run.record.flags[name] for name in kept_flags}
        recipe = resolve_recipe(Request(given | SEARCH_FLAGS, dataset.counts()))

        parts = {}
        backbones = member_backbones(run.model.get_layer("backbone"))
        for name, (backbone, _) in zip(recipe.candidates[0].shares, backbones, strict=False):
            store = FeatureStore(backbone, run.pictures, dtype=run.record.precision)
            parts[name] = unit_vectors(store.vectors(dataset))
        return cls(dataset, recipe, parts, _embed_class_names(recipe, dataset))

    @classmethod
    def seen_by(cls, flags: Flags, dataset: Dataset) -> Self:
        """Returns checked pictures as the one backbone that the `flags` name sees them."""
        recipe = resolve_recipe(Request(flags | SEARCH_FLAGS, dataset.counts()))
        vectors = unit_vectors(Backbones().open(recipe).vectors(dataset))
        return cls(dataset, recipe, {"vector": vectors}, _embed_class_names(recipe, dataset))

    @property
    def vectors(self) -> np.ndarray:
        """The backbones' vectors side by side, with a row for each picture."""
        return np.hstack(list(self.parts.values()))

    def answers(
        self, train: np.ndarray, asked: np.ndarray, seed: int = 0, all_classes: bool = False
    ) -> ProbeAnswers:
        """Searches for a ridge probe on the `train` rows, and answers the `asked` rows with it.

        Args:
            train: The rows to train and cross-validate on.
            asked: The rows to answer.
            seed: Decides the folds and the search's samples.
            all_classes: Whether the logits have a column for every class of the data set, and not
                only for those of the `train` rows. The others are known by their names.
        """
        classes = np.unique(self.dataset.labels if all_classes else self.dataset.labels[train])
        labels = np.searchsorted(classes, self.dataset.labels[train])
        counts = np.bincount(labels, minlength=len(classes))
        named_share = float(np.mean(counts == 0))
        recipe = dataclasses.replace(self.recipe, seed=seed, named_share=named_share)

        splits = Splits.of(self.dataset.take(train), self.parts["vector"][train], FOLDS)
        folds = fold_numbers(recipe, splits)
        design = Design.fit(self._reader(train), len(train), reduced_dim=0, seed=seed)
        names = self._names(train, classes)
        examples = Examples.load(design, labels, folds, counts, names, seed)
        trials = search.cross_validate(recipe, examples)
        best = trials[search.index_of_best(trials)]

        shares = best.candidate.shares
        asked_parts = design.reading(self._reader(asked)).load(np.arange(len(asked)), shares)
        probe = fit_all_rows(best.candidate, examples)
        scores = probe(design_matrix(asked_parts, shares))
        asked_names = self._names(asked, classes)
        cosines = asked_names.pictures @ asked_names.classes.T if asked_names else 0.0
        logits = best.mix.logits(scores, cosines, counts)

        known = novelty.LabelledVectors(self.vectors[train], labels, folds)
        return self._calibrate(logits, asked, train, known, best.held_out)

    def _calibrate(
        self,
        logits: np.ndarray,
        asked: np.ndarray,
        train: np.ndarray,
        known: novelty.LabelledVectors,
        held_out: HeldOut,
    ) -> ProbeAnswers:
        """Fits a temperature and a novelty detector, and applies them to the `asked` rows.

        Args:
            logits: The probe's logits for the `asked` rows.
            asked: The rows that are answered.
            train: The rows that the probe was trained on.
            known: The vectors, labels and folds of the `train` rows.
            held_out: The cross-validated logits, whose rows count among the `train` rows.
        """
        tested = novelty.LabelledVectors(*(column[held_out.rows] for column in known))
        units = Splits.of(self.dataset.take(train[held_out.rows]), tested.vectors, BY_SIZE).units
        detector, _, caught = novelty.fit(known, tested, held_out, len(set(units)))
        temperature = fit_temperature(held_out)
        scores = scipy.special.softmax(held_out.logits / temperature, axis=1)

        vectors = self.vectors[asked]
        novel, foreign = detector.flags(vectors, logits, contrasts=np.inf)  # None is blank.
        no_parents = Hierarchy([()] * logits.shape[1])
        return ProbeAnswers(
            evidence=Evidence(logits / temperature, novel, foreign),
            novelty=detector.scores(detector.distances(vectors).min(axis=1), logits),
            directions=detector.centred(vectors),
            trade_off=TradeOff.of(held_out, units, temperature, no_parents),
            class_scores=ClassScores.of(scores, held_out.labels, held_out.weights, units),
            caught=caught,
        )

    def _names(self, rows: np.ndarray, classes: np.ndarray) -> NameVectors | None:
        """Returns the vectors that compare some rows with some classes' names, if those are read.

        It is the last backbone that reads names.
        """
        if self.name_vectors is None:
            return None
        tokens = list(self.parts.values())[-1]
        return NameVectors(tokens[rows], self.name_vectors[classes])

    def _reader(self, subset: np.ndarray) -> DescriptorReader:
        """Returns a reader of the vectors, whose rows count among those of the `subset`."""
        return lambda rows: [{name: part[subset[rows]] for name, part in self.parts.items()}]


def _embed_class_names(recipe: Recipe, dataset: Dataset) -> np.ndarray | None:
    """Returns the vectors of the classes' names, or `None` if the recipe does not read them."""
    if not recipe.reads_names:
        return None
    return class_vectors(recipe.backbones[-1], dataset.class_names)
