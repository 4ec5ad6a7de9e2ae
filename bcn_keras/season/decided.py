"""`--corrections` for a season: a person's labels, which go before the model's."""

from collections.abc import Sequence

from bcn_keras.common.console import log
from bcn_keras.dataset.identity import recognised
from bcn_keras.dataset.table import Record
from bcn_keras.readers.corrections import files_in, read_corrections
from bcn_keras.runs.stored_run import StoredRun


def decided_among(
    pictures: Sequence[Record], run: StoredRun, flag: str | None, image_root: str | None
) -> dict[str, str]:
    """Gives the labels that the files of `flag` have for identified pictures, by their keys."""
    if not flag:
        return {}
    decisions = read_corrections(files_in(flag), image_root, run.record.vocabulary())
    keys = {picture.key for picture in pictures}
    decided = {x.key: x.label for x in recognised(decisions, pictures) if x.key in keys}
    if others := len(decisions) - len(decided):
        log.warning("%d of the corrections are of pictures that are not among --images.", others)
    return decided
