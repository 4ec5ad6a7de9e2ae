"""Reads Label Studio's exports: the full JSON, and a taxonomy or regions in its CSV or JSON-MIN.

Without a taxonomy or regions, those two brief forms are read as plain tables.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from bcn_keras.common.console import log, some
from bcn_keras.readers.formats.export import (
    Annotation,
    Branch,
    Export,
    label_field_question,
    name_branches,
)
from bcn_keras.readers.formats.sheets import SheetRow, read_sheet, tables_at
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.text import parsing_as
from bcn_keras.readers.walk import is_picture_name

LAYOUT = "an export of Label Studio"
HOW_TO_MEND = "Export it again, and name its picture with --path_column."
CSV_COLUMNS = "annotation_id|annotator|lead_time"
# A result's value has its box, in per cent, and its labels under these keys.
BOX_KEYS = ("x", "y", "width", "height")
LABEL_KEYS = ("choices", "taxonomy", "labels", "rectanglelabels", "polygonlabels")

Task = dict[str, Any]  # A picture with its annotations, as the full JSON has it.


class FieldAnswer(NamedTuple):
    """A choice that somebody made in one of the form's fields, for a task or for a box in it."""

    task_index: int
    branch: Branch
    box: list[float]


def find(location: Location) -> list[Export]:
    """Returns the export in a file of Label Studio's, and none for another file or a folder."""
    if not location.path.is_file():
        return []
    with parsing_as(LAYOUT, location.path, HOW_TO_MEND, fault="a task is incomplete"):
        tasks = _read_tasks(location)
        return [_to_export(location, tasks)] if tasks else []


def _read_tasks(location: Location) -> list[Task]:
    """Returns the file's tasks in the full form, or none if it is no export that is read here."""
    rows = location.document if isinstance(location.document, list) else []
    if rows and isinstance(rows[0], dict) and isinstance(rows[0].get("data"), dict):
        return rows
    sheet = read_sheet(location.path, CSV_COLUMNS) if tables_at(location) else None
    if sheet:
        rows = [dict(row.items()) for row in sheet.rows]
    tasks = [_expand_brief_row(row) for row in rows if isinstance(row, dict)]
    return tasks if any(task["annotations"][0]["result"] for task in tasks) else []


def _expand_brief_row(row: dict[str, Any]) -> Task:
    """Converts a row of a brief form to a task of the full form.

    The brief forms have a field's values under its name, and the CSV has them as JSON.
    """
    results = []
    for name, cell in row.items():
        is_json = isinstance(cell, str) and cell.startswith('[{"')
        if is_json and any(key in cell for key in LABEL_KEYS):
            cell = json.loads(cell)
        if not isinstance(cell, list):
            continue
        for value in cell:
            if isinstance(value, dict) and value.keys() & LABEL_KEYS:
                results.append({"from_name": name, "value": value})
    return {"id": row.get("id"), "data": row, "annotations": [{"result": results}]}


def _to_export(location: Location, tasks: list[Task]) -> Export:
    """Labels the tasks' pictures by one field, or leaves a question if several could be meant."""
    answers = defaultdict(list)
    for task_index, task in enumerate(tasks):
        for field, answer in _read_answers(task_index, task):
            answers[field].append(answer)
    flagged = location.options.label_column
    candidates = [flagged] if flagged and flagged in answers else _likely_label_fields(answers)
    if len(candidates) == 1:
        [field] = candidates
        other_fields = [name for name in answers if name != field]
        if other_fields:
            log.info("The field %s gives the labels, and not %s.", field, some(other_fields))
        return Export(
            LAYOUT, location.path, _annotate(_read_pictures(tasks), field, answers[field])
        )

    question = None
    if candidates:
        values = {name: {answer.branch[-1] for answer in answers[name]} for name in candidates}
        question = label_field_question(location.path, values)
    return Export(LAYOUT, location.path, _read_pictures(tasks), label_error=question)


def _annotate(
    pictures: list[Annotation], field: str, answers: list[FieldAnswer]
) -> list[Annotation]:
    """Returns an annotation for each answer in a field, and then the pictures that have none."""
    names = name_branches([answer.branch for answer in answers])
    annotations = []
    for answer in answers:
        picture = pictures[answer.task_index]
        label = names[answer.branch]
        labelled = picture._replace(
            label=label,
            rows=(SheetRow.from_fields({field: label}), *picture.rows),
            lineage=answer.branch[:-1],
        )
        annotations.append(labelled.with_box(answer.box, "corner and size"))
    answered = {answer.task_index for answer in answers}
    return annotations + [picture for i, picture in enumerate(pictures) if i not in answered]


def _likely_label_fields(answers_by_field: dict[str, list[FieldAnswer]]) -> list[str]:
    """Returns the fields that could hold the labels.

    That leaves out a flag such as "blurry", which has one value or is set for few of the tasks.
    """
    varied = {
        field: answers
        for field, answers in answers_by_field.items()
        if len({answer.branch for answer in answers}) > 1
    }
    task_counts = {
        field: len({answer.task_index for answer in answers})
        for field, answers in (varied or answers_by_field).items()
    }
    return [field for field, count in task_counts.items() if 2 * count > max(task_counts.values())]


def _read_pictures(tasks: list[Task]) -> list[Annotation]:
    """Returns each task's picture, unlabelled: its `image`, or else the first cell to name one."""
    pictures = []
    for number, task in enumerate(tasks, start=1):
        row = SheetRow.from_fields(task["data"])
        # In a presigned URL, the signature follows the name.
        picture_cells = (cell for cell in row.cells if is_picture_name(cell.split("?X-")[0]))
        path = row.get("image") or next(picture_cells, "")
        pictures.append(Annotation(f"task {task.get('id') or number}", path, rows=(row,)))
    return pictures


def _read_answers(task_index: int, task: Task) -> Iterator[tuple[str, FieldAnswer]]:
    """Yields the answers to a task, each after the name of its field.

    A model's answers are under `predictions`, and are not read.
    """
    for annotation in task.get("annotations") or task.get("completions") or []:
        if annotation.get("was_cancelled"):
            continue
        results = annotation["result"]
        # The results of one region share its id, and only one of them need say where it is.
        region_boxes = {
            result["id"]: box
            for result in results
            if result.get("id") and (box := _read_box(result))
        }
        for result in results:
            box = _read_box(result) or region_boxes.get(result.get("id"), [])
            for branch in _chosen_branches(result.get("value", {})):
                yield result.get("from_name", ""), FieldAnswer(task_index, branch, box)


def _read_box(result: dict[str, Any]) -> list[float]:
    """Returns a result's rectangle or the one around its polygon, in fractions, if it has any."""
    value = result.get("value", {})
    points = value.get("points")
    if points:
        xs, ys = ([percent / 100 for percent in axis] for axis in zip(*points, strict=True))
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    if set(BOX_KEYS) <= value.keys():
        return [value[key] / 100 for key in BOX_KEYS]
    return []


def _chosen_branches(value: dict[str, Any]) -> list[Branch]:
    """Returns the choices in a result's value. A nested choice is a path, as a taxon is.

    Somebody may tick a choice's parent as well. The parent is then left out.
    """
    choices = (choice for key in LABEL_KEYS for choice in value.get(key, []))
    branches = [
        tuple(map(str, choice)) if isinstance(choice, list) else (str(choice),)
        for choice in choices
    ]
    parents = {branch[:depth] for branch in branches for depth in range(len(branch))}
    return [branch for branch in branches if branch[-1] and branch not in parents]
