"""Label Studio's export: the full JSON, and a taxonomy or regions in its CSV or JSON-MIN.

Otherwise those two are tables like any other.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from bcn_keras.common.console import log, some
from bcn_keras.readers.formats.export import Annotation, Branch, Export, names_of, which_field
from bcn_keras.readers.formats.sheets import SheetRow, read_sheet, tables_at
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.text import parsing_as
from bcn_keras.readers.walk import is_picture_name

LAYOUT = "an export of Label Studio"
BRIEF = "annotation_id|annotator|lead_time"
BOX = ("x", "y", "width", "height")  # In per cent.
NAMES = ("choices", "taxonomy", "labels", "rectanglelabels", "polygonlabels")  # Of a result.

Task = dict[str, Any]


class Answer(NamedTuple):
    """What somebody chose in one of the form's fields, for a task or for a box in it."""

    task: int
    branch: Branch
    box: list[float]


def find(location: Location) -> list[Export]:
    if not location.path.is_file():
        return []
    mend = "Export it again, and name its picture with --path_column."
    with parsing_as(LAYOUT, location.path, mend, fault="a task is incomplete"):
        tasks = _tasks(location)
        return [_export(location, tasks)] if tasks else []


def _tasks(location: Location) -> list[Task]:
    rows = location.document if isinstance(location.document, list) else []
    if rows and isinstance(rows[0], dict) and isinstance(rows[0].get("data"), dict):
        return rows
    if tables_at(location) and (sheet := read_sheet(location.path, BRIEF)):
        rows = [dict(row.items()) for row in sheet.rows]
    tasks = [_in_full(row) for row in rows if isinstance(row, dict)]
    return tasks if any(task["annotations"][0]["result"] for task in tasks) else []


def _in_full(row: dict[str, Any]) -> Task:
    """The brief forms have a field's values under its name, and the CSV has them as JSON."""
    results = []
    for name, cell in row.items():
        if isinstance(cell, str) and cell.startswith('[{"') and any(x in cell for x in NAMES):
            cell = json.loads(cell)
        values = (x for x in cell if isinstance(x, dict)) if isinstance(cell, list) else ()
        results += [{"from_name": name, "value": x} for x in values if x.keys() & NAMES]
    return {"id": row.get("id"), "data": row, "annotations": [{"result": results}]}


def _export(location: Location, tasks: list[Task]) -> Export:
    fields = defaultdict(list)
    for number, task in enumerate(tasks):
        for field, answer in _answers(number, task):
            fields[field].append(answer)
    named = location.options.label_column
    likely = [named] if named and named in fields else _likely(fields)
    chosen = fields[likely[0]] if len(likely) == 1 else []
    if chosen and (others := [name for name in fields if name not in likely]):
        log.info("The field %s gives the labels, and not %s.", likely[0], some(others))
    pictures = [_picture(task, number) for number, task in enumerate(tasks, start=1)]
    names = names_of([each.branch for each in chosen])
    annotations = [
        picture._replace(
            label=names[branch],
            rows=(SheetRow.of({likely[0]: names[branch]}), *picture.rows),
            lineage=branch[:-1],
        ).with_box(box, "corner and size")
        for task, branch, box in chosen
        for picture in [pictures[task]]
    ]
    answered = {each.task for each in chosen}
    annotations += [each for task, each in enumerate(pictures) if task not in answered]
    values = {name: {each.branch[-1] for each in fields[name]} for name in likely}
    doubt = which_field(location.path, values) if len(likely) > 1 else None
    return Export(LAYOUT, location.path, annotations, doubt)


def _likely(fields: dict[str, list[Answer]]) -> list[str]:
    """A flag such as blurry has one value, or is set for few of the tasks."""
    varied = {k: own for k, own in fields.items() if len({x.branch for x in own}) > 1} or fields
    counts = {name: len({each.task for each in own}) for name, own in varied.items()}
    return [name for name, count in counts.items() if 2 * count > max(counts.values())]


def _picture(task: Task, number: int) -> Annotation:
    data = SheetRow.of(task["data"])
    pictures = (cell for cell in data.cells if is_picture_name(cell.split("?X-")[0]))
    return Annotation(
        f"task {task.get('id') or number}", data.get("image") or next(pictures, ""), rows=(data,)
    )


def _answers(number: int, task: Task) -> Iterator[tuple[str, Answer]]:
    """With their fields' names. A model's are under `predictions`, and are not read."""
    for annotation in task.get("annotations") or task.get("completions") or []:
        results = [] if annotation.get("was_cancelled") else annotation["result"]
        # The results of one region share its id, and only one of them need say where it is.
        regions = {x["id"]: box for x in results if x.get("id") and (box := _box(x))}
        for result in results:
            box = _box(result) or regions.get(result.get("id"), [])
            for branch in _branches(result.get("value", {})):
                yield result.get("from_name", ""), Answer(number, branch, box)


def _box(result: dict[str, Any]) -> list[float]:
    """A rectangle, or the one around a polygon."""
    value = result.get("value", {})
    if points := value.get("points"):
        across, down = ([each / 100 for each in axis] for axis in zip(*points, strict=True))
        return [min(across), min(down), max(across) - min(across), max(down) - min(down)]
    return [value[name] / 100 for name in BOX] if {*BOX} <= value.keys() else []


def _branches(value: dict[str, Any]) -> list[Branch]:
    """A nested choice is a path, as a taxon is. Somebody may tick its parent as well."""
    chosen = (each for name in NAMES for each in value.get(name, []))
    branches = [tuple(map(str, x)) if isinstance(x, list) else (str(x),) for x in chosen]
    parents = {each[:depth] for each in branches for depth in range(len(each))}
    return [each for each in branches if each[-1] and each not in parents]
