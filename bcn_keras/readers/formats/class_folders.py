"""People sort pictures into class folders, and keep the files that came with them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from bcn_keras.common.console import log
from bcn_keras.dataset.names import is_storage, split_of
from bcn_keras.readers.formats.export import Export
from bcn_keras.readers.layouts.folders import likely_readings
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.tabular import header_key
from bcn_keras.readers.questions import QuestionError, flag

PURE = 0.9  # The share of pictures that have their folder's commonest label, in class folders.


def pure_folders(labels: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Takes (path, label) pairs. If there are several folders with one label each, those labels."""
    tallies = defaultdict[str, Counter[str]](Counter)
    for path, label in labels:
        if label:
            tallies[os.path.basename(os.path.dirname(path))][label] += 1
    named = {x: own for x, own in tallies.items() if not (is_storage(x) or split_of(x))}
    pure = sum(max(own.values()) for own in named.values())
    if len(named) < 2 or pure < PURE * sum(own.total() for own in tallies.values()):
        return {}
    return {name: own.most_common(1)[0][0] for name, own in named.items()}


def unless_class_folders(location: Location, export: Export, field: str) -> list[Export]:
    """Nothing where the folders are the classes. `field` is that of the export's labels."""
    if not location.path.is_dir() or location.options.label_column:
        return [export]
    pairs = {(each.path, each.label) for each in export.annotations if each.label}
    folders = pure_folders(pairs)
    classes, choice = set(folders.values()), flag("label_column", field)
    is_numbered = all(re.search(r"\d{2}$", name) for name in folders)  # By specimen or video.
    if is_numbered or not (depths := likely_readings(location)[1]):
        return [export]
    if not any(each.box for each in export.annotations):
        if all(header_key(Path(path).parent.name) == header_key(label) for path, label in pairs):
            return [export]
    elif len(classes) in (1, len(folders)):
        log.info("The folders give the labels. %s reads them as %s.", choice, export.layout)
        return []
    problem = f"In {location.path}, the folders and {export.layout} could each give the classes."
    return [export._replace(doubt=QuestionError(problem, {choice: classes, **depths}))]
