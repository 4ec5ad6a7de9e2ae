"""`--audited`: a person's labels for a random sample of a season.

Only a sample that is random, and that the model has not learnt from, speaks for the other pictures.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np

from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.identity import recognised, recognised_table, sort_out
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.readers.corrections import CANNOT_TELL, files_in, is_of_picks, read_corrections
from bcn_keras.runs.migrate import audit_order_of_format_3
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit_draws import (
    Draw,
    in_audit_order,
    path_mark,
    read_draws,
    settled_in,
    spent,
)
from bcn_keras.season.subjects import Subject, label_among, without_discards

BY_CHANCE = 1e-5  # How often each test refuses a sample that is random.
DRAW_ONE = "`review --audit=100` draws one."


@dataclasses.dataclass(frozen=True)
class Audit:
    """Labels by the pictures' keys. An empty one is a discard: a picture of no class.

    Attributes:
        flag: As the user gave it.
        labels: The sample's, with `CANNOT_TELL` where the person could not.
        settled: Those of the season's pictures that the run has trained on or discarded. The sample
            speaks for the rest.
        unlabelled: How many of that rest are not in the sample.
        is_drawn: Whether it is the start of the season's draw, and so is known to be random.
    """

    flag: str
    labels: dict[str, str]
    settled: dict[str, str]
    unlabelled: int
    is_drawn: bool

    @classmethod
    def read(cls, run: StoredRun, flag: str, season: Sequence[Record], root: str | None) -> Self:
        """Reads the files of `flag` for an identified `season`. `root` is `--image_root`.

        Raises:
            UserError: If they are no random sample of this season, or the run has trained on them.
        """
        files = files_in(flag)
        decisions = read_corrections(files, root, run.record.vocabulary(), "audited")
        decisions = recognised(decisions, season)
        if any(map(is_of_picks, files)):
            raise _not_random(flag, "the ordinary review has picked its pictures")
        keys = {picture.key for picture in season if not picture.problem}
        labels = {x.key: x.label for x in decisions if x.key in keys}
        if not {*labels.values()} - {CANNOT_TELL}:
            raise UserError(f"--audited={flag} labels none of the pictures of --images. {DRAW_ONE}")
        audits = read_draws(run.folder, "audit", season)
        _require_same_card(flag, decisions, audits)
        if others := len(decisions) - len(labels):
            log.warning(
                "%d pictures of the audit are not among --images, and are left out.", others
            )

        table = recognised_table(run.dataset(root), season)
        trained = settled_in(table)
        settled = {key: label for key, label in trained.items() if key in keys}
        used_up = spent(audits, trained)
        _require_untrained(flag, labels.keys(), settled.keys(), used_up, len(keys))
        labels = {key: label for key, label in labels.items() if key not in settled}
        order = in_audit_order(season, settled.keys() | used_up)
        rest = keys - settled.keys()
        is_drawn = _is_drawn(flag, labels.keys(), order, audits)
        if not is_drawn:
            picks = read_draws(run.folder, "picks", season)
            _require_random(flag, labels.keys(), [x.key for x in season if x.key in rest], picks)
        return cls(flag, labels, settled, len(rest) - len(labels), is_drawn)

    def without_discards(self, subjects: Sequence[Subject]) -> list[Subject]:
        """Takes the frames that the audit or the run has discarded out of their bursts."""
        return without_discards(subjects, self.labels | self.settled)

    def label_of(self, subject: Subject) -> str | None:
        """Gives the sample's label. It is `CANNOT_TELL` only if no frame has a better one."""
        own = {x.key: self.labels[x.key] for x in subject if x.key in self.labels}
        told = {key: label for key, label in own.items() if label != CANNOT_TELL}
        return label_among(told if any(told.values()) else own, subject)

    def is_settled(self, subject: Subject) -> bool:
        return label_among(self.settled, subject) is not None

    def weight_of(self, subject: Subject) -> float:
        """A long burst is likelier to have a picture in the sample, and so stands for fewer."""
        missed = self.unlabelled / (self.unlabelled + len(self.labels))
        return 1 / (1 - missed ** max(sum(not x.problem for x in subject), 1))

    def require_typical(self, subjects: Sequence[Subject], scores: Sequence[float | None]) -> None:
        """Picks that no record betrays still stand out, as those that the model doubts."""
        if self.is_drawn:
            return
        rows = [
            (score, subject[0].key in self.labels)
            for subject, score in zip(subjects, scores, strict=True)
            if score is not None and not self.is_settled(subject)
        ]
        if rows and _is_lopsided(*map(np.array, zip(*rows, strict=True))):
            raise _not_random(self.flag, "the model's scores for it are unlike those for the rest")


def _require_same_card(flag: str, decisions: Sequence[Record], audits: Sequence[Draw]) -> None:
    """A list with no digests goes by its paths, which the next card's photos may have taken."""
    keys_at: dict[str, set[str]] = {}
    for draw in audits:
        for mark, key in zip(draw.path_marks, draw.keys, strict=False):
            keys_at.setdefault(mark, set()).add(key)
    at_drawn_paths = [x for x in decisions if path_mark(x.path) in keys_at]
    replaced = [x.path for x in at_drawn_paths if x.key not in keys_at[path_mark(x.path)]]
    if 2 * len(replaced) > len(decisions):
        raise UserError(
            f"--audited={flag} is the audit of other photos, which had the same names: "
            f"{some(replaced, 3)}. This season needs its own: {DRAW_ONE}"
        )


def _require_untrained(
    flag: str, sample: Collection[str], settled: Collection[str], used_up: set[str], total: int
) -> None:
    trained = len({*sample}.intersection(settled))
    if trained == len(sample) or _overlap_too_much(sample, settled, total):
        problem = f"{trained} of its {len(sample)} pictures"
    elif 2 * len(used_up.intersection(sample)) > len(sample):
        problem = "some pictures of its draw"
    else:
        return
    raise UserError(
        f"--audited={flag} is no audit of this run, which has trained on {problem}. Use the run "
        f"from before that, or another sample: {DRAW_ONE}"
    )


def _is_drawn(
    flag: str, sample: Collection[str], order: list[Record], audits: Sequence[Draw]
) -> bool:
    """Whether the sample is the start of the season's draw, and not one of the user's own.

    Raises:
        UserError: If it is of that draw, but has gaps.
    """
    drawable = {*sample}.intersection(picture.key for picture in order)
    gaps = _gaps(drawable, order)
    if drawable and not (gaps and _gaps(drawable, audit_order_of_format_3(order))):
        return True
    remembered = {key for draw in audits for key in draw.keys}
    start = [picture.key for picture in order[: 2 * len(sample)]]
    if not (remembered.issuperset(sample) or _overlap_too_much(sample, start, len(order))):
        return False
    size = len(drawable) + len(gaps)
    new = [picture for picture in gaps if picture.key not in remembered]
    cause = (
        "They have joined the season since it was drawn, or were skipped"
        if new
        else "To skip the hard ones would flatter the model"
    )
    raise UserError(
        f"--audited={flag} lacks {len(gaps):,} of the first {size:,} pictures of this season's "
        f"draw: {some([picture.path for picture in gaps], 3)}. {cause}. To top it up, run `review "
        f"--audit={len(sample)} --audited={flag}` on these --images, which keeps your labels, and "
        "label the rest. Give ? to any that you cannot tell."
    )


def _gaps(sample: set[str], order: list[Record]) -> list[Record]:
    """Lists the readable pictures that come before the sample's last, and are not in it."""
    last = max((place for place, x in enumerate(order) if x.key in sample), default=0)
    gaps = [picture for picture in order[:last] if picture.key not in sample]
    if not 0 < len(gaps) <= len(sample):
        return gaps
    checked = sort_out(Dataset.from_records(gap._replace(label="any") for gap in gaps))
    readable = {*checked.usable().keys}
    return [gap for gap in gaps if gap.key in readable]


def _require_random(
    flag: str, sample: Collection[str], rest: list[str], picks: Sequence[Draw]
) -> None:
    """Tests a sample that the user has drawn. `rest` is what it speaks for, as it is listed."""
    rest = list(dict.fromkeys(rest))
    known = {*rest}
    for draw in picks:
        if _overlap_too_much(
            sample, [x for x in draw.keys if x in known][: len(sample)], len(rest)
        ):
            raise _not_random(flag, "the ordinary review has picked its pictures")
    if _is_lopsided(np.arange(len(rest)), np.array([key in sample for key in rest])):
        raise _not_random(flag, "its pictures lie in a few parts of --images")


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
