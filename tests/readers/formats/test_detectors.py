import pytest

from bcn_keras.common.errors import UserError
from tests.readers.exports import listed
from tests.readers.reading import read, write

BOX = [0.1, 0.2, 0.3, 0.4]
THREE_KINDS = ["", "a person was detected", "a vehicle was detected"]


def rows(folder, document, **flags):
    return listed(write(folder, ["a.jpg"], {"found.json": document}) / "found.json", **flags)


def image(*found, file="a.jpg"):
    return {"file": file, "detections": [{"category": k, "conf": p, "bbox": BOX} for k, p in found]}


def test_speciesnet(tmp_path):
    kinds = ("whole_image_classification", "animal", "human", "vehicle")
    found = [{"category": str(i), "label": x, "conf": 1, "bbox": BOX} for i, x in enumerate(kinds)]
    predictions = [
        {"filepath": "a.jpg", "detections": found, "failures": ["GEOLOCATION"]},
        {"filepath": "b.jpg", "failures": ["DETECTOR"]},
        {"filepath": "c.jpg", "classifications": {}},
    ]
    found = rows(tmp_path, {"predictions": predictions})
    assert [x.problem for x in found] == [*THREE_KINDS, "the detector failed: DETECTOR", ""]
    assert (found[0].box, found[-1].box) == (tuple(BOX), ())
    with pytest.raises(UserError, match="SpeciesNet's output, and holds no person's labels"):
        read(tmp_path / "found.json")


@pytest.mark.parametrize("names", [None, {"0": "animal", "1": "person", "2": "vehicle"}])
def test_pytorch_wildlife_counts_from_zero(tmp_path, names):
    for first in (0, 1):
        images = [image(*((str(k), 0.9) for k in range(first, 3)))]
        found = rows(tmp_path, {"detection_categories": names, "images": images})
        assert [each.problem for each in found] == THREE_KINDS[first:]
    own = {
        "img_id": "a.jpg",
        "bbox": [[10, 20, 40, 60]] * 3,
        "category": [0, 1, 2],
        "confidence": [1] * 3,
    }
    found = rows(tmp_path, {"annotations": [own], "categories": names})
    assert [(x.box, x.problem) for x in found] == [((10, 20, 30, 40), x) for x in THREE_KINDS]


def test_a_removed_box_gets_no_row_and_a_bad_one_refuses_no_file(tmp_path):
    images = [image(("1", 0.9), ("1", -0.8)), image(("1", "high"), file="b.jpg")]
    found = rows(tmp_path, {"images": images}, min_confidence=0)
    assert [(x.box, bool(x.problem)) for x in found] == [(tuple(BOX), False), ((), True)]


def test_another_cameras_picture_is_never_taken(tmp_path):
    write(tmp_path, ["north/1.JPG"])
    images = [image(("1", 0.9), file=f"{site}/1.JPG") for site in ("north", "south")]
    north, south = rows(tmp_path, {"images": images}, image_root=str(tmp_path / "north"))
    assert north.path == f"{tmp_path}/north/1.JPG"
    assert south.path.endswith("south/1.JPG")
