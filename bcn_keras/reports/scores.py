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
from bcn_keras.reports.places import ScoredPlaces, in_words
from bcn_keras.runs.record import RunRecord

TOP_K = 5
CALIBRATION_BINS = 15
GROUPS = ("rare", "common", "frequent")
LEFT_OUT = {
    "unreadable": "cannot be read",
    "seen_in_training": "are training pictures, or too close to some",
    "picked": "the review has picked, which are no fair sample",
}
UNTESTED = (
    "The model knows its classes by their names alone. Nothing has measured its accuracy, and none "
    "of its answers is sure. To teach it, label some pictures with the review command."
)


@dataclasses.dataclass(frozen=True)
class Scored:
    """A model's answers for labelled pictures, which may be of classes that it does not know.

    Attributes:
        record: The model's run, for its classes' training counts.
        left_out: How many more pictures were meant to be scored, by the reasons of `LEFT_OUT`.
        caveats: The job's warnings that bear on the figures.
        comparison: With another run, on these pictures.
        units: Each picture's. Those of one unit share their mistakes.
        places: Each picture's, if the run has a column of them.
    """

    split: str
    pictures: Dataset
    answers: Answers
    record: RunRecord
    decision: Decision
    left_out: Mapping[str, int] = dataclasses.field(default_factory=dict)
    caveats: Sequence[str] = ()
    comparison: Comparison | None = None
    units: np.ndarray | None = None
    places: ScoredPlaces | None = None

    @cached_property
    def labels(self) -> np.ndarray:
        """In the model's vocabulary, and -1 for an unknown class."""
        return self.pictures.relabelled(self.record.class_names).labels

    @property
    def right(self) -> np.ndarray:
        return self.answers.classes[:, 0] == self.labels

    def labels_by_key(self) -> dict[str, str]:
        """The model's answers."""
        answers = (self.record.class_names[i] for i in self.answers.classes[:, 0])
        return dict(zip(self.pictures.keys, answers, strict=True))

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """Unknown classes, and those that have no picture here, count in no average."""
        known = self.labels >= 0
        labels, right, sure = self.labels[known], self.right[known], ~self.answers.unsure[known]
        classes, scores = self.answers.take(known)[:2]
        names, counts = self.record.class_names, self.record.class_counts
        novel = self.answers.novel if self.decision.novelty else None
        sizes, hits, answers = (
            np.bincount(x, minlength=len(names)) for x in (labels, labels[right], classes[:, 0])
        )
        recalls = hits[sizes > 0] / sizes[sizes > 0]
        groups = np.array(GROUPS)[np.digitize(counts, self.record.group_thresholds)][sizes > 0]
        unknown = Counter(self.pictures.class_names[i] for i in self.pictures.labels[~known])
        return {
            "split": self.split,
            "num_images": len(labels),
            "left_out": {"unreadable": 0, "seen_in_training": 0}
            | {reason: count for reason, count in self.left_out.items() if count},
            "caveats": list(self.caveats),
            "top1": _mean(right),
            "top5": _mean((classes[:, :TOP_K] == labels[:, None]).any(axis=1)),
            "balanced_accuracy": _mean(recalls),
            "balanced_accuracy_interval": interval(labels, right, self._units()[known])
            if len(labels)
            else None,
            "places": self.places and self.places.figures(self.record, known, self.right),
            **{group: _mean(recalls[groups == group]) for group in reversed(GROUPS)},
            "unscored_classes": int(np.sum(sizes == 0)),
            "ece": expected_calibration_error(scores[:, 0], right) if len(labels) else None,
            "sure_coverage": _mean(sure),
            "sure_precision": _mean(right[sure]),
            "more_labels": self._outlook(),
            "unknown_classes": dict(unknown),
            "unknown_unsure": _mean(self.answers.unsure[~known]),
            "novel": None if novel is None else _mean(novel[known]),
            "unknown_novel": None if novel is None else _mean(novel[~known]),
            **self._parent_figures(known & self.answers.unsure),
            "against": self.comparison and self.comparison.figures(),
            "per_class": {
                name: {
                    "training_images": int(count),
                    "num_images": int(size),
                    "precision": float(hit / answered) if answered else None,
                    "recall": float(hit / size) if size else None,
                }
                for name, count, size, hit, answered in zip(
                    names, counts, sizes, hits, answers, strict=True
                )
            },
        }

    def _units(self) -> np.ndarray:
        """Gives the pictures' units, with each place as one wherever there are several."""
        units = np.arange(len(self.pictures)) if self.units is None else self.units
        if self.places and len({*self.places.names} - {""}) > 1:
            return place_numbers(self.places.names, units)
        return units

    def _outlook(self) -> dict[str, float | None] | None:
        trade_off = self.decision.trade_off
        outlook = trade_off and trade_off.outlook(self.record.flags["target_precision"])
        if not (trade_off and outlook):
            return None
        # Folds grow with the training pictures. A val split does not, and replaces any hold-out.
        val_size = len(trade_off.weights) + outlook.labels
        needed = {"val": val_size if self.record.calibrated_on == "val" else None}
        if self.record.holds_out_places:  # More pictures of the same places would prove nothing.
            growth = outlook.labels / len(trade_off.weights)
            needed["places"] = math.ceil(growth * len({*trade_off.units}))
        return outlook._asdict() | needed

    def _parent_figures(self, unsure: np.ndarray) -> dict[str, float | None]:
        hierarchy, levels = self.decision.hierarchy, self.answers.parent_levels
        if not hierarchy.names:
            return {"parent_coverage": None, "parent_precision": None}
        rows = np.flatnonzero(given := unsure & (levels != NO_PARENT))
        right = hierarchy.are_right(self.answers.classes[rows, 0], self.labels[rows])
        return {
            "parent_coverage": _mean(given[unsure]),
            "parent_precision": _mean(right[np.arange(len(rows)), levels[rows]]),
        }


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def interval(labels: np.ndarray, right: np.ndarray, units: np.ndarray) -> list[float]:
    """Gives Wilson's 95% interval of the balanced accuracy, for what the pictures are worth.

    That is Kish's number of equal pictures, less what they lose by sharing `units`.
    """
    weights = picture_weights(labels, balanced=True)
    mean = float(np.clip(weights @ right, 0, 1))
    spread = Z_95**2 * (weights @ weights) * _design_effect(weights * (right - mean), units)
    reach = np.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    return ((mean + spread / 2 + np.array([-reach, reach])) / (1 + spread)).clip(0, 1).tolist()


def _design_effect(residuals: np.ndarray, units: np.ndarray) -> float:
    """Gives the factor by which shared units raise the variance, as Korn and Graubard do."""
    pictures, count = len(units), len(np.unique(units))
    if count in (1, pictures):
        return 1.0
    apart = residuals @ residuals * pictures / (pictures - 1)
    together = np.square(np.bincount(units, residuals)).sum() * count / (count - 1)
    # A few units tell their own spread poorly.
    few, many = scipy.special.stdtrit([count - 1, pictures - 1], 0.975)
    return float(max(together / apart if apart > 1e-20 else 1, 1) * (few / many) ** 2)


def calibration_bins(scores: np.ndarray) -> np.ndarray:
    return np.clip(np.ceil(scores * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)


def expected_calibration_error(scores: np.ndarray, right: np.ndarray) -> float:
    """The gap between score and accuracy, averaged over bins of equal width."""
    return float(np.abs(np.bincount(calibration_bins(scores), scores - right)).sum() / len(scores))


def summarize(metrics: dict[str, Any]) -> str:
    """The headline, for a terminal."""
    if not metrics["num_images"]:
        return UNTESTED
    low, high = metrics["balanced_accuracy_interval"]
    groups = [name for name in reversed(GROUPS) if metrics[name] is not None]
    precision = metrics["sure_precision"]
    beside = "".join(f"{line}\n" for line in beside_headline(metrics))
    return (
        f"Balanced accuracy {metrics['balanced_accuracy']:.1%} (95% interval {low:.1%} to "
        f"{high:.1%}) on {metrics['num_images']:,} pictures ({metrics['split']}).\n"
        f"{beside}{_left_out(metrics)}{_unscored(metrics)}"
        f"Its first answer is right for {metrics['top1']:.1%} of the pictures. It finds "
        f"{', '.join(f'{metrics[name]:.1%} in the {name} classes' for name in groups)}.\n"
        f"It is sure of {metrics['sure_coverage']:.1%} of the pictures"
        f"{'' if precision is None else f', and right on {precision:.1%} of those'}."
        f"{more_labels(metrics)}{_parents(metrics)}{_unknown(metrics)}\n{against(metrics)}"
    ).strip()


def beside_headline(metrics: dict[str, Any]) -> list[str]:
    """Lists what a reader must know to take the headline rightly."""
    return [line for line in (under_chance(metrics), in_words(metrics)) if line]


def under_chance(metrics: dict[str, Any]) -> str:
    """Says so if the headline is no better than guessing."""
    chance = 1 / len(metrics["per_class"])
    if metrics["balanced_accuracy"] > chance + 1e-9:
        return ""
    return (
        f"That is no better than guessing, which gets {chance:.1%}. Either the model has learnt "
        "nothing, or these pictures are unlike those that it has learnt from. Do not rely on it."
    )


def against(metrics: dict[str, Any]) -> str:
    if not (pair := metrics["against"]):
        return ""
    low, high = pair["difference_interval"]
    verdict = "better" if low > 0 else "worse" if high < 0 else "not clearly different"
    return (
        f"On the same {pair['num_images']:,} pictures: {pair['before']:.1%} before "
        f"({pair['run']}), and {pair['now']:.1%} now. That is {verdict}: "
        f"{100 * pair['difference']:+.1f} points (95% interval {100 * low:+.1f} to "
        f"{100 * high:+.1f}), with {pair['mended']:,} answers mended and {pair['broken']:,} broken."
    )


def more_labels(metrics: dict[str, Any]) -> str:
    if not (outlook := metrics["more_labels"]):
        return ""
    val = outlook.get("val")
    if places := outlook.get("places"):
        return (
            f" It has seen too few places to prove more. With {places:,} more values of "
            f"{metrics['places']['column']!r}, it could be sure of {outlook['coverage']:.0%}."
        )
    needed = f"a val split of about {val:,}" if val else f"about {outlook['labels']:,} more"
    return (
        f" It has too few labels to prove more. With {needed}, of other subjects or scenes, it "
        f"could be sure of {outlook['coverage']:.0%}."
    )


def _left_out(metrics: dict[str, Any]) -> str:
    counts = metrics["left_out"]
    reasons = [f"{n:,} pictures that {LEFT_OUT[reason]}" for reason, n in counts.items() if n]
    return f"Left out: {', and '.join(reasons)}.\n" if reasons else ""


def _parents(metrics: dict[str, Any]) -> str:
    if metrics["parent_precision"] is None:
        return ""
    return (
        f"\nIt names a parent for {metrics['parent_coverage']:.1%} of the rest, and "
        f"{metrics['parent_precision']:.1%} of those are right."
    )


def _unknown(metrics: dict[str, Any]) -> str:
    if not (total := sum(metrics["unknown_classes"].values())):
        return ""
    sure = round(total * (1 - metrics["unknown_unsure"]))
    novel = metrics["unknown_novel"]
    return (
        f"\nOf {total:,} more pictures, of unknown classes, it answered {sure:,} with confidence"
        f"{'' if novel is None else f', and marked {round(total * novel):,} as novel'}."
    )


def _unscored(metrics: dict[str, Any]) -> str:
    total = len(metrics["per_class"])
    if not (left_out := metrics["unscored_classes"]):
        return ""
    floor = metrics["balanced_accuracy"] * (total - left_out) / total
    return (
        f"That leaves out {left_out:,} of the {total:,} classes, which had no picture to test on. "
        f"If those were all missed, it would be {floor:.1%}.\n"
    )
