"""The figures of `metrics.json`, all as fractions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bcn_keras.serving.ranking import Ranking

CALIBRATION_BINS = 15


def compute_metrics(
    labels: np.ndarray, ranking: Ranking, class_counts: np.ndarray, thresholds: Sequence[int]
) -> dict[str, Any]:
    """Classes that have no picture among `labels` count in no average.

    Args:
        labels: The true classes.
        ranking: The five best classes of each picture, or all where there are fewer.
        class_counts: Training pictures per class.
        thresholds: The counts from which a class is common, and from which it is frequent.
    """
    right = ranking.classes[:, 0] == labels
    sizes = np.bincount(labels, minlength=len(class_counts))
    present = sizes > 0
    recalls = np.bincount(labels, right, len(sizes))[present] / sizes[present]
    groups = np.digitize(class_counts, thresholds)[present]
    return {
        "num_images": len(labels),
        "top1": float(right.mean()),
        "top5": float((ranking.classes[:, :5] == labels[:, None]).any(axis=1).mean()),
        "balanced_accuracy": float(recalls.mean()),
        **{
            name: float(recalls[groups == group].mean()) if group in groups else None
            for group, name in ((2, "frequent"), (1, "common"), (0, "rare"))
        },
        "ece": expected_calibration_error(ranking.scores[:, 0], right),
    }


def expected_calibration_error(scores: np.ndarray, right: np.ndarray) -> float:
    """The gap between score and accuracy, averaged over bins of equal width."""
    bins = np.clip(np.ceil(scores * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, scores - right)).sum() / len(scores))


def summarize(metrics: dict[str, Any]) -> str:
    """The headline, for a terminal."""
    groups = [name for name in ("frequent", "common", "rare") if metrics[name] is not None]
    return (
        f"Balanced accuracy {metrics['balanced_accuracy']:.1%} on {metrics['num_images']:,} "
        f"pictures ({metrics['split']}). Top-1 {metrics['top1']:.1%}, top-5 {metrics['top5']:.1%}, "
        f"{', '.join(f'{name} classes {metrics[name]:.1%}' for name in groups)}, "
        f"calibration error {metrics['ece']:.3f}."
    )
