"""Reads and checks `--audited`: a person's labels for a random sample of a season.

Only a sample that is random, and that the model has not learnt from, speaks for the other pictures.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np

from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.identity import inspect_pictures, table_with_current_digests
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.readers.corrections import CANNOT_TELL, correction_files, is_from_ordinary_review
from bcn_keras.runs.migrate import audit_order_of_format_3
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit_draws import (
    Draw,
    in_audit_order,
    keys_of_spent_audits,
    path_mark,
    read_draws,
    settled_labels,
)
from bcn_keras.season.decided import labels_for_keys, read_decisions
from bcn_keras.season.subjects import Subject, majority_label, without_discards

SIGNIFICANCE_LEVEL = 1e-5  # How often each test refuses a sample that is in fact random.
HOW_TO_DRAW_AUDIT = "`review --audit=100` draws one."


@dataclasses.dataclass(frozen=True)
class Audit:
    """A person's labels for a random sample of a season.

    Labels are held by the pictures' keys. An empty label is a discard: a picture of no class.

    Attributes:
        flag: The value of `--audited`, for messages.
        labels: The sample's labels, with `CANNOT_TELL` where the person could not tell.
        settled: The labels of the season's pictures that the run has trained on or discarded. The
            sample speaks only for the other pictures.
        num_unlabelled: How many of those other pictures are not in the sample.
        is_drawn: Whether the sample is the start of the season's draw, and so is known to be
            random.
    """

    flag: str
    labels: dict[str, str]
    settled: dict[str, str]
    num_unlabelled: int
    is_drawn: bool

    @classmethod
    def read(
        cls, run: StoredRun, flag: str, season: Sequence[Record], image_root: str | None
    ) -> Self:
        """Reads an audit's files, and checks that they can speak for the season.

        Args:
            run: The run that is audited.
            flag: The value of `--audited`.
            season: The season's pictures, with their digests.
            image_root: The value of `--image_root`.

        Raises:
            UserError: If they are no random sample of this season, or the run has trained on them.
        """
        files = correction_files(flag)
        decisions = read_decisions(run, files, season, image_root, "audited")
        if any(is_from_ordinary_review(file) for file in files):
            raise _not_random_error(flag, "the ordinary review has picked its pictures")
        season_keys = {picture.key for picture in season if not picture.problem}
        labels = labels_for_keys(decisions, season_keys)
        if all(label == CANNOT_TELL for label in labels.values()):
            raise UserError(
                f"--audited={flag} labels none of the pictures of --images. {HOW_TO_DRAW_AUDIT}"
            )
        audit_draws = read_draws(run.notes_folder, "audit", season)
        _require_same_photos(flag, decisions, audit_draws)
        unmatched = len(decisions) - len(labels)
        if unmatched:
            log.warning(
                "%d pictures of the audit are not among --images, and are left out.", unmatched
            )

        # The sample speaks only for the pictures that the run has not learnt from.
        settled_in_run = settled_labels(table_with_current_digests(run.dataset(image_root), season))
        settled = {key: label for key, label in settled_in_run.items() if key in season_keys}
        spent_keys = keys_of_spent_audits(audit_draws, settled_in_run)
        _require_untrained(flag, labels.keys(), settled.keys(), spent_keys, len(season_keys))
        labels = {key: label for key, label in labels.items() if key not in settled}
        unsettled_keys = season_keys - settled.keys()

        # A sample that `review` has not drawn has to pass tests of randomness.
        audit_order = in_audit_order(season, settled.keys() | spent_keys)
        is_drawn = _is_start_of_draw(flag, labels.keys(), audit_order, audit_draws)
        if not is_drawn:
            population = [picture.key for picture in season if picture.key in unsettled_keys]
            picks = read_draws(run.notes_folder, "picks", season)
            _require_random(flag, labels.keys(), population, picks)
        return cls(
            flag=flag,
            labels=labels,
            settled=settled,
            num_unlabelled=len(unsettled_keys) - len(labels),
            is_drawn=is_drawn,
        )

    def without_discards(self, subjects: Sequence[Subject]) -> list[Subject]:
        """Takes the frames that the audit or the run has discarded out of their bursts."""
        return without_discards(subjects, self.labels | self.settled)

    def label_of(self, subject: Subject) -> str | None:
        """Returns the sample's label for a subject, or `None` if it has none.

        The label is `CANNOT_TELL` only if the person has named a class for none of the frames.
        """
        keys = [picture.key for picture in subject]
        labels = {key: self.labels[key] for key in keys if key in self.labels}
        definite_labels = {key: label for key, label in labels.items() if label != CANNOT_TELL}
        if any(definite_labels.values()):
            return majority_label(definite_labels, subject)
        return majority_label(labels, subject)

    def is_settled(self, subject: Subject) -> bool:
        """Returns whether the run has trained on any of a subject's frames, or discarded all."""
        return majority_label(self.settled, subject) is not None

    def weight_of(self, subject: Subject) -> float:
        """Returns how many subjects a sampled one stands for: one over its chance of being drawn.

        A long burst is likelier to have a picture in the sample, and so stands for fewer.
        """
        chance_to_miss_frame = self.num_unlabelled / (self.num_unlabelled + len(self.labels))
        num_frames = max(sum(not picture.problem for picture in subject), 1)
        return 1 / (1 - chance_to_miss_frame**num_frames)

    def require_typical_scores(
        self, subjects: Sequence[Subject], scores: Sequence[float | None]
    ) -> None:
        """Checks that the model scores a user's own sample as it scores the whole season.

        This catches picked pictures that the run has no record of, since the model doubts them.

        Args:
            subjects: All the season's subjects.
            scores: The model's best score for each, or `None` where it has no answer.

        Raises:
            UserError: If the sample's scores differ from the season's beyond chance.
        """
        if self.is_drawn:
            return
        unsettled_scores, is_sampled = [], []
        for subject, score in zip(subjects, scores, strict=True):
            if score is not None and not self.is_settled(subject):
                unsettled_scores.append(score)
                is_sampled.append(subject[0].key in self.labels)
        if unsettled_scores and _is_atypical(np.array(unsettled_scores), np.array(is_sampled)):
            raise _not_random_error(
                self.flag, "the model's scores for it are unlike those for the rest"
            )


def _require_same_photos(
    flag: str, decisions: Sequence[Record], audit_draws: Sequence[Draw]
) -> None:
    """Refuses an audit if most of its paths led to other photos when it was drawn.

    A list with no digests goes by its paths, which the next memory card's photos may have taken.
    """
    keys_drawn_at: dict[str, set[str]] = {}
    for draw in audit_draws:
        for mark, key in zip(draw.path_marks, draw.keys, strict=False):
            keys_drawn_at.setdefault(mark, set()).add(key)
    replaced_paths = []
    for decision in decisions:
        drawn_keys = keys_drawn_at.get(path_mark(decision.path))
        if drawn_keys and decision.key not in drawn_keys:
            replaced_paths.append(decision.path)
    if 2 * len(replaced_paths) > len(decisions):
        raise UserError(
            f"--audited={flag} is the audit of other photos, which had the same names: "
            f"{some(replaced_paths, 3)}. This season needs its own: {HOW_TO_DRAW_AUDIT}"
        )


def _require_untrained(
    flag: str,
    sample: Collection[str],
    settled: Collection[str],
    spent_keys: set[str],
    season_size: int,
) -> None:
    """Refuses a sample that the run has trained on beyond chance, or that is of a spent audit."""
    num_trained = len(set(sample).intersection(settled))
    if num_trained == len(sample) or _overlaps_beyond_chance(sample, settled, season_size):
        trained_on = f"{num_trained} of its {len(sample)} pictures"
    elif 2 * len(spent_keys.intersection(sample)) > len(sample):
        trained_on = "some pictures of its draw"
    else:
        return
    raise UserError(
        f"--audited={flag} is no audit of this run, which has trained on {trained_on}. Use the run "
        f"from before that, or another sample: {HOW_TO_DRAW_AUDIT}"
    )


def _is_start_of_draw(
    flag: str, sample: Collection[str], audit_order: list[Record], audit_draws: Sequence[Draw]
) -> bool:
    """Returns whether the sample is the start of the season's draw, and not the user's own.

    Raises:
        UserError: If the sample comes from that draw, but skips some of its pictures.
    """
    drawable = set(sample).intersection(picture.key for picture in audit_order)
    skipped = _skipped_pictures(drawable, audit_order)
    if drawable:
        if not skipped:
            return True
        # Runs of format 3 drew their audits in another order.
        if not _skipped_pictures(drawable, audit_order_of_format_3(audit_order)):
            return True

    remembered_keys = {key for draw in audit_draws for key in draw.keys}
    first_keys = [picture.key for picture in audit_order[: 2 * len(sample)]]
    is_remembered = remembered_keys.issuperset(sample)
    if not is_remembered and not _overlaps_beyond_chance(sample, first_keys, len(audit_order)):
        return False

    if all(picture.key in remembered_keys for picture in skipped):
        cause = "To skip the hard ones would flatter the model"
    else:
        cause = "They have joined the season since it was drawn, or were skipped"
    full_size = len(drawable) + len(skipped)
    examples = some([picture.path for picture in skipped], 3)
    raise UserError(
        f"--audited={flag} lacks {len(skipped):,} of the first {full_size:,} pictures of this "
        f"season's draw: {examples}. {cause}. To top it up, run `review --audit={len(sample)} "
        f"--audited={flag}` on these --images, which keeps your labels, and label the rest. Give "
        "? to any that you cannot tell."
    )


def _skipped_pictures(sample: set[str], order: list[Record]) -> list[Record]:
    """Lists the pictures that come before the sample's last in `order`, and are not in the sample.

    Unreadable pictures are left out, since nobody could label them. To know those it must decode
    each, so it does not look where more were skipped than the sample holds.
    """
    last = max((place for place, picture in enumerate(order) if picture.key in sample), default=0)
    skipped = [picture for picture in order[:last] if picture.key not in sample]
    if not skipped or len(skipped) > len(sample):
        return skipped
    # Only labelled pictures are decoded, so each gets a stand-in label.
    checked = inspect_pictures(
        Dataset.from_records(picture._replace(label="any") for picture in skipped)
    )
    readable_keys = set(checked.usable().keys)
    return [picture for picture in skipped if picture.key in readable_keys]


def _require_random(
    flag: str, sample: Collection[str], population: list[str], picks: Sequence[Draw]
) -> None:
    """Refuses a user's own sample if a review has picked it, or if it lies in a few places.

    Args:
        flag: The value of `--audited`.
        sample: The keys of the sample.
        population: The keys of the pictures that it speaks for, in the order of `--images`.
        picks: What the run's ordinary reviews have shown.
    """
    population = list(dict.fromkeys(population))
    population_keys = set(population)
    for draw in picks:
        picked_keys = [key for key in draw.keys if key in population_keys]
        if _overlaps_beyond_chance(sample, picked_keys[: len(sample)], len(population)):
            raise _not_random_error(flag, "the ordinary review has picked its pictures")
    positions = np.arange(len(population))
    is_sampled = np.array([key in sample for key in population])
    if _is_atypical(positions, is_sampled):
        raise _not_random_error(flag, "its pictures lie in a few parts of --images")


def _not_random_error(flag: str, reason: str) -> UserError:
    return UserError(f"--audited={flag} is no random sample: {reason}. {HOW_TO_DRAW_AUDIT}")


def _overlaps_beyond_chance(
    sample: Collection[str], others: Collection[str], population_size: int
) -> bool:
    """Returns whether the sample holds more of `others` than a random one plausibly would."""
    from scipy.stats import hypergeom  # The import takes half a second, and few jobs need it.

    num_shared = len(set(sample).intersection(others))
    p_value = hypergeom.sf(num_shared - 1, population_size, len(others), len(sample))
    return bool(p_value < SIGNIFICANCE_LEVEL)


def _is_atypical(values: np.ndarray, is_sampled: np.ndarray) -> bool:
    """Returns whether the sampled values are distributed unlike all the values, beyond chance.

    It holds their Kolmogorov distance against the Dvoretzky-Kiefer-Wolfowitz bound.
    """
    sample = np.sort(values[is_sampled])
    if len(sample) == 0:
        return False
    population = np.sort(values)
    sample_cdf = np.searchsorted(sample, population, "right") / len(sample)
    population_cdf = np.searchsorted(population, population, "right") / len(population)
    distance = np.abs(sample_cdf - population_cdf).max()
    return bool(distance**2 > np.log(2 / SIGNIFICANCE_LEVEL) / (2 * len(sample)))
