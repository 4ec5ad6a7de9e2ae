"""The `predict` command's job."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from bcn_keras.cache.stamps import stamp
from bcn_keras.console import log
from bcn_keras.dataset.table import Record
from bcn_keras.dataset.unlabelled import list_images, named_in
from bcn_keras.images.boxes import box_text
from bcn_keras.inference.options import PredictOptions
from bcn_keras.inference.run import StoredRun
from bcn_keras.outputs import require_replaceable
from bcn_keras.spreadsheets import FORMULA_STARTS, resuming_rows

VERDICTS = ("unsure", "error", "novel", "parent", "parent_score")


def predict(run: StoredRun, options: PredictOptions) -> None:
    """A stopped job goes on, for as long as its model and pictures are the same."""
    output = Path(options.output).expanduser()
    pictures = list_images(options.pictures, options.group_column)
    require_replaceable([output], named_in(options.pictures))
    top_k = min(options.top_k, len(run.class_names))
    precision = options.target_precision
    groups = _groups(pictures) if options.per_group else [[each] for each in pictures]
    has_boxes = any(each.box for each in pictures)
    extras = ["group", "pictures"] if options.per_group else ["box"] * has_boxes
    header = ["path", *ranked_columns(top_k), *VERDICTS, *extras]
    tally = Counter[str]()
    job = hashlib.sha256(repr((run.record, header, precision)).encode())
    for each in pictures:
        job.update(repr(each).encode() + stamp(each.path))
    is_here = output.parent.resolve() == Path.cwd()

    with resuming_rows(output, header, job.hexdigest()[:12]) as (write, done):
        if done:
            log.info("Going on after the %d rows that have their answers.", len(done))
        for unsure, error, novel, *_ in (row[header.index("unsure") :] for row in done):
            tally[_kind(unsure == "true", error, novel == "true")] += 1
        left = groups[len(done) :]
        for group, answer in zip(left, run.answers(left, top_k, precision), strict=True):
            cells = ranked_cells(answer.labels, answer.scores) or [None] * 2 * top_k
            about = {
                "group": _group_of(group[0]),
                "pictures": len(group),
                "box": box_text(answer.box),
            }
            verdicts = (getattr(answer, name) for name in VERDICTS)
            write([_listed(answer.path, is_here), *cells, *verdicts, *map(about.get, extras)])
            tally[_kind(answer.unsure, answer.error, answer.novel)] += 1
    log.info(
        "Wrote %s: %d sure answers, %d unsure%s, and %d rows with an error.",
        *(output, tally["sure"], tally["unsure"] + tally["novel"]),
        *(f" ({tally['novel']} of them novel)" * run.record.knows_novel, tally["error"]),
    )


def _groups(pictures: list[Record]) -> list[list[Record]]:
    """Where a list names groups, a picture that has none stands alone."""
    has_names = any(each.group for each in pictures)
    groups = defaultdict(list)
    for each in pictures:
        groups[each if has_names and not each.group else _group_of(each)].append(each)
    if len(groups) == 1 and not has_names:
        log.warning("All the pictures lie in one folder, so --per_group gives one answer.")
    return list(groups.values())


def _group_of(picture: Record) -> str:
    return picture.group or os.path.dirname(picture.path) or "."


def _listed(path: str, is_output_here: bool) -> str:
    """A list's paths count from its own folder, and must not look like formulas."""
    is_plain = is_output_here and not path.lstrip(" ").startswith(FORMULA_STARTS)
    return path if is_plain else os.path.abspath(path)


def _kind(unsure: bool, error: str | None, novel: bool | None) -> str:
    return "error" if error else "novel" if novel else "unsure" if unsure else "sure"


def ranked_columns(top_k: int) -> list[str]:
    suffixes = ["", *(f"_{place}" for place in range(2, top_k + 1))]
    return [f"{column}{suffix}" for suffix in suffixes for column in ("label", "score")]


def ranked_cells(labels: Iterable[str], scores: Iterable[float]) -> list[str | float]:
    """What stands under `ranked_columns`."""
    return [cell for pair in zip(labels, map(float, scores), strict=True) for cell in pair]
