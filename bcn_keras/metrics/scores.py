"""The figures of `metrics.json`, all as fractions."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from bcn_keras.data.dataset import Dataset
from bcn_keras.metrics.hierarchy import NO_PARENT, Hierarchy
from bcn_keras.metrics.ranking import Ranking

TOP_K = 5
CALIBRATION_BINS = 15
Z_95 = 1.959964
GROUPS = ("rare", "common", "frequent")
LEFT_OUT = {
    "unreadable": "cannot be read",
    "seen_in_training": "are training pictures, or too close to some",
}


class Vocabulary(NamedTuple):
    """A model's classes, their training counts, where common and frequent begin, and parents."""

    names: Sequence[str]
    counts: np.ndarray
    thresholds: Sequence[int]
    hierarchy: Hierarchy = Hierarchy([])


@dataclasses.dataclass(frozen=True)
class Scored:
    """A model's answers for labelled pictures, which may be of classes that it does not know.

    Attributes:
        novel: Each picture's, where the run can tell.
        parent_levels: How far up each answer's parent lies, where the classes have parents.
        left_out: How many more pictures were meant to be scored, by the reasons of `LEFT_OUT`.
        caveats: The job's warnings that bear on the figures.
    """

    split: str
    pictures: Dataset
    ranking: Ranking
    vocabulary: Vocabulary
    unsure_below: float
    novel: np.ndarray | None = None
    parent_levels: np.ndarray | None = None
    left_out: Mapping[str, int] = dataclasses.field(default_factory=dict)
    caveats: Sequence[str] = ()

    def take(self, rows: np.ndarray) -> Self:
        return dataclasses.replace(
            self,
            pictures=self.pictures.take(rows),
            ranking=Ranking(*(part[rows] for part in self.ranking)),
            novel=None if self.novel is None else self.novel[rows],
            parent_levels=None if self.parent_levels is None else self.parent_levels[rows],
        )

    @cached_property
    def labels(self) -> np.ndarray:
        """In the model's vocabulary, and -1 for an unknown class."""
        return self.pictures.relabelled(self.vocabulary.names).labels

    @property
    def unsure(self) -> np.ndarray:
        is_low = self.ranking.scores[:, 0] < self.unsure_below
        return is_low if self.novel is None else is_low | self.novel

    @property
    def right(self) -> np.ndarray:
        return self.ranking.classes[:, 0] == self.labels

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """Unknown classes, and those that have no picture here, count in no average."""
        known = self.labels >= 0
        labels, right, sure = self.labels[known], self.right[known], ~self.unsure[known]
        classes, scores = (part[known] for part in self.ranking)
        names, counts, thresholds, _ = self.vocabulary
        sizes, hits, answers = (
            np.bincount(x, minlength=len(names)) for x in (labels, labels[right], classes[:, 0])
        )
        recalls = hits[sizes > 0] / sizes[sizes > 0]
        groups = np.array(GROUPS)[np.digitize(counts, thresholds)][sizes > 0]
        unknown = Counter(self.pictures.class_names[i] for i in self.pictures.labels[~known])
        return {
            "split": self.split,
            "num_images": len(labels),
            "left_out": {reason: self.left_out.get(reason, 0) for reason in LEFT_OUT},
            "caveats": list(self.caveats),
            "top1": _mean(right),
            "top5": _mean((classes[:, :TOP_K] == labels[:, None]).any(axis=1)),
            "balanced_accuracy": _mean(recalls),
            "balanced_accuracy_interval": _interval(recalls, sizes[sizes > 0]),
            **{group: _mean(recalls[groups == group]) for group in reversed(GROUPS)},
            "unscored_classes": int(np.sum(sizes == 0)),
            "ece": expected_calibration_error(scores[:, 0], right),
            "sure_coverage": _mean(sure),
            "sure_precision": _mean(right[sure]),
            "unknown_classes": dict(unknown),
            "unknown_unsure": _mean(self.unsure[~known]),
            "novel": None if self.novel is None else _mean(self.novel[known]),
            "unknown_novel": None if self.novel is None else _mean(self.novel[~known]),
            **self._parent_figures(known & self.unsure),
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

    def _parent_figures(self, unsure: np.ndarray) -> dict[str, float | None]:
        if self.parent_levels is None:
            return {"parent_coverage": None, "parent_precision": None}
        rows = np.flatnonzero(given := unsure & (self.parent_levels != NO_PARENT))
        right = self.vocabulary.hierarchy.are_right(
            self.ranking.classes[rows, 0], self.labels[rows]
        )
        return {
            "parent_coverage": _mean(given[unsure]),
            "parent_precision": _mean(right[np.arange(len(rows)), self.parent_levels[rows]]),
        }


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def _interval(recalls: np.ndarray, sizes: np.ndarray) -> list[float]:
    """Wilson's 95% interval, at the number of equal pictures that is worth as much (Kish's)."""
    mean, spread = recalls.mean(), Z_95**2 * np.sum(1 / sizes) / len(sizes) ** 2
    reach = np.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    return ((mean + spread / 2 + np.array([-reach, reach])) / (1 + spread)).clip(0, 1).tolist()


def calibration_bins(scores: np.ndarray) -> np.ndarray:
    return np.clip(np.ceil(scores * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)


def expected_calibration_error(scores: np.ndarray, right: np.ndarray) -> float:
    """The gap between score and accuracy, averaged over bins of equal width."""
    return float(np.abs(np.bincount(calibration_bins(scores), scores - right)).sum() / len(scores))


def summarize(metrics: dict[str, Any]) -> str:
    """The headline, for a terminal."""
    low, high = metrics["balanced_accuracy_interval"]
    groups = [name for name in reversed(GROUPS) if metrics[name] is not None]
    precision = metrics["sure_precision"]
    return (
        f"Balanced accuracy {metrics['balanced_accuracy']:.1%} (95% interval {low:.1%} to "
        f"{high:.1%}) on {metrics['num_images']:,} pictures ({metrics['split']}).\n"
        f"{_left_out(metrics)}{_unscored(metrics)}"
        f"Top-1 {metrics['top1']:.1%}, top-5 {metrics['top5']:.1%}, "
        f"{', '.join(f'{name} classes {metrics[name]:.1%}' for name in groups)}.\n"
        f"Calibration error {metrics['ece']:.3f}. It is sure of {metrics['sure_coverage']:.1%} of "
        f"the pictures{'' if precision is None else f', and right on {precision:.1%} of those'}."
        f"{_parents(metrics)}{_unknown(metrics)}"
    )


def _left_out(metrics: dict[str, Any]) -> str:
    counts = metrics.get("left_out", {})
    reasons = [f"{n:,} pictures that {LEFT_OUT[reason]}" for reason, n in counts.items() if n]
    return f"Left out: {', and '.join(reasons)}.\n" if reasons else ""


def _parents(metrics: dict[str, Any]) -> str:
    if metrics.get("parent_precision") is None:
        return ""
    return (
        f"\nIt names a parent for {metrics['parent_coverage']:.1%} of the rest, and "
        f"{metrics['parent_precision']:.1%} of those are right."
    )


def _unknown(metrics: dict[str, Any]) -> str:
    if not (total := sum(metrics.get("unknown_classes", {}).values())):
        return ""
    sure, novel = round(total * (1 - metrics["unknown_unsure"])), metrics.get("unknown_novel")
    return (
        f"\nOf {total:,} more pictures, of unknown classes, it answered {sure:,} with confidence"
        f"{'' if novel is None else f', and marked {round(total * novel):,} as novel'}."
    )


def _unscored(metrics: dict[str, Any]) -> str:
    total = len(metrics["per_class"])
    if not (left_out := metrics.get("unscored_classes")):
        return ""
    floor = metrics["balanced_accuracy"] * (total - left_out) / total
    return (
        f"That leaves out {left_out:,} of the {total:,} classes, which had no picture to test on. "
        f"If those were all missed, it would be {floor:.1%}.\n"
    )
