"""From a model's outputs to answers, each with how far it can be trusted.

`evidence` and `verdicts` run on NumPy and, given `keras.ops` as `xp`, inside the exports' graphs.
So a run's figures, `predict`, `serve` and every export go by one rule.
"""

import dataclasses
from collections.abc import Iterable, Sequence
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
from bcn_keras.inference.trade_off import Thresholds, TradeOff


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
        return self.labels[0] if self.labels else None

    @property
    def score(self) -> float | None:
        return self.scores[0] if self.scores else None


class Evidence(NamedTuple):
    """A batch's logits, which pictures are novel, and which so much that they have no parent."""

    logits: Any
    novel: Any
    foreign: Any

    @property
    def voters(self) -> np.ndarray:
        """The logits that have a say about one subject. An empty frame has none."""
        return self.logits if self.novel.all() else self.logits[~self.novel]

    def pooled(self) -> "Evidence":
        """A batch of one, from several pictures of one subject.

        The logits are averaged and not summed, since the pictures of a burst share their mistakes.
        """
        flags = self.novel.mean() > 0.5, self.novel.all() and self.foreign.any()
        return Evidence(self.voters.mean(axis=0)[None], *np.array(flags)[:, None])


class Answers(NamedTuple):
    """A row for each picture.

    Attributes:
        classes: The best few, from the first down.
        scores: Their calibrated probabilities.
        parent_levels: How far up the best class's parents the answer's lies, or `NO_PARENT`.
    """

    classes: np.ndarray
    scores: np.ndarray
    unsure: np.ndarray
    novel: np.ndarray
    parent_levels: np.ndarray
    parent_scores: np.ndarray

    @classmethod
    def joined(cls, batches: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def take(self, rows: np.ndarray) -> "Answers":
        return Answers(*(each[rows] for each in self))


@dataclasses.dataclass(frozen=True)
class Decision:
    """All that a run needs beside its model to answer.

    Attributes:
        novelty: `None` where the run cannot tell what is novel.
        trade_off: `None` where it held no picture out.
    """

    class_names: Sequence[str]
    temperature: float
    thresholds: Thresholds
    hierarchy: Hierarchy
    novelty: Novelty | None = None
    trade_off: TradeOff | None = None

    def at_precision(self, precision: float | None) -> Self:
        """With the thresholds that `train --target_precision` would have fitted."""
        if precision is None:
            return self
        if not 0 <= precision <= 1:
            raise UserError(f"--target_precision={precision} must be from 0 to 1.")
        if self.trade_off:
            return dataclasses.replace(self, thresholds=self.trade_off.thresholds(precision))
        log.warning("This run kept no held-out answers, so scores below %g are unsure.", precision)
        return dataclasses.replace(self, thresholds=Thresholds(precision, precision, precision))

    def evidence(self, outputs: Arrays, xp: ModuleType = np) -> Evidence:
        """From a batch's `logits`, `vector` and `contrast`."""
        logits = outputs["logits"]
        if not self.novelty:
            return Evidence(logits, *[xp.zeros_like(logits[:, 0], dtype="bool")] * 2)
        novel, foreign = self.novelty.flags(outputs["vector"], logits, outputs["contrast"], xp)
        return Evidence(logits, novel, foreign)

    def verdicts(self, evidence: Evidence, xp: ModuleType = np) -> Arrays:
        """Every class's `scores`, `unsure` and, where the run can tell, `novel`."""
        logits = evidence.logits / self.temperature
        odds = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
        scores = odds / xp.sum(odds, axis=1, keepdims=True)
        is_low = xp.max(scores, axis=1) < self.thresholds.unsure_below
        verdicts = {"scores": scores, "unsure": xp.logical_or(is_low, evidence.novel)}
        return verdicts | {"novel": evidence.novel} if self.novelty else verdicts

    def answers(self, evidence: Evidence, top_k: int, is_disputed: bool = False) -> Answers:
        best = np.argsort(-require_finite(evidence.logits), axis=1, kind="stable")[:, :top_k]
        verdicts = self.verdicts(evidence)
        scores, unsure = verdicts["scores"], verdicts["unsure"] | is_disputed
        parents = map(self._parent, scores, unsure, evidence.novel, evidence.foreign)
        levels, parent_scores = map(np.array, zip(*parents, strict=True))
        ranked = best.copy(), np.take_along_axis(scores, best, axis=1)  # A view would keep all.
        return Answers(*ranked, unsure, evidence.novel, levels, parent_scores)

    def is_disputed(self, evidence: Evidence) -> bool:
        """Whether a subject's picture gives a majority to another class than they all do."""
        scores = scipy.special.softmax(evidence.voters / self.temperature, axis=1)
        return bool(np.delete(scores, evidence.voters.mean(axis=0).argmax(), axis=1).max() > 0.5)

    def prediction(self, name: str, outputs: Sequence[Arrays], top_k: int) -> Prediction:
        """From the outputs for one picture, or for several of one subject."""
        evidence = self.evidence(stacked(outputs))
        is_disputed = len(outputs) > 1 and self.is_disputed(evidence)
        answer = self.answers(evidence.pooled(), top_k, is_disputed)
        classes, scores, unsure, novel, level, parent_score = (each[0].tolist() for each in answer)
        return Prediction(
            name,
            labels=tuple(self.class_names[i] for i in classes),
            scores=tuple(scores),
            unsure=unsure,
            novel=novel if self.novelty else None,
            parent=self.hierarchy.parent(classes[0], level),
            parent_score=None if level == NO_PARENT else parent_score,
        )

    def _parent(
        self, scores: np.ndarray, unsure: bool, novel: bool, foreign: bool
    ) -> tuple[int, float]:
        """Its level and score. A sure answer's parent is right whenever the answer is."""
        if self.hierarchy.names and not foreign:
            thresholds = self.thresholds
            least = thresholds.novel_parent_from if novel else thresholds.parent_from * unsure
            for level, score in enumerate(self.hierarchy.scores(scores).tolist()):
                if score and score >= least:
                    return level, score
        return NO_PARENT, 0.0
