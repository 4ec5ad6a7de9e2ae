"""The `check_data` command's job."""

from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf

from bcn_keras.audit import counts, likeness
from bcn_keras.audit.findings import KINDS, Finding, copies, similar_names, untrained_classes
from bcn_keras.audit.settings import AuditSettings
from bcn_keras.console import log, table
from bcn_keras.data.checking import sort_out
from bcn_keras.data.holdout import centred_directions
from bcn_keras.data.index import Index, Record
from bcn_keras.data.sources import read_index
from bcn_keras.errors import UserError
from bcn_keras.spreadsheets import require_replaceable, writing_rows
from bcn_keras.training.job import load_backbone
from bcn_keras.training.recipe import make_plan


def check_data(settings: AuditSettings) -> None:
    output = Path(settings.output).expanduser()
    findings_file = output if output.suffix.lower() == ".csv" else output / "findings.csv"
    counts_file = findings_file.with_name("counts.csv")
    require_replaceable(findings_file, Finding._fields)
    require_replaceable(counts_file, counts.HEADER)
    found: list[Finding] = []

    def on_conflict(record: Record, detail: str) -> None:
        found.append(Finding("listed_twice", *record[:3], detail=detail))

    listed = read_index(settings.source, on_conflict)
    index, unusable = sort_out(listed)
    found += (Finding.at("damaged", listed, row, detail=why) for row, why in unusable.items())
    found += (*copies(index), *similar_names(index), *untrained_classes(index))
    kinds = [kind for kind in KINDS if not kind.startswith(("near", "likely"))]
    if len(index) > 1 and settings.compare_pictures:
        vectors, kinds = _vectors(index, settings), list(KINDS)
        found += (*likeness.near_duplicates(index, vectors), *likeness.wrong_labels(index, vectors))

    with writing_rows(findings_file, Finding._fields) as write:
        for finding in sorted(found, key=lambda finding: kinds.index(finding.kind)):
            write(finding)
    if len(index):
        counts.write_counts(counts_file, index)
    tally = Counter(finding.kind for finding in found)
    rows = [("Finding", "Count"), *((KINDS[kind], f"{tally[kind]:,}") for kind in kinds)]
    log.info("%s\n%s\nWrote %s.", index.describe(), table(rows), findings_file)
    if unusable and settings.source.strict_pictures:
        raise UserError(f"{len(unusable):,} pictures cannot be read. {findings_file} names them.")


def _vectors(index: Index, settings: AuditSettings) -> np.ndarray:
    """As the automatic recipe would make them, so that `train` finds them in the cache."""
    named = {name: getattr(settings, name) for name in ("backbone", "weights", "image_size")}
    given = {name: value for name, value in named.items() if value is not None}
    on_gpu = bool(tf.config.list_physical_devices("GPU"))
    plan = make_plan(given | {"head_epochs": 0, "epochs": 0}, index, on_gpu, replicas=1)
    frozen = load_backbone(plan.settings, tf.distribute.get_strategy())
    return centred_directions(frozen.vectors(index))
