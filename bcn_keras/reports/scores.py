"""The figures of `metrics.json`, all as fractions."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy.special

from bcn_keras.dataset.places import place_numbers
from bcn_keras.dataset.table import Dataset, picture_weights
from bcn_keras.inference.decision import Answers, Decision
from bcn_keras.inference.hierarchy import NO_PARENT
from bcn_keras.reports.comparison import Z_95, Comparison
from bcn_keras.reports.places import ScoredPlaces
from bcn_keras.runs.record import RunRecord

TOP_K = 5
CALIBRATION_BINS = 15
CLASS_SIZE_GROUPS = ("rare", "common", "frequent")
# Each reason for leaving pictures out, with the words that follow "pictures that".
LEFT_OUT = {
    "unreadable": "cannot be read",
    "seen_in_training": "are training pictures, or too close to some",
    "picked": "the review has picked, which are no fair sample",
}


@dataclasses.dataclass(frozen=True)
class Scored:
    """A model's answers for labelled pictures, which may be of classes that it does not know.

    Attributes:
        split: What the figures call the pictures, such as `test` or `folds`.
        record: The record of the model's run, for its classes and their training counts.
        left_out: How many more pictures were meant to be scored, by the reasons of `LEFT_OUT`.
        right_among_seen: How many of those that are `seen_in_training` it answers rightly. They
            are answered only in a test split.
        caveats: The job's warnings that bear on the figures.
        comparison: A comparison with another run on these pictures, if one was made.
        units: Each picture's unit. The pictures of one unit share their mistakes.
        places: Each picture's place, if the run has a column of them.
    """

    split: str
    pictures: Dataset
    answers: Answers
    record: RunRecord
    decision: Decision
    left_out: Mapping[str, int] = dataclasses.field(default_factory=dict)
    right_among_seen: int | None = None
    caveats: Sequence[str] = ()
    comparison: Comparison | None = None
    units: np.ndarray | None = None
    places: ScoredPlaces | None = None

    @cached_property
    def labels(self) -> np.ndarray:
        """Each picture's true class as the model numbers them, or -1 for an unknown class."""
        return self.pictures.relabelled(self.record.class_names).labels

    @property
    def right(self) -> np.ndarray:
        """A mask of the pictures whose first answer is their true class."""
        return self.answers.classes[:, 0] == self.labels

    def answers_by_key(self) -> dict[str, str]:
        """Returns the name of each picture's predicted class, by the picture's key."""
        names = [self.record.class_names[answer] for answer in self.answers.classes[:, 0]]
        return dict(zip(self.pictures.keys, names, strict=True))

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The contents of `metrics.json`.

        Unknown classes, and those that have no picture here, count in no average.
        """
        is_known = self.labels >= 0
        labels = self.labels[is_known]
        right = self.right[is_known]
        answers = self.answers.take(is_known)
        is_sure = ~answers.unsure
        is_in_top_k = (answers.classes[:, :TOP_K] == labels[:, None]).any(axis=1)

        num_classes = len(self.record.class_names)
        sizes = np.bincount(labels, minlength=num_classes)
        hits = np.bincount(labels[right], minlength=num_classes)
        times_predicted = np.bincount(answers.classes[:, 0], minlength=num_classes)
        is_scored = sizes > 0
        recalls = hits[is_scored] / sizes[is_scored]
        scored_counts = np.array(self.record.class_counts)[is_scored]

        interval = None
        calibration_error = None
        if len(labels):
            interval = balanced_accuracy_interval(labels, right, self._sampling_units()[is_known])
            calibration_error = expected_calibration_error(answers.scores[:, 0], right)
        places = self.places.figures(self.record, is_known, self.right) if self.places else None
        left_out = {reason: count for reason, count in self.left_out.items() if count}
        return {
            "split": self.split,
            "num_images": len(labels),
            "left_out": {"unreadable": 0, "seen_in_training": 0} | left_out,
            "caveats": list(self.caveats),
            "top1": _mean_or_none(right),
            "top1_with_seen": self._top1_with_seen(right),
            "top5": _mean_or_none(is_in_top_k),
            "balanced_accuracy": _mean_or_none(recalls),
            "balanced_accuracy_interval": interval,
            "places": places,
            **recall_by_size_group(recalls, scored_counts, self.record.group_thresholds),
            "unscored_classes": int(np.sum(~is_scored)),
            "ece": calibration_error,
            "sure_coverage": _mean_or_none(is_sure),
            "sure_precision": _mean_or_none(right[is_sure]),
            "target_precision": self.record.flags.get("target_precision"),
            "provable": self._provable_figures(),
            "min_recall": self._min_recall_figures(sizes, hits, times_predicted),
            "more_labels": self._more_labels_figures(),
            **self._novelty_figures(is_known),
            **self._parent_figures(is_known & self.answers.unsure),
            "against": self.comparison.figures() if self.comparison else None,
            "per_class": self._per_class_figures(sizes, hits, times_predicted),
        }

    def _top1_with_seen(self, right: np.ndarray) -> float | None:
        """Returns top-1 on a whole test split, as papers give it, if some of that was left out."""
        if self.right_among_seen is None:
            return None
        num_pictures = len(right) + self.left_out["seen_in_training"]
        return (int(right.sum()) + self.right_among_seen) / num_pictures

    def _sampling_units(self) -> np.ndarray:
        """Returns the pictures' units, with each place as one wherever there are several."""
        units = np.arange(len(self.pictures)) if self.units is None else self.units
        if self.places and len(set(self.places.names) - {""}) > 1:
            return place_numbers(self.places.names, units)
        return units

    def _provable_figures(self) -> list[dict[str, float]]:
        """Returns the lower precisions that are proven, where the target is for too few answers."""
        trade_off = self.decision.trade_off
        offers = trade_off.offers(self.record.flags["target_precision"]) if trade_off else []
        return [offer._asdict() for offer in offers]

    def _min_recall_figures(
        self, sizes: np.ndarray, hits: np.ndarray, times_predicted: np.ndarray
    ) -> list[dict[str, Any]]:
        """Returns each limit of `--min_recall`, with how it has done on these pictures."""
        figures = []
        for limit in self.decision.recall_limits:
            label = self.record.class_names.index(limit.name)
            counts = {
                "found": hits[label],
                "num_images": sizes[label],
                "wrongly_found": times_predicted[label] - hits[label],
                "num_others": sizes.sum() - sizes[label],
            }
            figures.append({"limit": limit._asdict()} | {k: int(n) for k, n in counts.items()})
        return figures

    def _more_labels_figures(self) -> dict[str, float | None] | None:
        """Returns how many more labels would make more answers sure, or `None` if none would."""
        trade_off = self.decision.trade_off
        if not trade_off:
            return None
        outlook = trade_off.outlook(self.record.flags["target_precision"])
        if not outlook:
            return None
        # Folds grow with the training pictures. A val split does not, and replaces any hold-out.
        val_size = len(trade_off.weights) + outlook.labels
        needed = {"val": val_size if self.record.calibrated_on == "val" else None}
        if self.record.holds_out_places:  # More pictures of the same places would prove nothing.
            growth = outlook.labels / len(trade_off.weights)
            needed["places"] = math.ceil(growth * len(set(trade_off.units)))
        return outlook._asdict() | needed

    def _novelty_figures(self, is_known: np.ndarray) -> dict[str, Any]:
        """Counts the pictures of unknown classes, and the shares that are unsure or novel."""
        unknown_names = [self.pictures.class_names[i] for i in self.pictures.labels[~is_known]]
        can_tell = self.decision.novelty is not None
        return {
            "unknown_classes": dict(Counter(unknown_names)),
            "unknown_unsure": _mean_or_none(self.answers.unsure[~is_known]),
            "novel": _mean_or_none(self.answers.novel[is_known]) if can_tell else None,
            "novel_right": _mean_or_none(self.right[is_known & self.answers.novel]),
            "unknown_novel": _mean_or_none(self.answers.novel[~is_known]) if can_tell else None,
        }

    def _parent_figures(self, is_unsure: np.ndarray) -> dict[str, float | None]:
        """Returns the share of the unsure answers that name a parent, and its precision."""
        hierarchy = self.decision.hierarchy
        if not hierarchy.names:
            return {"parent_coverage": None, "parent_precision": None}
        levels = self.answers.parent_levels
        has_parent = is_unsure & (levels != NO_PARENT)
        rows = np.flatnonzero(has_parent)
        right_by_level = hierarchy.are_right(self.answers.classes[rows, 0], self.labels[rows])
        return {
            "parent_coverage": _mean_or_none(has_parent[is_unsure]),
            "parent_precision": _mean_or_none(right_by_level[np.arange(len(rows)), levels[rows]]),
        }

    def _per_class_figures(
        self, sizes: np.ndarray, hits: np.ndarray, times_predicted: np.ndarray
    ) -> dict[str, dict[str, float | None]]:
        """Returns each class's counts, precision and recall, by its name."""
        names, training_counts = self.record.class_names, self.record.class_counts
        classes = zip(names, training_counts, sizes, hits, times_predicted, strict=True)
        return {
            name: {
                "training_images": int(training_count),
                "num_images": int(size),
                "precision": float(found / predicted) if predicted else None,
                "recall": float(found / size) if size else None,
            }
            for name, training_count, size, found, predicted in classes
        }


def _mean_or_none(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def recall_by_size_group(
    recalls: np.ndarray, training_counts: np.ndarray, thresholds: Sequence[int]
) -> dict[str, float | None]:
    """Averages some classes' `recalls` over the frequent, the common and the rare ones."""
    groups = np.array(CLASS_SIZE_GROUPS)[np.digitize(training_counts, thresholds)]
    return {group: _mean_or_none(recalls[groups == group]) for group in reversed(CLASS_SIZE_GROUPS)}


def balanced_accuracy_interval(
    labels: np.ndarray, right: np.ndarray, units: np.ndarray
) -> list[float]:
    """Returns Wilson's 95% interval of the balanced accuracy, for what the pictures are worth.

    That is Kish's number of equal pictures, less what they lose by sharing `units`.
    """
    weights = picture_weights(labels, balanced=True)
    mean = float(np.clip(weights @ right, 0, 1))
    # Wilson's z² / n, with that worth as n.
    spread = Z_95**2 * (weights @ weights) * _design_effect(weights * (right - mean), units)
    margin = np.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    bounds = (mean + spread / 2 + np.array([-margin, margin])) / (1 + spread)
    return bounds.clip(0, 1).tolist()


def _design_effect(residuals: np.ndarray, units: np.ndarray) -> float:
    """Returns the factor by which shared units raise the variance, as Korn and Graubard do."""
    num_pictures = len(units)
    num_units = len(np.unique(units))
    if num_units in (1, num_pictures):
        return 1.0
    picture_variance = residuals @ residuals * num_pictures / (num_pictures - 1)
    unit_variance = np.square(np.bincount(units, residuals)).sum() * num_units / (num_units - 1)
    ratio = unit_variance / picture_variance if picture_variance > 1e-20 else 1
    # A few units tell their own spread poorly, which Student's t allows for.
    t_of_units, t_of_pictures = scipy.special.stdtrit([num_units - 1, num_pictures - 1], 0.975)
    return float(max(ratio, 1) * (t_of_units / t_of_pictures) ** 2)


def calibration_bins(scores: np.ndarray) -> np.ndarray:
    """Returns the index of each score's bin, among `CALIBRATION_BINS` of equal width."""
    return np.clip(np.ceil(scores * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)


def expected_calibration_error(scores: np.ndarray, right: np.ndarray) -> float:
    """Returns the gap between score and accuracy, averaged over bins of equal width."""
    return float(np.abs(np.bincount(calibration_bins(scores), scores - right)).sum() / len(scores))


def missed_classes(metrics: dict[str, Any]) -> list[str]:
    """Lists the classes with a mistake, lowest recall first, and among equals the largest."""
    per_class = metrics["per_class"]
    missed = [name for name, figures in per_class.items() if figures["recall"] not in (None, 1)]
    return sorted(
        missed, key=lambda name: (per_class[name]["recall"], -per_class[name]["num_images"])
    )
