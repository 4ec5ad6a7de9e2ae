"""The rule that turns a model's outputs into answers, and says how far each can be trusted.

`evidence` and `verdicts` run on NumPy and, given `keras.ops` as `xp`, inside the exports' graphs.
So a run's figures, `predict`, `serve` and every export go by one rule.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.special

from bcn_keras.common.batches import Arrays, stacked
from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.inference.calibration import require_finite
from bcn_keras.inference.hierarchy import NO_PARENT, Hierarchy
from bcn_keras.inference.novelty import Novelty
from bcn_keras.inference.recall import ClassScores, RecallLimit
from bcn_keras.inference.trade_off import NEVER, Thresholds, TradeOff

MAX_RANKS_WITHOUT_SORTING = 32


@dataclasses.dataclass(frozen=True)
class Prediction:
    """One picture's best classes with their calibrated probabilities, or why it has none.

    Attributes:
        unsure: Whether to check it by eye: its score is too low, it is novel, or it is of a group
            whose pictures disagree.
        novel: Whether it is unlike all the classes. `None` where the run cannot tell.
        parent: The nearest of the label's parents that has the precision asked for, if any does.
        box: What the model saw, as left, top, width and height. `()` for the whole picture.
        note: Why the picture may not have been read as the training pictures were, if so.
    """

    path: str
    labels: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    unsure: bool = True
    error: str | None = None
    novel: bool | None = None
    parent: str | None = None
    parent_score: float | None = None
    box: tuple[float, ...] = ()
    note: str | None = None

    @property
    def label(self) -> str | None:
        """The answer, or `None` if there is none. It is the best class, but for `min_recall`."""
        return self.labels[0] if self.labels else None

    @property
    def score(self) -> float | None:
        """That class's calibrated probability, or `None` if the picture has no answer."""
        return self.scores[0] if self.scores else None


class Evidence(NamedTuple):
    """A batch's logits and novelty flags, as NumPy arrays or as tensors.

    Attributes:
        logits: (pictures, classes), before calibration.
        novel: A mask of the pictures that are unlike all the classes.
        foreign: A mask of the novel pictures that are too unlike them even to get a parent.
    """

    logits: Any
    novel: Any
    foreign: Any

    @property
    def voting_logits(self) -> np.ndarray:
        """The logits of those pictures of one subject that have a say in its class.

        A novel picture, such as an empty frame, has no say unless all are novel.
        """
        return self.logits if self.novel.all() else self.logits[~self.novel]

    def take(self, rows: slice) -> "Evidence":
        """Returns the evidence on some of the pictures."""
        return Evidence._make(array[rows] for array in self)

    def pooled(self) -> "Evidence":
        """Combines several pictures of one subject into a batch of one.

        The logits are averaged and not summed, since the pictures of a burst share their mistakes.
        """
        is_novel = self.novel.mean() > 0.5
        is_foreign = self.novel.all() and self.foreign.any()
        mean_logits = self.voting_logits.mean(axis=0)
        return Evidence(mean_logits[None], np.array([is_novel]), np.array([is_foreign]))


class Answers(NamedTuple):
    """A model's answers for many pictures, as arrays with a row for each picture.

    Attributes:
        classes: The answer, and then the next best classes.
        scores: Their calibrated probabilities.
        unsure: Whether the answer should be checked by eye.
        novel: Whether the picture is unlike all the classes.
        parent_levels: Which of the best class's parents is named, where 0 is the nearest, or
            `NO_PARENT`.
        parent_scores: That parent's probability, or 0.
    """

    classes: np.ndarray
    scores: np.ndarray
    unsure: np.ndarray
    novel: np.ndarray
    parent_levels: np.ndarray
    parent_scores: np.ndarray

    @classmethod
    def concatenate(cls, batches: Iterable[Self]) -> Self:
        """Joins the answers of several batches, in order."""
        return cls._make(np.concatenate(parts) for parts in zip(*batches, strict=True))

    def take(self, rows: np.ndarray) -> "Answers":
        """Returns the answers at `rows`, which are indices or a mask."""
        return Answers._make(array[rows] for array in self)


@dataclasses.dataclass(frozen=True)
class Decision:
    """A run's decision rule: everything that it needs beside its model to answer.

    Attributes:
        novelty: The novelty detector, or `None` where the run cannot tell what is novel.
        trade_off: The held-out answers, or `None` where the run held no picture out.
        class_scores: The held-out scores of each class, if the run has kept them.
        recall_limits: The classes of `--min_recall`, which get the label from a lower score.
    """

    class_names: Sequence[str]
    temperature: float
    thresholds: Thresholds
    hierarchy: Hierarchy
    novelty: Novelty | None = None
    trade_off: TradeOff | None = None
    class_scores: ClassScores | None = None
    recall_limits: Sequence[RecallLimit] = ()

    def at_precision(self, precision: float | None) -> Self:
        """Returns a copy with the thresholds that `train --target_precision` would have fitted.

        A `precision` of `None` keeps the run's thresholds.
        """
        if precision is None:
            return self
        if not 0 <= precision <= 1:
            raise UserError(f"--target_precision={precision} must be from 0 to 1.")
        if self.trade_off:
            return dataclasses.replace(self, thresholds=self.trade_off.thresholds(precision))
        log.warning("This run kept no held-out answers, so scores below %g are unsure.", precision)
        return dataclasses.replace(self, thresholds=Thresholds(precision, precision, precision))

    def at_recall(self, wanted: Mapping[str, float]) -> Self:
        """Returns a copy with the limits that `train --min_recall` would have fitted."""
        if not wanted:
            return dataclasses.replace(self, recall_limits=())
        if not self.class_scores:
            raise UserError(
                "--min_recall needs held-out scores, and this run has kept none. Train it again, "
                "or give `predict` an audit as --audited."
            )
        limits = self.class_scores.limits(wanted, self.class_names)
        return dataclasses.replace(self, recall_limits=limits)

    def evidence(self, outputs: Arrays, xp: ModuleType = np) -> Evidence:
        """Tests a batch for novelty, given its outputs `logits`, `vector` and `contrast`."""
        logits = outputs["logits"]
        if not self.novelty:
            all_false = xp.zeros_like(logits[:, 0], dtype="bool")
            return Evidence(logits, novel=all_false, foreign=all_false)
        novel, foreign = self.novelty.flags(outputs["vector"], logits, outputs["contrast"], xp)
        return Evidence(logits, novel, foreign)

    def verdicts(
        self, evidence: Evidence, xp: ModuleType = np, peak_scores: np.ndarray | None = None
    ) -> Arrays:
        """Returns all the classes' `scores`, `unsure` and, where the run can tell, `novel`.

        Under `recall_limits` it returns the `label` too, as a class's number. That goes by any
        `peak_scores`, the highest in each subject's pictures, so one frame can raise the alarm.
        """
        logits = evidence.logits / self.temperature
        odds = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
        scores = odds / xp.sum(odds, axis=1, keepdims=True)
        is_low = xp.max(scores, axis=1) < self.thresholds.unsure_below
        verdicts = {"scores": scores, "unsure": xp.logical_or(is_low, evidence.novel)}
        if self.novelty:
            verdicts["novel"] = evidence.novel
        if self.recall_limits:
            peaks = scores if peak_scores is None else peak_scores
            label = _argmax(xp.where(peaks >= self._alarm_from(), 1 + peaks, scores), xp)
            is_overruled = xp.not_equal(label, _argmax(scores, xp))
            verdicts |= {"label": label, "unsure": xp.logical_or(verdicts["unsure"], is_overruled)}
        return verdicts

    def peak_scores(self, evidence: Evidence) -> np.ndarray:
        """Returns each class's highest score in the pictures of one subject."""
        return scipy.special.softmax(evidence.logits / self.temperature, axis=1).max(axis=0)

    def answers(
        self,
        evidence: Evidence,
        top_k: int,
        is_disputed: np.ndarray | bool = False,
        peak_scores: np.ndarray | None = None,
    ) -> Answers:
        """Ranks each picture's `top_k` classes, and chooses its parent.

        Args:
            evidence: A batch, in NumPy arrays.
            top_k: How many classes each answer has.
            is_disputed: A mask of the answers that are unsure, whatever their scores.
            peak_scores: As for `verdicts`.
        """
        ranking = require_finite(evidence.logits)
        verdicts = self.verdicts(evidence, peak_scores=peak_scores)
        scores = verdicts["scores"]
        unsure = verdicts["unsure"] | is_disputed
        parent_levels, parent_scores = self._choose_parents(scores, unsure, evidence)
        if self.recall_limits:
            ranking = ranking.copy()
            ranking[np.arange(len(ranking)), verdicts["label"]] = np.inf
            is_overruled = verdicts["label"] != scores.argmax(axis=1)
            parent_levels[is_overruled], parent_scores[is_overruled] = NO_PARENT, 0
        best = _best_classes(ranking, top_k)
        return Answers(
            classes=best,
            scores=np.take_along_axis(scores, best, axis=1),
            unsure=unsure,
            novel=evidence.novel,
            parent_levels=parent_levels,
            parent_scores=parent_scores,
        )

    def is_disputed(self, evidence: Evidence) -> bool:
        """Returns whether one subject's pictures disagree.

        They do if any one gives over half its probability to a class other than their joint answer.
        """
        logits = evidence.voting_logits
        scores = scipy.special.softmax(logits / self.temperature, axis=1)
        joint_answer = logits.mean(axis=0).argmax()
        return bool(np.delete(scores, joint_answer, axis=1).max() > 0.5)

    def predictions(self, subjects: Sequence[Sequence[Arrays]], top_k: int) -> list[Prediction]:
        """Makes a prediction with no path for each subject, from its one or more pictures' outputs.

        All the pictures go through the rule as one batch.
        """
        if not subjects:
            return []
        evidence = self.evidence(stacked([output for subject in subjects for output in subject]))
        is_disputed = np.zeros(len(subjects), bool)
        peak_scores = None
        if len(evidence.logits) > len(subjects):
            ends = np.cumsum([0, *map(len, subjects)])
            by_subject = [evidence.take(slice(*span)) for span in itertools.pairwise(ends)]
            is_disputed = np.array([self.is_disputed(subject) for subject in by_subject])
            if self.recall_limits:
                peak_scores = np.array([self.peak_scores(subject) for subject in by_subject])
            pooled = [subject.pooled() for subject in by_subject]
            evidence = Evidence._make(map(np.concatenate, zip(*pooled, strict=True)))
        answers = self.answers(evidence, top_k, is_disputed, peak_scores)
        columns = [array.tolist() for array in answers]
        return [
            Prediction(
                path="",
                labels=tuple(self.class_names[label] for label in classes),
                scores=tuple(scores),
                unsure=unsure,
                novel=novel if self.novelty else None,
                parent=self.hierarchy.parent(classes[0], level),
                parent_score=None if level == NO_PARENT else parent_score,
            )
            for classes, scores, unsure, novel, level, parent_score in zip(*columns, strict=True)
        ]

    def _alarm_from(self) -> np.ndarray:
        """Returns for each class the score from which it gets the label, or `NEVER`."""
        thresholds = np.full(len(self.class_names), NEVER, np.float32)
        for limit in self.recall_limits:
            thresholds[self.class_names.index(limit.name)] = limit.threshold
        return thresholds

    def _choose_parents(
        self, scores: np.ndarray, unsure: np.ndarray, evidence: Evidence
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the level and score of each picture's nearest parent that scores high enough."""
        if not self.hierarchy.names:
            return np.full(len(scores), NO_PARENT), np.zeros(len(scores))
        thresholds = np.select(
            [evidence.foreign, evidence.novel, unsure],
            [np.inf, self.thresholds.novel_parent_from, self.thresholds.parent_from],
            default=0.0,  # A sure answer's parent is right whenever the answer is.
        )
        parent_scores = self.hierarchy.scores(scores)
        is_enough = (parent_scores > 0) & (parent_scores >= thresholds[:, None])
        has_parent = is_enough.any(axis=1)
        nearest = is_enough.argmax(axis=1)
        of_nearest = parent_scores[np.arange(len(scores)), nearest]
        return np.where(has_parent, nearest, NO_PARENT), np.where(has_parent, of_nearest, 0.0)


def _argmax(scores: Any, xp: ModuleType) -> Any:
    """Returns each row's best class. Keras's own `argmax` has an operator that ONNX lacks."""
    classes = np.arange(scores.shape[1], dtype=np.int32)
    is_best = scores >= xp.max(scores, axis=1, keepdims=True)
    return xp.min(xp.where(is_best, classes, classes[-1:]), axis=1)


def _best_classes(logits: np.ndarray, top_k: int) -> np.ndarray:
    """Returns each picture's `top_k` classes from the best down. Of equals, the first wins."""
    if top_k > MAX_RANKS_WITHOUT_SORTING:
        return np.argsort(-logits, axis=1, kind="stable")[:, :top_k].copy()
    # Among thousands of classes, a few searches take far less time than one sort.
    remaining = logits.copy()
    ranks = []
    for _ in range(min(top_k, logits.shape[1])):
        ranks.append(remaining.argmax(axis=1))
        remaining[np.arange(len(logits)), ranks[-1]] = -np.inf
    return np.column_stack(ranks)
