"""The files that labelling tools and spreadsheets write."""

import openpyxl
import pytest

from bcn_keras.common.errors import UserError
from tests.readers.reading import PETS, found, put, read, write

TRAINED = [(name, label, "train") for name, label, _ in PETS]


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, [f"images/{name}" for name, *_ in PETS])


def coco(*labels):
    return {
        "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
        "images": [
            {"id": name, "file_name": name, "split": split, "seq_id": split}
            for name, _, split in PETS
        ],
        "annotations": [
            {"image_id": f"{n}.jpg", "category_id": label, "bbox": [0] * 4} for n, label in labels
        ],
    }


def test_coco_camera_traps(folder):
    file = put(folder / "traps.json", coco((1, 0), (1, 0), (2, "1"), (3, 0)))
    assert found(file) == found(folder) == PETS
    assert read(file).groups.tolist() == ["train", "train", "test"]


def test_coco_pictures_with_several_labels_or_none_are_named(folder, caplog):
    assert found(put(folder / "traps.json", coco((1, 0), (2, 0), (2, 1)))) == PETS[:1]
    assert "several labels: 2.jpg (cat and dog)" in caplog.text
    assert "given them a label: 3.jpg" in caplog.text


def test_a_coco_annotation_of_no_category_is_named_and_skipped(folder, caplog):
    assert found(put(folder / "traps.json", coco((1, 0), (2, 1), (3, 7)))) == PETS[:2]
    assert "annotation 3: there is no category 7" in caplog.text


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (coco(), "gives no picture a label"),
        (coco((1, 0)) | {"categories": [{"name": "cat"}]}, "it lacks 'id'"),
        (coco((1, 0)) | {"categories": [{"id": 0, "name": None}]}, "gives no picture a label"),
        ('{"images": [\n1,]}', "line 2 is not valid JSON"),
        ({"cat": 1}, "neither COCO"),
    ],
)
def test_faulty_json(folder, document, message):
    with pytest.raises(UserError, match=message):
        read(put(folder / "labels.json", document))


@pytest.mark.parametrize(
    "link", ["/data/upload/4/0a1b2c3d-{}", "/data/local-files/?d=my%20pets/{}", "s3://pets/{}"]
)
def test_label_studio(folder, link):
    def task(name, label):
        cancelled = {"was_cancelled": True, "result": [{"value": {"choices": ["bird"]}}]}
        chosen = {"result": [{"type": "choices", "value": {"choices": [label]}}]}
        return {"data": {"image": link.format(name)}, "annotations": [cancelled, chosen]}

    full = [task(name, label) for name, label, _ in PETS]
    brief = [{"image": link.format(n), "choice": label, "lead_time": 2.5} for n, label, _ in PETS]
    brief.append({"image": link.format("4.jpg"), "choice": "", "lead_time": ""})
    table = "\n".join(",".join(map(str, row)) for row in [brief[0], *map(dict.values, brief)])
    for name, contents in {"full.json": full, "min.json": brief, "min.csv": table}.items():
        assert found(put(folder / name, contents)) == TRAINED, name


def test_an_incomplete_label_studio_task_is_refused(folder):
    chosen = {"result": [{"value": {"taxonomy": [[]]}}]}
    export = put(folder / "full.json", [{"data": {"image": "1.jpg"}, "annotations": [chosen]}])
    with pytest.raises(UserError, match="Label Studio, but a task is incomplete"):
        read(export)


def test_a_workbook(folder):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the survey"])
    sheet = book.create_sheet()
    for row in (["Pets"], [], ["Image ID", "Species", "Set"]):
        sheet.append(row)
    for name, label, split in PETS:
        sheet.append([float(name[0]), label, split])
    book.save(folder / "pets.xlsx")
    assert found(folder / "pets.xlsx") == found(folder) == PETS


@pytest.mark.parametrize(("name", "message"), [("a.xlsx", "as a workbook"), ("a.xls", "as CSV")])
def test_what_is_no_workbook(folder, name, message):
    with pytest.raises(UserError, match=message):
        read(put(folder / name, "half a"))
