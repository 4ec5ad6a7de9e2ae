"""Decides whether an export or the folders around it give the classes.

People sort pictures into class folders, and keep the annotation files that came with them.
"""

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
from bcn_keras.readers.questions import QuestionError, format_flag

# In class folders, at least this share of the pictures have their folder's commonest label.
MIN_FOLDER_PURITY = 0.9


def labels_of_pure_folders(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Returns each folder's commonest label, if several folders hold nearly one label each.

    Otherwise the result is empty. Folders that are named after a split, or after where or when
    their pictures were stored, never count as pure.

    Args:
        pairs: The path and label of each picture.
    """
    tallies = defaultdict[str, Counter[str]](Counter)
    for path, label in pairs:
        if label:
            tallies[os.path.basename(os.path.dirname(path))][label] += 1
    candidates = {
        folder: tally
        for folder, tally in tallies.items()
        if not (is_storage(folder) or split_of(folder))
    }
    agreeing = sum(max(tally.values()) for tally in candidates.values())
    total = sum(tally.total() for tally in tallies.values())
    if len(candidates) < 2 or agreeing < MIN_FOLDER_PURITY * total:
        return {}
    return {folder: tally.most_common(1)[0][0] for folder, tally in candidates.items()}


def unless_class_folders(location: Location, export: Export, label_field: str) -> list[Export]:
    """Returns the export in a list, or an empty list if the folders give the classes instead.

    Where either could give them, the export comes with a `label_error` that asks the user.

    Args:
        location: Where the export was found.
        export: The export.
        label_field: The field of its labels, which `--label_column` names to choose the export.
    """
    if not location.path.is_dir() or location.options.label_column:
        return [export]
    annotations = export.annotations
    pairs = {(annotation.path, annotation.label) for annotation in annotations if annotation.label}
    folder_labels = labels_of_pure_folders(pairs)
    # Numbered folders hold a specimen or a video each.
    if not folder_labels or all(re.search(r"\d{2}$", folder) for folder in folder_labels):
        return [export]
    _, depth_choices = likely_readings(location)
    if not depth_choices:
        return [export]

    classes = set(folder_labels.values())
    export_flag = format_flag("label_column", label_field)
    if any(annotation.box for annotation in annotations):
        if len(classes) in (1, len(folder_labels)):  # The boxes' labels add nothing to the folders.
            log.info(
                "The folders give the labels. %s reads them as %s.", export_flag, export.layout
            )
            return []
    elif all(header_key(Path(path).parent.name) == header_key(label) for path, label in pairs):
        return [export]
    problem = f"In {location.path}, the folders and {export.layout} could each give the classes."
    question = QuestionError(problem, {export_flag: classes, **depth_choices})
    return [export._replace(label_error=question)]
