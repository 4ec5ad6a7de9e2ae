import csv
import json

import pytest

from bcn_keras.common.errors import UserError
from tests.readers.exports import boxes, labels, records
from tests.readers.reading import put, read, write

BRANCHES = [["Bird", "Other"], ["Mammal", "Other"], ["Bird", "Heron"]]
RIGHT = {"0.jpg": "Bird/Other", "1.jpg": "Mammal/Other", "2.jpg": "Heron"}


def export(folder, *results):
    """Each task's results, as a value for each field."""
    tasks = [
        {
            "data": {"image": f"{i}.jpg"},
            "annotations": [{"result": [{"from_name": k, "value": x} for k, x in own.items()]}],
            "predictions": [{"result": [{"from_name": "kind", "value": {"choices": ["guess"]}}]}],
        }
        for i, own in enumerate(results)
    ]
    write(folder, [task["data"]["image"] for task in tasks])
    return put(folder / "tasks.json", tasks)


def test_a_taxonomy_gives_parents_and_a_flag_gives_nothing(tmp_path):
    results = [{"kind": {"taxonomy": [branch]}} for branch in BRANCHES]
    results[1]["quality"] = {"choices": ["blurry"]}
    assert labels(export(tmp_path, *results, {})) == RIGHT
    assert [each.lineage for each in records(tmp_path)] == [("Bird",), ("Mammal",), ("Bird",)]


def test_a_taxonomy_in_the_brief_forms(tmp_path):
    write(tmp_path, RIGHT)
    rows = [
        {"image": name, "annotation_id": 1, "kind": [{"taxonomy": [branch]}]}
        for name, branch in zip(RIGHT, BRANCHES, strict=True)
    ]
    with (tmp_path / "min.csv").open("w") as file:
        csv.writer(file).writerows(
            [rows[0], *([x["image"], 1, json.dumps(x["kind"])] for x in rows)]
        )
    assert labels(put(tmp_path / "min.json", rows)) == labels(tmp_path / "min.csv") == RIGHT


def test_two_full_fields_are_a_question(tmp_path):
    pairs = [("fox", "day"), ("hare", "night")]
    file = export(
        tmp_path, *({"kind": {"choices": [k]}, "light": {"choices": [x]}} for k, x in pairs)
    )
    with pytest.raises(UserError, match=r"kind +gives fox, hare\n.*=light +gives day"):
        read(file)
    assert labels(file, label_column="light") == {"0.jpg": "day", "1.jpg": "night"}


def test_rectangles_are_boxes(tmp_path):
    box = {"x": 10, "y": 20, "width": 30, "height": 40}
    file = export(tmp_path, *({"kind": box | {"rectanglelabels": [x]}} for x in ("fox", "hare")))
    assert boxes(file)[1] == ("1.jpg", "hare", (0.1, 0.2, 0.3, 0.4), "train")


PLACE = {"x": 10, "y": 20, "width": 30, "height": 40}


@pytest.mark.parametrize(
    "region",
    [
        lambda name: {"kind": PLACE | {"labels": [name]}},
        lambda name: {"kind": {"points": [[10, 20], [40, 30], [20, 60]], "polygonlabels": [name]}},
        lambda name: {"box": PLACE | {"rectanglelabels": ["animal"]}, "kind": {"choices": [name]}},
    ],
)
def test_other_regions_are_boxes_too(tmp_path, region):
    file = export(tmp_path, region("fox"), region("hare"))
    put(file, file.read_text().replace('{"from_name"', '{"id": "one", "from_name"'))
    assert boxes(file)[1] == ("1.jpg", "hare", (0.1, 0.2, 0.3, 0.4), "train")


def test_rectangles_in_the_brief_form(tmp_path):
    rows = [{"image": f"{x}.jpg", "label": [PLACE | {"rectanglelabels": [x]}]} for x in "ab"]
    write(tmp_path, ["a.jpg", "b.jpg"], {"min.json": rows})
    assert boxes(tmp_path)[1] == ("b.jpg", "b", (0.1, 0.2, 0.3, 0.4), "train")


@pytest.mark.parametrize("kind", ["choices", "taxonomy"])
def test_a_nested_choice_with_its_parent_ticked(tmp_path, kind):
    assert labels(export(tmp_path, *({"kind": {kind: [x[:1], x]}} for x in BRANCHES))) == RIGHT
