"""From a model's outputs to answers, each with how far it can be trusted."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.special

from bcn_keras.console import log
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.pixels import UnreadableError
from bcn_keras.errors import UserError
from bcn_keras.features.engines import Outputs
from bcn_keras.metrics.hierarchy import NO_PARENT, Hierarchy
from bcn_keras.metrics.ranking import Ranking, rank
from bcn_keras.metrics.scores import TOP_K, Scored, Vocabulary
from bcn_keras.metrics.trade_off import Thresholds
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.trust import Trust


@dataclasses.dataclass(frozen=True)
class Prediction:
    """One picture's best classes with their calibrated probabilities, or why it has none.

    Attributes:
        unsure: Whether to check it by eye: its score is too low, or it is novel.
        novel: Whether it is unlike all the classes. `None` where the run cannot tell.
        parent: The nearest of the label's parents that has the precision asked for, if any does.
        box: What the model saw, as left, top, width and height. `()` for the whole picture.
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

    @property
    def label(self) -> str | None:
        return self.labels[0] if self.labels else None

    @property
    def score(self) -> float | None:
        return self.scores[0] if self.scores else None


class Evidence(NamedTuple):
    """One picture's logits, whether it is novel, and whether so much that it has no parent."""

    logits: np.ndarray
    novel: bool | None
    foreign: bool = False


def pooled(views: Sequence[Evidence]) -> Evidence:
    """Of several pictures of one subject. An empty frame among them has no say in the class.

    The logits are averaged and not summed, since the pictures of a burst share their mistakes.
    """
    familiar = [view.logits for view in views if not view.novel]
    logits = np.mean(familiar or [view.logits for view in views], axis=0)
    novel = None if views[0].novel is None else 2 * len(familiar) < len(views)
    return Evidence(logits, novel, not familiar and any(view.foreign for view in views))


@dataclasses.dataclass(frozen=True)
class Judge:
    record: RunRecord
    trust: Trust

    @functools.cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy(self.record.class_lineages or [()] * len(self.record.class_names))

    def at_precision(self, precision: float | None) -> Self:
        """With the thresholds that `train --target_precision` would have fitted."""
        if precision is None:
            return self
        if not 0 <= precision <= 1:
            raise UserError(f"--target_precision={precision} must be from 0 to 1.")
        if self.trust.trade_off:
            thresholds = self.trust.trade_off.thresholds(precision)
        else:
            thresholds = Thresholds(precision, precision, precision)
            log.warning(
                "This run kept no held-out answers, so scores below %g are unsure.", precision
            )
        return dataclasses.replace(
            self, record=dataclasses.replace(self.record, **thresholds._asdict())
        )

    def evidence(self, outputs: Outputs) -> Evidence:
        """Outputs from cached features have no `contrast`."""
        logits, contrast = outputs["logits"], outputs.get("contrast", np.inf)
        if not (novelty := self.trust.novelty):
            return Evidence(logits, None)
        [is_novel], [is_foreign] = novelty.flags(outputs["vector"][None], logits[None], contrast)
        return Evidence(logits, bool(is_novel), bool(is_foreign))

    def answer(
        self, name: str, views: Sequence[Outputs | UnreadableError], top_k: int
    ) -> Prediction:
        """For one picture, or for several of one subject."""
        seen = [self.evidence(view) for view in views if not isinstance(view, UnreadableError)]
        if not seen:
            return Prediction(name, error=str(views[0]))
        evidence = pooled(seen)
        [classes], [scores] = rank([evidence.logits[None]], self.record.temperature, top_k)
        level, parent_score = self._parent(evidence)
        return Prediction(
            name,
            labels=tuple(self.record.class_names[i] for i in classes),
            scores=tuple(scores.tolist()),
            unsure=bool(evidence.novel or scores[0] < self.record.unsure_below),
            novel=evidence.novel,
            parent=self.hierarchy.parent(classes[0], level),
            parent_score=parent_score,
        )

    def score(self, split: str, pictures: Dataset, evidence: Iterable[Evidence]) -> Scored:
        record, rankings, novel, levels = self.record, [], [], []
        for each in evidence:
            rankings.append(rank([each.logits[None]], record.temperature, TOP_K))
            novel.append(each.novel)
            levels.append(self._parent(each)[0])
        return Scored(
            split,
            pictures,
            Ranking(*map(np.concatenate, zip(*rankings, strict=True))),
            Vocabulary(
                record.class_names, np.array(record.class_counts), record.thresholds, self.hierarchy
            ),
            record.unsure_below,
            novel=np.array(novel) if self.trust.novelty else None,
            parent_levels=np.array(levels) if self.hierarchy.names else None,
        )

    def _parent(self, evidence: Evidence) -> tuple[int, float | None]:
        """Its level and score."""
        if evidence.foreign or not self.hierarchy.names:
            return NO_PARENT, None
        record = self.record
        probabilities = scipy.special.softmax(evidence.logits / record.temperature)
        # A sure answer's parent is right whenever the answer is.
        least = 0.0 if probabilities.max() >= record.unsure_below else record.parent_from
        least = record.novel_parent_from if evidence.novel else least
        for level, score in enumerate(self.hierarchy.scores(probabilities).tolist()):
            if score and score >= least:
                return level, score
        return NO_PARENT, None
