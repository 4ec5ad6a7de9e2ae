"""The `check_data` command's job."""

from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf

from bcn_keras.audit import counts, likeness
from bcn_keras.audit.findings import KINDS, Finding, copies, similar_names, untrained_classes
from bcn_keras.audit.flatness import flat_pictures
from bcn_keras.audit.outliers import outliers
from bcn_keras.console import log, some, table
from bcn_keras.data.checking import sort_out
from bcn_keras.data.dataset import Dataset, Record
from bcn_keras.data.directions import centred_directions
from bcn_keras.data.sources import read_dataset
from bcn_keras.errors import UserError
from bcn_keras.models.acceleration import has_bfloat16
from bcn_keras.outputs import claimed, replacing, require_replaceable
from bcn_keras.pipeline.building import Stores
from bcn_keras.pipeline.racing import race
from bcn_keras.pipeline.settings import AuditSettings
from bcn_keras.recipe.choices import Situation
from bcn_keras.recipe.plan import Plan
from bcn_keras.spreadsheets import writing_rows


def check_data(settings: AuditSettings) -> list[Finding]:
    """The findings, the gravest kind first. They are written only if there is an `output`."""
    output = Path(settings.output).expanduser()
    findings_file = output if output.suffix.lower() == ".csv" else output / "findings.csv"
    counts_file = findings_file.with_name("counts.csv")
    files = [findings_file, counts_file, counts_file.with_suffix(".png")]
    if settings.output:
        if findings_file == counts_file:
            raise UserError(f"--output={output} is the name of the class counts. Give another.")
        require_replaceable(files, [settings.dataset.data])
    found: list[Finding] = []

    def on_conflict(record: Record, detail: str) -> None:
        found.append(Finding("listed_twice", *record[:3], detail=detail))

    listed = sort_out(read_dataset(settings.dataset, on_conflict))
    dataset, unusable = listed.usable(), np.flatnonzero(~listed.is_usable).tolist()
    found += (Finding.at("damaged", listed, row, detail=listed.problems[row]) for row in unusable)
    found += (
        *copies(dataset),
        *similar_names(dataset),
        *untrained_classes(dataset),
        *flat_pictures(dataset),
    )
    kinds = [kind for kind in KINDS if not kind.startswith(("near", "likely", "outlier"))]
    if len(dataset) > 1 and settings.compare_pictures:
        vectors, kinds = _vectors(dataset, settings), list(KINDS)
        directions = centred_directions(vectors)
        found += likeness.near_duplicates(dataset, directions)
        found += likeness.wrong_labels(dataset, directions)
        explained = {each.path for each in found if each.kind in ("flat", "likely_wrong_label")}
        found += (each for each in outliers(dataset, vectors) if each.path not in explained)

    found.sort(key=lambda finding: kinds.index(finding.kind))
    tally = Counter(finding.kind for finding in found)
    rows = [("Finding", "Count"), *((KINDS[kind], f"{tally[kind]:,}") for kind in kinds)]
    log.info("%s", table(rows))
    if settings.output:
        with claimed(findings_file), replacing(*files):
            with writing_rows(findings_file, Finding._fields) as write:
                for finding in found:
                    write(finding)
            counts.write_counts(counts_file, dataset)
        log.info("Wrote %s.", findings_file)
    if unusable and settings.dataset.strict_pictures:
        paths = some([listed.paths[row] for row in unusable])
        raise UserError(f"{len(unusable):,} pictures cannot be read: {paths}.")
    return found


def _vectors(dataset: Dataset, settings: AuditSettings) -> np.ndarray:
    """The pass caches all that `train` will read, so that it need not be made again."""
    named = {
        name: getattr(settings, name) for name in ("recipe", "backbone", "weights", "image_size")
    }
    given = {name: value for name, value in named.items() if value is not None}
    on_gpu = bool(tf.config.list_physical_devices("GPU"))
    situation = Situation(on_gpu=on_gpu, has_bfloat16=has_bfloat16()).with_data(dataset)
    plan = Plan.make(given, situation)
    stores = Stores(tf.distribute.get_strategy())
    if np.count_nonzero(dataset.counts()) > 1:
        plan, _ = race(plan, stores, dataset.split("train"))
    return stores.open(plan).vectors(dataset)
