"""Groups from the columns that name a picture's site, its subject or its sequence."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from bcn_keras.common.console import log
from bcn_keras.dataset.names import words_in
from bcn_keras.dataset.table import Record

FEWEST_SITES = 3  # With two, each fold would learn from one background.
ELSEWHERE = 0.2  # The share of a usual class's pictures that must lie outside its main site.
# Each from the broadest down.
SITES = (
    *("site", "location", "locality", "place", "hospital", "station", "deployment", "plot"),
    *("cameratrap", "camera", "cam"),
)
SUBJECTS = (
    *("patient", "participant", "subject", "individual", "specimen", "lesion"),
    *("sequence", "seq", "video", "clip", "event"),
)
FILLERS = re.compile("(id|uid|name|number|num|no|nr|code)$")


def heading_among(headings: Iterable[str], kinds: Iterable[str]) -> str | None:
    """Finds the heading, such as PatientID or site_name, that names the first of the `kinds`."""
    by_kind = {FILLERS.sub("", "".join(words_in(heading))): heading for heading in headings}
    return next((by_kind[kind] for kind in kinds if kind in by_kind), None)


def folder_among(folders: Iterable[str], kinds: Iterable[str]) -> str:
    """Finds the outermost folder, such as cam_01 or Station north, that is one of the `kinds`."""
    return next((name for name in folders if not {*kinds}.isdisjoint(words_in(name))), "")


def restates_class(pairs: Iterable[tuple[Hashable, str]]) -> bool:
    """Whether each class has a single value, given each picture's label and value."""
    distinct = set(pairs)
    return len(distinct) == len({label for label, _ in distinct})


def grouped_by_columns(records: list[Record]) -> list[Record]:
    """Groups a plain table's pictures as an export's are: by their sites, or else by subjects."""
    headings = dict.fromkeys(heading for record in records for heading, _ in record.columns)
    if column := heading_among(headings, SUBJECTS):
        records = _grouped_by_subject(records, column)
    if column := heading_among(headings, SITES):
        records = grouped_by_site(records, column)
    return records


def grouped_by_site(records: list[Record], column: str = "site") -> list[Record]:
    """A model is used at new sites, so it is measured on whole ones wherever that can be done.

    The records come grouped by their events, and stay so otherwise.
    """
    sites = [dict(each.columns).get(column, "") for each in records]
    placed = [(site, x) for site, x in zip(sites, records, strict=True) if site and x.label]
    if not placed:
        return records
    count = len({site for site, _ in placed})
    if obstacle := _obstacle(placed, count):
        log.info("%s, so sites are no groups.", obstacle)
        return records
    log.info(
        "Each of the %d sites in %r is a group, and lies on one side of every fold. "
        "--find_groups=false turns that off.",
        *(count, column),
    )
    return [x._replace(group=site or x.group) for site, x in zip(sites, records, strict=True)]


def _grouped_by_subject(records: list[Record], column: str) -> list[Record]:
    subjects = [dict(record.columns).get(column, "") for record in records]
    pairs = zip(records, subjects, strict=True)
    if restates_class((record.label, subject) for record, subject in pairs if subject):
        return records  # As a subject "bird" does.
    log.info(
        "Each value of %r is a group, and lies on one side of every fold. --find_groups=false "
        "turns that off.",
        column,
    )
    return [x._replace(group=name or x.group) for name, x in zip(subjects, records, strict=True)]


def _obstacle(placed: list[tuple[str, Record]], count: int) -> str:
    if count == 1:
        return "All the pictures are of one site"
    if len({(site, each.split) for site, each in placed}) > count:
        return "The splits share sites"
    events = Counter(group for group, _ in {(x.group, x.path) for _, x in placed if x.group})
    if count < FEWEST_SITES and max(events.values(), default=0) > 1:
        return f"There are only {count} sites"
    tallies = defaultdict[str, Counter[str]](Counter)
    for site, each in placed:
        if each.split == "train":
            tallies[each.label][site] += 1
    shares = [1 - max(own.values()) / own.total() for own in tallies.values()]
    is_confined = shares and statistics.median(shares) < ELSEWHERE
    return "Most classes were seen at one site" if is_confined else ""
