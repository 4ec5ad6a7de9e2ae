"""Lays new data and corrections over a table of identified pictures.

A picture stays in the split that it first had, and only a correction overrules a correction.
"""

from collections import defaultdict
from collections.abc import Sequence

from bcn_keras.common.console import caveat, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import Record


def extended(old: Sequence[Record], new: Sequence[Record]) -> list[Record]:
    """Returns the `old` pictures as `new` updates them, followed by those that only `new` has."""
    records = _updated_by_data(old, new)
    _warn_of_changed_test_labels(old, records, "--data")
    # One that could never be read has no digest, and is known by its path.
    listed_again = {record._replace(digest="").key for record in new}
    kept = [record for record in records if record.digest or record.key not in listed_again]
    old_keys = {record.key for record in old}
    added = [record for record in new if not record.digest or record.key not in old_keys]
    return kept + added


def _updated_by_data(old: Sequence[Record], new: Sequence[Record]) -> list[Record]:
    """Updates each `old` record from its listing in `new`, and says which listings it overrules."""
    listings = defaultdict(list)
    for record in new:
        listings[record.key].append(record)
    records = []
    in_another_split = []
    overruled = []
    for record in old:
        if record.key in listings:
            listed = _closest_listing(record, listings[record.key])
            record = _relocated(record, listed)
            if listed.split != record.split:
                in_another_split.append(listed.path)
            elif record.labelled_by == "data":
                record = listed._replace(
                    path=record.path,
                    archive=record.archive,
                    seen_by=record.seen_by,
                    group=listed.group or record.group,
                )
            elif listed.label != record.label:
                overruled.append(listed.path)
        records.append(record)
    if in_another_split:
        caveat(
            f"{len(in_another_split):,} pictures of --data are the old run's own, in another split "
            "than it had them in (train, val or test). They keep their old split and label: "
            f"{some(in_another_split)}."
        )
    if overruled:
        log.info(
            "%d pictures keep the label or discard that they were given before, whatever --data "
            "says: %s. --corrections changes that.",
            len(overruled),
            some(overruled),
        )
    return records


def _closest_listing(record: Record, listings: list[Record]) -> Record:
    """Picks among a picture's copies one in the record's split, and then one with its label."""
    return max(listings, key=lambda copy: (copy.split == record.split, copy.label == record.label))


def corrected(old: Sequence[Record], decisions: Sequence[Record]) -> list[Record]:
    """Applies a review's `decisions` to the `old` pictures.

    A picture that `old` lacks joins the training split, be it only to stay discarded.

    Raises:
        UserError: If none of the decisions names a picture that can be found.
    """
    _check_pictures_were_found(decisions)
    decided = {decision.key: decision for decision in decisions if decision.digest}
    records = [
        _with_decision(record, decided[record.key]) if record.key in decided else record
        for record in old
    ]
    old_keys = {record.key for record in old}
    added = [
        decision._replace(is_picked=True)
        for key, decision in decided.items()
        if key not in old_keys
    ]
    _log_corrections(old, records, added)
    held_out = [
        decided[record.key].path
        for record in old
        if record.split != "train" and record.key in decided
    ]
    if held_out:
        caveat(
            f"{len(held_out):,} corrected pictures are val or test pictures, or copies of them, "
            f"and are not trained on: {some(held_out)}."
        )
    _warn_of_changed_test_labels(old, records, "--corrections")
    return records + added


def _check_pictures_were_found(decisions: Sequence[Record]) -> None:
    """Warns of the decisions whose picture is missing, and refuses if that is all of them."""
    lost = [decision.path for decision in decisions if not decision.digest]
    if not lost:
        return
    problem = f"{len(lost):,} of the corrections name no picture that is there: {some(lost)}."
    if len(lost) == len(decisions):
        raise UserError(f"{problem} Mend the paths, or give their folder as --image_root.")
    caveat(f"{problem} They are left out.")


def _log_corrections(
    before: Sequence[Record], after: Sequence[Record], added: Sequence[Record]
) -> None:
    changed = [new for old, new in zip(before, after, strict=True) if new.label != old.label]
    log.info(
        "The corrections add %d pictures, relabel %d and take out %d.",
        sum(1 for record in added if record.label),
        sum(1 for record in changed if record.label),
        sum(1 for record in changed if not record.label),
    )


def _with_decision(record: Record, decision: Record) -> Record:
    """Marks a record as reviewed. A new label drops the old class's description and lineage."""
    record = _relocated(record, decision)._replace(labelled_by="review")
    if decision.label == record.label:
        return record
    return record._replace(label=decision.label, description="", lineage=())


def _relocated(record: Record, found: Record) -> Record:
    """Points a record that cannot be read to where the same picture has been `found`."""
    if record.problem and not found.problem:
        return record._replace(path=found.path, archive=found.archive, problem="")
    return record


def _warn_of_changed_test_labels(
    before: Sequence[Record], after: Sequence[Record], flag: str
) -> None:
    changes = [
        f"{new.path} ({old.label or 'discarded'} to {new.label or 'discarded'})"
        for old, new in zip(before, after, strict=True)
        if old.split != "train" and new.label != old.label
    ]
    if changes:
        caveat(
            f"{flag} changes {len(changes):,} val or test labels, so the figures do not compare "
            f"with earlier ones: {some(changes)}."
        )
