"""The product's probe on a run's cached vectors, for measurements that train hundreds of times."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from bcn_keras.common.options import Flags
from bcn_keras.dataset.directions import unit_vectors
from bcn_keras.dataset.identity import check_pictures
from bcn_keras.dataset.splits import BY_SIZE, FOLDS, Splits
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.names import class_vectors
from bcn_keras.features.store import FeatureStore
from bcn_keras.inference import novelty
from bcn_keras.inference.calibration import fit_temperature
from bcn_keras.inference.decision import Evidence
from bcn_keras.inference.hierarchy import Hierarchy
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

SEARCH = {"recipe": "quick", "head": "token", "start": "ridge"}


class Answers(NamedTuple):
    """The logits of the `evidence` are calibrated."""

    evidence: Evidence
    novelty: np.ndarray
    directions: np.ndarray
    trade_off: TradeOff
    caught: float | None


@dataclasses.dataclass(frozen=True)
class Cached:
    """`parts` are each backbone's unit vectors, and `names` the classes', if it reads them."""

    dataset: Dataset
    recipe: Recipe
    parts: dict[str, np.ndarray]
    names: np.ndarray | None

    @classmethod
    def of(cls, run: StoredRun, manifest: str, first_alone: bool = False) -> Self:
        """With the search that `--head=token --start=ridge` makes on the run's backbones."""
        # Read afresh: in the run's own table the pictures are seen, and none may be held out.
        dataset = check_pictures(read_dataset(DataOptions(manifest))).usable()
        kept = ["backbone", "image_size", *["second_backbone", "second_share"] * (not first_alone)]
        given = {name: run.record.flags[name] for name in kept}
        recipe, parts = resolve_recipe(Request(given | SEARCH, dataset.counts())), {}
        backbones = member_backbones(run.model.get_layer("backbone"))
        for name, (backbone, _) in zip(recipe.candidates[0].shares, backbones, strict=False):
            store = FeatureStore(backbone, run.pictures, dtype=run.record.precision)
            parts[name] = unit_vectors(store.vectors(dataset))
        reader = recipe.backbones[-1]
        names = class_vectors(reader, dataset.class_names) if recipe.reads_names else None
        return cls(dataset, recipe, parts, names)

    @classmethod
    def seen_by(cls, flags: Flags, dataset: Dataset) -> Self:
        """The same search on the one backbone that the `flags` name."""
        recipe = resolve_recipe(Request(flags | SEARCH, dataset.counts()))
        vectors = unit_vectors(Backbones().open(recipe).vectors(dataset))
        reader = recipe.backbones[-1]
        names = class_vectors(reader, dataset.class_names) if recipe.reads_names else None
        return cls(dataset, recipe, {"vector": vectors}, names)

    @property
    def vectors(self) -> np.ndarray:
        return np.hstack(list(self.parts.values()))

    def answers(
        self, train: np.ndarray, asked: np.ndarray, seed: int = 0, all_classes: bool = False
    ) -> Answers:
        """For the `asked` rows, from ridge regression on the `train` rows' classes, or on all."""
        classes = np.unique(self.dataset.labels if all_classes else self.dataset.labels[train])
        labels = np.searchsorted(classes, self.dataset.labels[train])
        splits = Splits.of(self.dataset.take(train), self.parts["vector"][train], FOLDS)
        counts = np.bincount(labels, minlength=len(classes))
        recipe = dataclasses.replace(
            self.recipe, seed=seed, named_share=float(np.mean(counts == 0))
        )
        folds = fold_numbers(recipe, splits)
        design = Design.fit(self._reader(train), len(train), 0, seed)
        tokens = [*self.parts.values()][-1]
        names = None if self.names is None else NameVectors(tokens[train], self.names[classes])
        examples = Examples.load(design, labels, folds, counts, names, seed)
        trials = search.cross_validate(recipe, examples)
        candidate, mix, held_out, _ = trials[search.index_of_best(trials)]

        columns = design.reading(self._reader(asked)).load(np.arange(len(asked)), candidate.shares)
        scores = fit_all_rows(candidate, examples)(design_matrix(columns, candidate.shares))
        logits = mix.logits(scores, tokens[asked] @ names.classes.T if names else 0.0, counts)
        known = novelty.LabelledVectors(self.vectors[train], labels, folds)
        tested = novelty.LabelledVectors(*(each[held_out.rows] for each in known))
        units = Splits.of(self.dataset.take(train[held_out.rows]), tested.vectors, BY_SIZE).units
        detector, _, caught = novelty.fit(known, tested, held_out, len({*units}))
        vectors, temperature = self.vectors[asked], fit_temperature(held_out)
        return Answers(
            Evidence(logits / temperature, *detector.flags(vectors, logits, np.inf)),
            detector.scores(detector.distances(vectors).min(axis=1), logits),
            detector.centred(vectors),
            TradeOff.of(held_out, units, temperature, Hierarchy([()] * len(classes))),
            caught,
        )

    def _reader(self, own: np.ndarray) -> DescriptorReader:
        return lambda rows: [{name: part[own[rows]] for name, part in self.parts.items()}]
