"""Label Studio's full JSON export. Its CSV and JSON-MIN exports are tables like any other."""

from typing import Any

from bcn_keras.data.sources.entries import Entry, to_records
from bcn_keras.data.sources.layout import TABLE_FLAGS, Reading, Request
from bcn_keras.data.sources.walk import is_picture_name
from bcn_keras.errors import UserError, first_line


def read(request: Request) -> Reading | None:
    tasks = request.document
    first = tasks[0] if isinstance(tasks, list) and tasks else None
    if not (isinstance(first, dict) and isinstance(first.get("data"), dict)):
        return None
    try:
        entries = [_entry(task, number, request) for number, task in enumerate(tasks, start=1)]
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{request.path} looks like an export of Label Studio, but a task is incomplete "
            f"({first_line(error)}). Export it again, and name its picture with --path_column."
        ) from None
    return Reading("an export of Label Studio", to_records(request, entries), TABLE_FLAGS)


def _entry(task: dict[str, Any], number: int, request: Request) -> Entry:
    data, settings = task["data"], request.settings
    pictures = (key for key, value in data.items() if is_picture_name(str(value).split("?X-")[0]))
    key = settings.path_column or ("image" if "image" in data else next(pictures, "image"))
    labels = {
        str(label)
        for annotation in task.get("annotations") or task.get("completions") or []
        if not annotation.get("was_cancelled")
        for result in annotation["result"]
        if settings.label_column in (None, result.get("from_name"))
        for label in _choices(result.get("value", {}))
    }
    return Entry(
        place=f"task {task.get('id', number)}",
        path=data[key].strip(),
        labels=sorted(labels),
        split=str(data.get(settings.split_column or "split") or ""),
        group=str(data.get(settings.group_column or "group") or ""),
    )


def _choices(value: dict[str, Any]) -> list[str]:
    return [*value.get("choices", []), *(branch[-1] for branch in value.get("taxonomy", []))]
