"""Exports as other users arrange them."""

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.readers.formats import keywords
from tests.readers.exports import labels, table
from tests.readers.reading import PETS, PETS_WITH_VAL, answers, found, read, write

RIGHT = {"1.jpg": "cat", "2.jpg": "dog", "3.jpg": "cat"}


def yolo(folder, pictures, texts, files):
    lines = {f"{texts}/{i + 1}.txt": f"{i % 2} 0.5 0.5 0.2 0.2" for i in range(3)}
    return write(folder, [f"{pictures}/{name}" for name in RIGHT], lines | files)


@pytest.mark.parametrize("names", ["pets.names", "labels.txt"])
def test_yolo_with_other_names_for_its_folders_and_classes(tmp_path, names):
    assert labels(yolo(tmp_path, "photos", "boxes", {names: "cat\ndog\n"})) == RIGHT


def test_one_split_of_yolo_takes_its_names_from_above(tmp_path):
    yolo(tmp_path, "test/images", "test/labels", {"data.yaml": "names: [cat, dog]"})
    assert labels(tmp_path / "test") == RIGHT


def test_yolos_lists_from_another_machine_give_the_splits(tmp_path):
    files = {
        "data.yaml": "train: a.txt\nval: b.txt\nnames: [cat, dog]",
        "a.txt": "/content/images/1.jpg\n/content/images/2.jpg",
        "b.txt": "/content/images/3.jpg",
    }
    assert found(yolo(tmp_path, "images", "labels", files)) == PETS_WITH_VAL


def test_a_mask_is_not_taken_for_vocs_photo(tmp_path):
    xml = "<annotation><object><name>{}</name></object></annotation>"
    files = {f"notes/{name[0]}.xml": xml.format(label) for name, label in RIGHT.items()}
    write(tmp_path, [f"{at}/{name}" for at in ("images", "masks") for name in RIGHT], files)
    assert read(tmp_path).paths.tolist() == [f"{tmp_path}/images/{name}" for name in RIGHT]


def test_a_models_results_in_coco_are_no_labels(tmp_path):
    def coco(*scores):
        return {
            "images": [{"id": i, "file_name": name} for i, name in enumerate(RIGHT)],
            "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
            "annotations": [
                {"image_id": i, "category_id": i % 2, "score": x} for i, x in enumerate(scores)
            ],
        }

    assert found(write(tmp_path, RIGHT, {"set.json": coco(None, 1, 0.9)})) == PETS[:2]
    with pytest.raises(UserError, match="that a person has confirmed"):
        read(write(tmp_path, RIGHT, {"set.json": coco(0.9, 0.9, 0.9)}))


def test_a_trap_package_cut_down_to_a_few_columns(tmp_path):
    files = {
        "media.csv": table("mediaID filePath filePublic", "a,1.jpg,true", "b,2.jpg,false"),
        "observations.csv": table("mediaID scientificName", "a,cat", "b,dog"),
    }
    assert found(write(tmp_path, RIGHT, files)) == PETS[:2]


@pytest.mark.parametrize("column", [None, "species"])
def test_wildlife_insights_species_keep_their_genus(tmp_path, column):
    rows = [f"x.jpg,gs://a/{x}.jpg,Ann,{x},americanus" for x in ("Lepus", "Ursus")]
    files = {"images.csv": table("filename location identified_by genus species", *rows)}
    write(tmp_path, ["Lepus.jpg", "Ursus.jpg"], files)
    assert read(tmp_path, label_column=column).class_names == (
        "Lepus americanus",
        "Ursus americanus",
    )


def test_timelapse_with_a_backup_and_a_tick_box_for_each_class(tmp_path):
    rows = ("1.jpg,,true,false,false", "2.jpg,,false,true,false", "3.jpg,,false,false,false")
    text = table("File RelativePath cat dog Dark", *rows)
    write(tmp_path, RIGHT, {"tags.csv": text, "Backups/tags.2024.csv": text})
    assert answers(tmp_path) == {"--label_column=cat,dog": ("cat", "dog")}


def test_two_exports_of_the_same_pictures_are_a_question(tmp_path):
    header = "img_file_name object_annotation_category"
    files = {f"{x}.csv": table(header, f"1.jpg,{x}", "2.jpg,dog") for x in ("ape", "cat")}
    assert answers(write(tmp_path, RIGHT, files)) == {
        "--data=ape.csv": ("ape", "dog"),
        "--data=cat.csv": ("cat", "dog"),
    }


@pytest.mark.parametrize(
    ("splits", "most"), [(["train", "test"], 0), (["."], keywords.MAX_PHOTOS_PROBED)]
)
def test_class_folders_are_not_searched_for_keywords(tmp_path, monkeypatch, splits, most):
    opened = []
    monkeypatch.setattr(keywords, "keywords_of", lambda photo, _: opened.append(photo) or set())
    write(tmp_path, [f"{at}/{x}/{i}.jpg" for at in splits for x in "ab" for i in range(50)])
    assert read(tmp_path).class_names == ("a", "b")
    assert len(opened) <= most
