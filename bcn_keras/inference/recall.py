"""`--min_recall`: the score from which a class gets the label, so that few of it are missed.

The threshold is a tolerance bound: the highest score at which the held-out pictures of the class
prove the recall, at the number of independent units that they are worth.
"""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse
import scipy.special

from bcn_keras.common.console import some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.renaming import Vocabulary
from bcn_keras.inference.trade_off import NEVER, effective_units

# Nine runs in ten are to reach the recall on a season, which has its own luck too.
CONFIDENCE = 0.95
NO_LIMITS = "none"
MIN_SCORES_KEPT = 20  # Of each picture.
SCORES_KEPT_IN_ALL = 2**20
ONE_LIMIT = re.compile(r"\s*(?P<name>.+?)\s*:\s*(?P<share>\d*\.?\d+)\s*(?P<percent>%?)\s*(,|$)")
MIN_RECALL_HELP = (
    "CLASS:SHARE, such as defect:0.95, or several with commas between. A picture gets that label "
    "from a score at which this share of the class is found."
)


def parse_min_recall(flag: str | None) -> dict[str, float]:
    """Returns the recall that a value of `--min_recall` wants of each class, as it spells them."""
    if not flag or flag == NO_LIMITS:
        return {}
    wanted = {}
    position = 0
    while position < len(flag):
        match = ONE_LIMIT.match(flag, position)
        share = float(match["share"]) / (100 if match["percent"] else 1) if match else 0
        if not (match and 0 < share < 1):
            raise UserError(
                f"--min_recall={flag} must be a class and a share between 0 and 1, as in "
                "defect:0.95. No test can prove a share of 1."
            )
        wanted[match["name"]] = share
        position = match.end()
    return wanted


def wanted_recalls(flag: str | None, vocabulary: Vocabulary) -> dict[str, float]:
    """Returns the recall that `--min_recall` wants of each class, by today's class names.

    Raises:
        UserError: If it names a class that there is not.
    """
    shares = parse_min_recall(flag)
    wanted: dict[str, float] = {}
    for label, name in vocabulary.translation(shares).items():
        if name not in vocabulary.class_names:
            known = some(sorted(vocabulary.class_names), 20)
            raise UserError(f"--min_recall names {label}, which is none of the classes: {known}.")
        wanted[name] = max(shares[label], wanted.get(name, 0))
    return wanted


def units_needed(recall: float) -> int:
    """Returns the fewest unrelated pictures of a class that can prove a recall."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(recall))


class RecallLimit(NamedTuple):
    """A class of which few pictures may be missed, and what that costs on held-out pictures.

    Attributes:
        wanted: The recall that was asked for.
        threshold: The score from which a picture gets the class's label.
        proven: The recall that is proven there. It is under `wanted` if the pictures are too few.
        units: How many unrelated pictures of the class there were.
        false_alarms: The share of the other classes' pictures that get the label.
        false_alarms_before: That share without the limit.
    """

    name: str
    wanted: float
    threshold: float
    proven: float
    units: int
    false_alarms: float
    false_alarms_before: float

    def describe(self, evidence: str = "the held-out set") -> str:
        """Says what the limit does, costs and proves. `evidence` names the pictures behind it."""
        if self.threshold == NEVER:
            text = f"--min_recall does nothing for {self.name}."
        else:
            text = (
                f"To find {percent(self.wanted)} of {self.name}, that label is given from a score "
                f"of {self.threshold:.3g}. In {evidence}, that raises the false alarms from "
                f"{self.false_alarms_before:.1%} to {self.false_alarms:.1%} of the other pictures."
            )
        if self.proven >= self.wanted:
            return f"{text} Its {self.units:,} unrelated pictures of the class prove that recall."
        text += f" Only a recall of {math.floor(100 * self.proven)}% is proven"
        needed = units_needed(self.wanted)
        if self.units >= needed:
            return f"{text}, as many get another class of --min_recall. --rename can merge the two."
        return (
            f"{text}: {evidence} needs {needed:,} unrelated pictures of {self.name}, and has "
            f"{self.units:,}."
        )


def percent(share: float) -> str:
    """Writes a share that a user has given, with no digit added or lost."""
    return f"{100 * share:.6g}%"


class RecallCurve(NamedTuple):
    """One class's recall at each threshold that catches one more of it, from the highest down.

    Attributes:
        found: The share of its held-out pictures that reach the threshold.
        proven: The lower confidence bound of that.
        units: How many unrelated pictures they are worth.
    """

    thresholds: np.ndarray
    found: np.ndarray
    proven: np.ndarray
    units: float

    @property
    def whole_units(self) -> int:
        """The `units`, rounded down."""
        return math.floor(self.units + 1e-6)


class _ClassScoreArrays(NamedTuple):
    """The fields of `ClassScores`, which a run folder stores.

    Attributes:
        labels: Each picture's true class, or -1 for one that the model does not know.
        true_scores: Its score for that class.
        classes: (pictures, k): its best classes, from the first down. With few classes, all.
        scores: Their scores.
        weights: Each picture's weight.
        units: Each picture's unit. The pictures of one unit share their mistakes.
    """

    labels: np.ndarray
    true_scores: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    weights: np.ndarray
    units: np.ndarray


class ClassScores(_ClassScoreArrays):
    """Held-out scores, kept so that any recall of any class can be asked for later."""

    @classmethod
    def of(
        cls, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, units: np.ndarray
    ) -> Self:
        """Keeps what is needed of the pictures' `scores` for all classes."""
        num_kept = min(max(SCORES_KEPT_IN_ALL // len(scores), MIN_SCORES_KEPT), scores.shape[1])
        # Row by row, since an index for each of many thousand classes would double the memory.
        classes = np.array([_best_first(row, num_kept) for row in scores], np.int32)
        return cls(
            labels=labels,
            true_scores=scores[np.arange(len(labels)), labels].astype(np.float32),
            classes=classes,
            scores=np.take_along_axis(scores, classes, axis=1).astype(np.float32),
            weights=weights,
            units=units,
        )

    def limits(self, wanted: Mapping[str, float], class_names: Sequence[str]) -> list[RecallLimit]:
        """Fits a threshold for each class whose recall is `wanted`.

        A picture that reaches two thresholds gets the class with the higher score, and the other
        class misses it. So the thresholds are lowered in turn, until none moves.
        """
        recalls = {class_names.index(name): recall for name, recall in wanted.items()}
        thresholds = dict.fromkeys(recalls, NEVER)
        while True:
            curves = {label: self.curve(label, thresholds) for label in recalls}
            lowered = {
                label: min(_threshold_for(recalls[label], curves[label]), thresholds[label])
                for label in recalls
            }
            if lowered == thresholds:
                break
            thresholds = lowered
        return [
            self.limit_at(thresholds, label, class_names[label], recalls[label])
            for label in recalls
        ]

    def limit_at(
        self, thresholds: Mapping[int, float], label: int, name: str, wanted: float
    ) -> RecallLimit:
        """Measures one class's limit under the `thresholds` of all the classes that have one."""
        curve, threshold = self.curve(label, thresholds), thresholds[label]
        before, after = self.false_alarms(label, np.array([NEVER, threshold])).tolist()
        return RecallLimit(
            name=name,
            wanted=wanted,
            threshold=threshold,
            proven=float(curve.proven[curve.thresholds >= threshold].max(initial=0)),
            units=curve.whole_units,
            false_alarms=after,
            false_alarms_before=before,
        )

    def curve(self, label: int, thresholds: Mapping[int, float] | None = None) -> RecallCurve:
        """Returns a class's recall, less the pictures that other classes' `thresholds` take."""
        rows = np.flatnonzero(self.labels == label)
        if not len(rows):
            return RecallCurve(np.zeros(0), np.zeros(0), np.zeros(0), 0)
        scores, weights = self.true_scores[rows], self.weights[rows] / self.weights[rows].sum()
        is_taken = np.zeros(len(rows), bool)
        for rival, threshold in (thresholds or {}).items():
            rival_scores = (self.scores[rows] * (self.classes[rows] == rival)).max(axis=1)
            is_taken |= (rival_scores >= threshold) & (rival_scores > scores)

        order = np.argsort(-scores, kind="stable")
        order = order[~is_taken[order]]
        found = weights[order].cumsum().clip(max=1)
        units = effective_units(weights, self.units[rows])
        # Clopper and Pearson's bound, which is exact for a threshold at an observed score.
        proven = scipy.special.betaincinv(found * units, (1 - found) * units + 1, 1 - CONFIDENCE)
        return RecallCurve(scores[order], found, proven, units)

    def false_alarms(self, label: int, thresholds: np.ndarray) -> np.ndarray:
        """Returns the share of the other classes' pictures that get a label, at each threshold."""
        if label >= self._alarm_scores.shape[1]:
            return np.zeros(len(thresholds))
        column = self._alarm_scores[:, [label]].tocoo()
        is_other = self.labels[column.row] != label
        scores, weights = column.data[is_other], self.weights[column.row[is_other]]
        order = np.argsort(-scores)
        reached = np.searchsorted(-scores[order], -thresholds, side="right")
        total = self.weights[self.labels != label].sum()
        return np.append(0, weights[order].cumsum())[reached] / (total or 1)

    @functools.cached_property
    def _alarm_scores(self) -> scipy.sparse.csc_array:
        """The scores by picture and class. The best class gets the label at any threshold."""
        scores = self.scores.copy()
        scores[:, 0] = np.inf
        rows = np.arange(len(scores)).repeat(scores.shape[1])
        shape = len(scores), max(self.classes.max(), self.labels.max()) + 1
        return scipy.sparse.csc_array((scores.ravel(), (rows, self.classes.ravel())), shape)


def _best_first(scores: np.ndarray, count: int) -> np.ndarray:
    best = np.argpartition(-scores, count - 1)[:count]
    return best[np.argsort(-scores[best], kind="stable")]


def _threshold_for(recall: float, curve: RecallCurve) -> float:
    """Returns the highest threshold that proves a recall, or else one that misses nothing."""
    enough = curve.thresholds[curve.proven >= recall]
    return float(enough[0] if len(enough) else curve.thresholds.min(initial=NEVER))
