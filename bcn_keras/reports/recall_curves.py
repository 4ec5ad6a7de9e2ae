"""The data from which `recall.html` draws each class's recall against its false alarms."""

from typing import Any

import numpy as np

from bcn_keras.common.shell import quoted
from bcn_keras.inference.decision import Decision
from bcn_keras.inference.recall import ClassScores, units_needed


def recall_curves(decision: Decision) -> dict[str, Any] | None:
    """Returns the curves of the held-out pictures, or `None` if the run has kept none.

    Returns:
        The `classes`, and the pictures that are `needed` for a recall of 95%. Each class is its
        name, that name as a shell needs it, its unrelated pictures, and its points.
    """
    held_out = decision.class_scores
    if not held_out:
        return None
    classes = [
        (name, quoted(name), *_units_and_points(held_out, label))
        for label, name in enumerate(decision.class_names)
    ]
    return {"classes": classes, "needed": units_needed(0.95)}


def _units_and_points(held_out: ClassScores, label: int) -> tuple[int, list[list[float]]]:
    """Returns a class's unrelated pictures, and a point for each recall that can be asked for.

    A point is that recall in whole percent, and the percentages of the class that are found and of
    the other pictures that raise a false alarm, at the threshold that `--min_recall` would fit.
    """
    curve = held_out.curve(label)
    percents, first = np.unique(np.floor(100 * curve.proven), return_index=True)
    alarms = held_out.false_alarms(label, curve.thresholds[first])
    points = np.column_stack([percents, 100 * curve.found[first], 100 * alarms])
    return curve.whole_units, points[percents > 0].round(1).tolist()
