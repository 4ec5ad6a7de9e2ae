"""Label Studio's full JSON export. Its CSV and JSON-MIN exports are tables like any other."""

from typing import Any

from bcn_keras.dataset.layouts.entries import Entry, to_records
from bcn_keras.dataset.layouts.layout import TABLE_FLAGS, Location, Reading
from bcn_keras.dataset.lists.text import parsing_as
from bcn_keras.dataset.table import Record
from bcn_keras.dataset.walk import is_picture_name

LAYOUT = "an export of Label Studio"


def read(location: Location) -> Reading | None:
    tasks = location.document
    first = tasks[0] if isinstance(tasks, list) and tasks else None
    if not (isinstance(first, dict) and isinstance(first.get("data"), dict)):
        return None
    mend = "Export it again, and name its picture with --path_column."
    with parsing_as(LAYOUT, location.path, mend, fault="a task is incomplete"):
        entries = [_entry(task, number, location) for number, task in enumerate(tasks, start=1)]
    return Reading(LAYOUT, to_records(location, entries), TABLE_FLAGS)


def _entry(task: dict[str, Any], number: int, location: Location) -> Entry:
    data, options = task["data"], location.options
    pictures = (key for key, value in data.items() if is_picture_name(str(value).split("?X-")[0]))
    key = options.path_column or ("image" if "image" in data else next(pictures, "image"))
    labels = {
        str(label)
        for annotation in task.get("annotations") or task.get("completions") or []
        if not annotation.get("was_cancelled")
        for result in annotation["result"]
        if options.label_column in (None, result.get("from_name"))
        for label in _choices(result.get("value", {}))
    }
    record = Record(
        data[key].strip(),
        split=str(data.get(options.split_column or "split") or ""),
        group=str(data.get(options.group_column or "group") or ""),
    )
    return Entry(f"task {task.get('id', number)}", sorted(labels), record)


def _choices(value: dict[str, Any]) -> list[str]:
    return [*value.get("choices", []), *(branch[-1] for branch in value.get("taxonomy", []))]
