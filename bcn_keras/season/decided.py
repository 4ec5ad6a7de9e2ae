"""Matches a person's decisions, from `--corrections` or `--audited`, to a season's pictures."""

from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from bcn_keras.common.console import log
from bcn_keras.dataset.identity import with_current_digests
from bcn_keras.dataset.table import Record
from bcn_keras.readers.corrections import correction_files, read_corrections
from bcn_keras.runs.stored_run import StoredRun


def read_decisions(
    run: StoredRun,
    files: Sequence[Path],
    pictures: Iterable[Record],
    image_root: str | None,
    flag_name: str,
) -> list[Record]:
    """Reads a person's decisions, so that each has the same key as the picture that it is about.

    Args:
        run: The run whose class names the labels are spelt as.
        files: The files of labels. A later one overrules an earlier one.
        pictures: The pictures to match, with their digests.
        image_root: The value of `--image_root`.
        flag_name: `corrections` or `audited`. Only an audit keeps a label of "cannot tell".

    Returns:
        Every decision in the files, even those about other pictures. A discard's label is empty.
    """
    decisions = read_corrections(files, image_root, run.record.vocabulary(), flag_name)
    return with_current_digests(decisions, pictures)


def labels_for_keys(decisions: Iterable[Record], keys: Container[str]) -> dict[str, str]:
    """Returns the labels of the decisions that are about one of `keys`, by key."""
    return {decision.key: decision.label for decision in decisions if decision.key in keys}


def read_corrected_labels(
    run: StoredRun, flag: str | None, pictures: Sequence[Record], image_root: str | None
) -> dict[str, str]:
    """Returns the labels that `--corrections` gives to `pictures`, by key.

    Args:
        run: The run whose class names the labels are spelt as.
        flag: The value of `--corrections`, if it was given.
        pictures: The season's pictures, with their digests.
        image_root: The value of `--image_root`.
    """
    if not flag:
        return {}
    decisions = read_decisions(run, correction_files(flag), pictures, image_root, "corrections")
    labels = labels_for_keys(decisions, {picture.key for picture in pictures})
    unmatched = len(decisions) - len(labels)
    if unmatched:
        log.warning("%d of the corrections are of pictures that are not among --images.", unmatched)
    return labels
