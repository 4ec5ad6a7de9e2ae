"""Laying new data and corrections over a table of identified pictures.

A picture stays in the split that it first had, and only a correction overrules a correction.
"""

from collections import defaultdict
from collections.abc import Sequence

from bcn_keras.common.console import caveat, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import Record


def extended(old: Sequence[Record], new: Sequence[Record]) -> list[Record]:
    """The `old` pictures, wherever `new` has them now, and those of `new` that they lack."""
    listings = defaultdict(list)
    for each in new:
        listings[each.key].append(each)
    records, moved, overruled = [], [], []
    for own in old:
        if same := listings.get(own.key):
            listed = max(same, key=lambda x: (x.split == own.split, x.label == own.label))
            own = _at(own, listed)
            if listed.split != own.split:
                moved.append(listed.path)
            elif own.labelled_by == "data":
                kept = {name: getattr(own, name) for name in ("path", "archive", "seen_by")}
                own = listed._replace(**kept, group=listed.group or own.group)
            elif listed.label != own.label:
                overruled.append(listed.path)
        records.append(own)
    if moved:
        caveat(
            f"{len(moved):,} pictures of --data are the old run's own, in another split than it "
            f"had them in (train, val or test). They keep their old split and label: {some(moved)}."
        )
    if overruled:
        log.info(
            "%d pictures keep the label or discard that they were given before, whatever --data "
            "says: %s. --corrections changes that.",
            *(len(overruled), some(overruled)),
        )
    _tell_of_test_labels(old, records, "--data")
    known = {each.key for each in old}
    # One that could never be read has no digest, and is known by its path.
    listed_again = {each._replace(digest="").key for each in new}
    records = [each for each in records if each.digest or each.key not in listed_again]
    return records + [each for each in new if not each.digest or each.key not in known]


def corrected(old: Sequence[Record], decisions: Sequence[Record]) -> list[Record]:
    """A picture that `old` lacks joins the training split, be it only to stay discarded."""
    if lost := [each.path for each in decisions if not each.digest]:
        problem = f"{len(lost):,} of the corrections name no picture that is there: {some(lost)}."
        if len(lost) == len(decisions):
            raise UserError(f"{problem} Mend the paths, or give their folder as --image_root.")
        caveat(f"{problem} They are left out.")
    decided = {each.key: each for each in decisions if each.digest}
    records = [_decided(own, decided[own.key]) if own.key in decided else own for own in old]
    known = {each.key for each in old}
    added = [x._replace(is_picked=True) for key, x in decided.items() if key not in known]
    changed = [now for own, now in zip(old, records, strict=True) if now.label != own.label]
    log.info(
        "The corrections add %d pictures, relabel %d and take out %d.",
        sum(bool(each.label) for each in added),
        sum(bool(each.label) for each in changed),
        sum(not each.label for each in changed),
    )
    held = [decided[own.key].path for own in old if own.split != "train" and own.key in decided]
    if held:
        caveat(
            f"{len(held):,} corrected pictures are val or test pictures, or copies of them, and "
            f"are not trained on: {some(held)}."
        )
    _tell_of_test_labels(old, records, "--corrections")
    return records + added


def _decided(own: Record, decision: Record) -> Record:
    own = _at(own, decision)._replace(labelled_by="review")
    if decision.label == own.label:
        return own
    return own._replace(label=decision.label, description="", lineage=())


def _at(own: Record, same: Record) -> Record:
    """Where the same picture has turned up, if it is no longer in its place."""
    if own.problem and not same.problem:
        return own._replace(path=same.path, archive=same.archive, problem="")
    return own


def _tell_of_test_labels(before: Sequence[Record], after: Sequence[Record], flag: str) -> None:
    changes = [
        f"{now.path} ({own.label or 'discarded'} to {now.label or 'discarded'})"
        for own, now in zip(before, after, strict=True)
        if own.split != "train" and now.label != own.label
    ]
    if changes:
        caveat(
            f"{flag} changes {len(changes):,} val or test labels, so the figures do not compare "
            f"with earlier ones: {some(changes)}."
        )
