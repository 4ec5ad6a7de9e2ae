"""Whether an export's pictures are grouped by their sites, or only by their events."""

import statistics
from collections import Counter, defaultdict

from bcn_keras.console import caveat, log
from bcn_keras.dataset.table import Record

FEWEST_SITES = 3  # With two, each fold would learn from one background.
ELSEWHERE = 0.2  # The share of a usual class's pictures that must lie outside its main site.


def grouped_by_site(records: list[Record]) -> list[Record]:
    """A model is used at new sites, so it is measured on whole ones wherever that can be done.

    The records come grouped by their events, and stay so otherwise.
    """
    sites = [dict(each.columns).get("site", "") for each in records]
    placed = [(site, x) for site, x in zip(sites, records, strict=True) if site and x.label]
    if not placed:
        return records
    count = len({site for site, _ in placed})
    if obstacle := _obstacle(placed, count):
        caveat(f"{obstacle}, so sites are not held out. At a new one the model may do worse.")
        return records
    log.info("Each of the %d sites is a group, and lies on one side of every fold.", count)
    return [x._replace(group=site or x.group) for site, x in zip(sites, records, strict=True)]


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
