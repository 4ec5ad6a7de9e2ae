"""`--audited`: a person's labels for a random sample of a season.

Only a sample that is random, and that the model has not learnt from, speaks for the other pictures.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np

from bcn_keras.console import log
from bcn_keras.dataset.corrections import files_in, is_of_picks, read_corrections
from bcn_keras.dataset.identity import recognised, recognised_table
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.errors import UserError
from bcn_keras.inference.run import StoredRun
from bcn_keras.season.draws import read_draws
from bcn_keras.season.subjects import Subject, label_among, without_discards

BY_CHANCE = 1e-5  # How often each test refuses a sample that is random.
DRAW_ONE = "`review --audit=100` draws one."


@dataclasses.dataclass(frozen=True)
class Audit:
    """Labels by the pictures' keys. An empty one is a discard: a picture of no class.

    Attributes:
        flag: As the user gave it.
        labels: The sample's.
        settled: Those of the season's pictures that the run has trained on or discarded. The sample
            speaks for the rest.
        share: Of that rest, the part that is in the sample.
    """

    flag: str
    labels: dict[str, str]
    settled: dict[str, str]
    share: float

    @classmethod
    def read(cls, run: StoredRun, flag: str, season: Sequence[Record], root: str | None) -> Self:
        """`season` is identified, and `root` is `--image_root`."""
        files = files_in(flag)
        decisions = read_corrections(files, root, run.record.vocabulary(), "audited")
        decisions = recognised(decisions, season)
        if any(map(is_of_picks, files)):
            raise _not_random(flag, "the ordinary review has picked its pictures")
        keys = {each.key for each in season if not each.problem}
        labels = {each.key: each.label for each in decisions if each.key in keys}
        if not labels:
            raise UserError(f"--audited={flag} labels none of the pictures of --images. {DRAW_ONE}")
        if others := len(decisions) - len(labels):
            log.warning(
                "%d pictures of the audit are not among --images, and are left out.", others
            )

        table = recognised_table(run.dataset(root), season)
        settled = {key: label for key, label in settled_in(table).items() if key in keys}
        if labels.keys() <= settled.keys() or _overlap_too_much(labels, settled, len(keys)):
            raise UserError(
                f"--audited={flag} is no audit of this run, which has trained on "
                f"{len(labels.keys() & settled)} of its {len(labels)} pictures. Use the run from "
                f"before that, or another sample: {DRAW_ONE}"
            )
        labels = {key: label for key, label in labels.items() if key not in settled}
        rest = keys - settled.keys()
        for picks in read_draws(run.folder, "picks", season):
            if _overlap_too_much(labels, [x for x in picks if x in rest][: len(labels)], len(rest)):
                raise _not_random(flag, "the ordinary review has picked its pictures")
        places = [x.key in labels for x in season if x.key in rest]
        if _is_lopsided(np.arange(len(places)), np.array(places)):
            log.warning(
                "The audit's pictures lie in a few parts of --images. Unless it was drawn at "
                "random from all of them, its figures do not hold."
            )
        return cls(flag, labels, settled, len(labels) / len(rest))

    def without_discards(self, subjects: Sequence[Subject]) -> list[Subject]:
        """Takes the frames that the audit or the run has discarded out of their bursts."""
        return without_discards(subjects, self.labels | self.settled)

    def label_of(self, subject: Subject) -> str | None:
        return label_among(self.labels, subject)

    def is_settled(self, subject: Subject) -> bool:
        return label_among(self.settled, subject) is not None

    def weight_of(self, subject: Subject) -> float:
        """A long burst is likelier to have a picture in the sample, and so stands for fewer."""
        return 1 / (1 - (1 - self.share) ** max(sum(not x.problem for x in subject), 1))

    def require_typical(self, subjects: Sequence[Subject], scores: Sequence[float | None]) -> None:
        """Picks that no record betrays still stand out, as those that the model doubts."""
        rows = [
            (score, subject[0].key in self.labels)
            for subject, score in zip(subjects, scores, strict=True)
            if score is not None and not self.is_settled(subject)
        ]
        if rows and _is_lopsided(*map(np.array, zip(*rows, strict=True))):
            raise _not_random(self.flag, "the model's scores for it are unlike those for the rest")


def settled_in(table: Dataset) -> dict[str, str]:
    """The labels of a run's training pictures and discards."""
    is_decided = (table.labels >= 0) | (table.labelled_by == "review")
    return {x.key: x.label for x in table.take(is_decided & (table.splits == "train")).records()}


def _not_random(flag: str, why: str) -> UserError:
    return UserError(f"--audited={flag} is no random sample: {why}. {DRAW_ONE}")


def _overlap_too_much(sample: Collection[str], others: Collection[str], total: int) -> bool:
    from scipy.stats import hypergeom  # It takes half a second, and few jobs need it.

    shared = len({*sample}.intersection(others))
    return bool(hypergeom.sf(shared - 1, total, len(others), len(sample)) < BY_CHANCE)


def _is_lopsided(values: np.ndarray, is_sampled: np.ndarray) -> bool:
    """Kolmogorov's distance of the sample from all, against Dvoretzky-Kiefer-Wolfowitz's bound."""
    if not len(sample := np.sort(values[is_sampled])):
        return False
    every = np.sort(values)
    own, whole = (np.searchsorted(each, every, "right") / len(each) for each in (sample, every))
    return bool(np.abs(own - whole).max() ** 2 > np.log(2 / BY_CHANCE) / (2 * len(sample)))
