"""Reads labels that were written before or after a run's classes were renamed.

A name can pass from one class to another, as `river` does when `river` becomes `canal` and `sea
lake` becomes `river`. What it means in a user's folder or file is then settled by evidence.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from bcn_keras.common.console import log
from bcn_keras.dataset.identity import table_with_current_digests, with_digests
from bcn_keras.dataset.names import speller
from bcn_keras.dataset.table import Dataset, Record


class Vocabulary:
    """A run's class names, and the renames that led to them.

    Attributes:
        class_names: The names that the classes have today.
        renames: One mapping from old names to new ones for each rename, from the oldest on.
        every_name: Today's names and all the earlier ones.
        spelt: Spells a label as `every_name` does (see `speller`).
    """

    def __init__(
        self, class_names: Collection[str], renames: Sequence[Mapping[str, str]] = ()
    ) -> None:
        self.class_names = set(class_names)
        self.renames = renames
        self.every_name = self.class_names.union(*renames)
        self.spelt = speller(self.every_name)

    def translation(self, labels: Iterable[str]) -> dict[str, str]:
        """Maps the labels of one file or folder to the classes that they mean today.

        If one of them has gone out of use, they all date from before that happened.
        """
        spellings = {label: self.spelt(label) for label in dict.fromkeys(labels) if label}
        retired = set(spellings.values()) - self.class_names
        last_uses = {name: step for step, renames in enumerate(self.renames) for name in renames}
        retirements = [last_uses[name] for name in retired if name in last_uses]
        first_step = min(retirements, default=len(self.renames))
        return {label: self._current_name(name, first_step) for label, name in spellings.items()}

    def translation_of_data(self, listed: Sequence[Record], table: Dataset) -> dict[str, str]:
        """Maps the labels of some pictures to the classes that they mean today.

        A label that has named several classes is settled by where the run's `table` has its
        pictures. If that shows nothing, `translation` decides.
        """
        translation = self.translation(record.label for record in listed)
        for label in translation:
            candidates = self._classes_ever_named(self.spelt(label))
            if len(candidates) <= 1:
                continue
            pictures = [record for record in listed if record.label == label and record.path]
            shown = _class_shown_by(with_digests(pictures), table, candidates)
            if shown:
                translation[label] = shown
            else:
                log.warning(
                    "The name %s has been that of several classes. Its new pictures are taken "
                    "for today's %s.",
                    label,
                    translation[label],
                )
        return translation

    def _current_name(self, name: str, first_step: int) -> str:
        """Returns today's name of the class that had `name` before rename number `first_step`."""
        for renames in self.renames[first_step:]:
            name = renames.get(name, name)
        return name

    def _classes_ever_named(self, name: str) -> set[str]:
        steps = range(len(self.renames) + 1)
        return {self._current_name(name, step) for step in steps} & self.class_names


def _class_shown_by(pictures: list[Record], table: Dataset, classes: set[str]) -> str | None:
    """Gives that of `classes` which most of the `pictures` are in, or which is mostly among them.

    A few known pictures among many new ones show nothing, since a person may have moved them there.
    """
    table = table_with_current_digests(table, pictures)
    keys = {picture.key for picture in pictures}
    stored = [record for record in table.records() if record.label in classes]
    sizes = Counter(record.label for record in stored)
    votes = Counter(record.label for record in stored if record.key in keys)
    if not votes:
        return None
    [(name, count)] = votes.most_common(1)
    return name if 2 * count > min(len(keys), sizes[name]) else None
