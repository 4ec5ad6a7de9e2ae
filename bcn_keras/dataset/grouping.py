"""Groups pictures by the columns or folders that name their site, subject or sequence."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from bcn_keras.common.console import log
from bcn_keras.dataset.names import words_in
from bcn_keras.dataset.table import Record

FEWEST_SITES = 3  # With two, each fold would learn from one background.
MIN_SHARE_OUTSIDE_MAIN_SITE = 0.2  # Of the median class's training pictures.
# The words that name a site or a subject. Each list runs from the broadest to the narrowest.
SITES = (
    *("site", "location", "locality", "place", "hospital", "station", "deployment", "plot"),
    *("cameratrap", "camera", "cam"),
)
SUBJECTS = (
    *("patient", "participant", "subject", "individual", "specimen", "lesion"),
    *("sequence", "seq", "video", "clip", "event"),
)
ID_SUFFIX = re.compile("(id|uid|name|number|num|no|nr|code)$")


def heading_among(headings: Iterable[str], kinds: Iterable[str]) -> str | None:
    """Finds the heading, such as PatientID or site_name, that names the first of the `kinds`."""
    by_kind = {ID_SUFFIX.sub("", "".join(words_in(heading))): heading for heading in headings}
    return next((by_kind[kind] for kind in kinds if kind in by_kind), None)


def folder_among(folders: Iterable[str], kinds: Iterable[str]) -> str:
    """Finds the outermost folder, such as cam_01 or Station north, that is one of the `kinds`."""
    return next((name for name in folders if not {*kinds}.isdisjoint(words_in(name))), "")


def restates_class(pairs: Iterable[tuple[Hashable, str]]) -> bool:
    """Returns whether each class has a single value, given each picture's (label, value)."""
    distinct = set(pairs)
    return len(distinct) == len({label for label, _ in distinct})


def grouped_by_columns(records: list[Record]) -> list[Record]:
    """Groups a plain table's pictures as an export's are: by their sites, or else by subjects."""
    headings = dict.fromkeys(heading for record in records for heading, _ in record.columns)
    subject_column = heading_among(headings, SUBJECTS)
    if subject_column:
        records = _grouped_by_subject(records, subject_column)
    site_column = heading_among(headings, SITES)
    if site_column:
        records = grouped_by_site(records, site_column)
    return records


def grouped_by_site(records: list[Record], column: str = "site") -> list[Record]:
    """Makes each site in `column` a group, if whole sites can be held out.

    A model is used at new sites, so it is measured on whole ones wherever that can be done. The
    records come grouped by their events, and stay so otherwise.
    """
    sites = _cells_in(records, column)
    labelled_at_site = [
        (site, record) for site, record in zip(sites, records, strict=True) if site and record.label
    ]
    if not labelled_at_site:
        return records
    site_count = len({site for site, _ in labelled_at_site})
    obstacle = _why_sites_cannot_be_groups(labelled_at_site, site_count)
    if obstacle:
        log.info("%s, so sites are no groups.", obstacle)
        return records
    log.info(
        "Each of the %d sites in %r is a group, and lies on one side of every fold. "
        "--find_groups=false turns that off.",
        site_count,
        column,
    )
    return _with_groups(records, sites)


def _grouped_by_subject(records: list[Record], column: str) -> list[Record]:
    """Makes each value of `column` a group, unless it only restates the class, as "bird" does."""
    subjects = _cells_in(records, column)
    pairs = zip(records, subjects, strict=True)
    if restates_class((record.label, subject) for record, subject in pairs if subject):
        return records
    log.info(
        "Each value of %r is a group, and lies on one side of every fold. --find_groups=false "
        "turns that off.",
        column,
    )
    return _with_groups(records, subjects)


def _cells_in(records: list[Record], column: str) -> list[str]:
    return [dict(record.columns).get(column, "") for record in records]


def _with_groups(records: list[Record], groups: list[str]) -> list[Record]:
    """Gives each record its new group. Where that is empty, the record keeps its old one."""
    return [
        record._replace(group=group or record.group)
        for record, group in zip(records, groups, strict=True)
    ]


def _why_sites_cannot_be_groups(labelled_at_site: list[tuple[str, Record]], site_count: int) -> str:
    """Returns the reason against holding out whole sites, or "" if there is none."""
    if site_count == 1:
        return "All the pictures are of one site"
    if len({(site, record.split) for site, record in labelled_at_site}) > site_count:
        return "The splits share sites"
    photos = {(record.group, record.path) for _, record in labelled_at_site if record.group}
    photos_per_event = Counter(event for event, _ in photos)
    if site_count < FEWEST_SITES and max(photos_per_event.values(), default=0) > 1:
        return f"There are only {site_count} sites"
    if _classes_are_confined_to_one_site(labelled_at_site):
        return "Most classes were seen at one site"
    return ""


def _classes_are_confined_to_one_site(labelled_at_site: list[tuple[str, Record]]) -> bool:
    """Returns whether the median class has few training pictures outside its main site."""
    sites_by_class = defaultdict[str, Counter[str]](Counter)
    for site, record in labelled_at_site:
        if record.split == "train":
            sites_by_class[record.label][site] += 1
    if not sites_by_class:
        return False
    shares = [1 - max(sites.values()) / sites.total() for sites in sites_by_class.values()]
    return statistics.median(shares) < MIN_SHARE_OUTSIDE_MAIN_SITE
