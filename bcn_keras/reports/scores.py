"""The figures of `metrics.json`, all as fractions."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bcn_keras.dataset.table import Dataset
from bcn_keras.inference.decision import Answers, Decision
from bcn_keras.inference.hierarchy import NO_PARENT
from bcn_keras.inference.record import RunRecord
from bcn_keras.reports.comparison import Z_95, Comparison

TOP_K = 5
CALIBRATION_BINS = 15
GROUPS = ("rare", "common", "frequent")
LEFT_OUT = {
    "unreadable": "cannot be read",
    "seen_in_training": "are training pictures, or too close to some",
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
    """

    split: str
    pictures: Dataset
    answers: Answers
    record: RunRecord
    decision: Decision
    left_out: Mapping[str, int] = dataclasses.field(default_factory=dict)
    caveats: Sequence[str] = ()
    comparison: Comparison | None = None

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
            "left_out": {reason: self.left_out.get(reason, 0) for reason in LEFT_OUT},
            "caveats": list(self.caveats),
            "top1": _mean(right),
            "top5": _mean((classes[:, :TOP_K] == labels[:, None]).any(axis=1)),
            "balanced_accuracy": _mean(recalls),
            "balanced_accuracy_interval": _interval(recalls, sizes[sizes > 0])
            if len(labels)
            else None,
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

    def _outlook(self) -> dict[str, float | None] | None:
        trade_off = self.decision.trade_off
        outlook = trade_off and trade_off.outlook(self.record.flags["target_precision"])
        if not (trade_off and outlook):
            return None
        # Folds grow with the training pictures. A val split does not, and replaces any hold-out.
        val_size = len(trade_off.weights) + outlook.labels
        return outlook._asdict() | {"val": val_size if self.record.calibrated_on == "val" else None}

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


def _interval(recalls: np.ndarray, sizes: np.ndarray) -> list[float]:
    """Wilson's 95% interval, at the number of equal pictures that is worth as much (Kish's)."""
    mean = recalls.mean()
    spread = Z_95**2 * np.sum(1 / sizes) / len(sizes) ** 2
    reach = np.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    return ((mean + spread / 2 + np.array([-reach, reach])) / (1 + spread)).clip(0, 1).tolist()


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
    return (
        f"Balanced accuracy {metrics['balanced_accuracy']:.1%} (95% interval {low:.1%} to "
        f"{high:.1%}) on {metrics['num_images']:,} pictures ({metrics['split']}).\n"
        f"{_left_out(metrics)}{_unscored(metrics)}"
        f"Its first answer is right for {metrics['top1']:.1%} of the pictures. It finds "
        f"{', '.join(f'{metrics[name]:.1%} in the {name} classes' for name in groups)}.\n"
        f"It is sure of {metrics['sure_coverage']:.1%} of the pictures"
        f"{'' if precision is None else f', and right on {precision:.1%} of those'}."
        f"{more_labels(metrics)}{_parents(metrics)}{_unknown(metrics)}\n{against(metrics)}"
    ).strip()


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
