"""Boxes in tables and in MegaDetector's output."""

import numpy as np
import pytest
from PIL import Image

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.identity import inspect_pictures
from bcn_keras.dataset.pictures import read_pixels
from bcn_keras.dataset.table import Record
from bcn_keras.images.framing import PictureSpec
from bcn_keras.readers.options import ImagesOptions
from bcn_keras.readers.unlabelled import list_images
from tests.readers.reading import put, read, write


def boxes(folder, text, **flags):
    """Writes a table beside one picture, and returns the boxes that it gives."""
    return read(write(folder, ["a.jpg"], {"x.csv": text}) / "x.csv", **flags).boxes.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,640,480,cat,10,20,40,60.5",
        "path,label,bbox_x1,bbox_y1,bbox_x2,bbox_y2\na.jpg,cat,10,20,40,60.5",
        "Path;Label;X;Y;Width;Height\na.jpg;cat;10;20;30;40,5",
        "path,label,box_x,box_y,box_width,box_height,width\na.jpg,cat,10,20,30,40.5,640",
        "path,label,x_center,y_center,w,h\na.jpg,cat,25,40.25,30,40.5",
        'path,label,bbox\na.jpg,cat,"[10, 20, 30, 40.5]"',
        "path;label;box\na.jpg;cat;10 20 30 40,5",
        "path;label;box\na.jpg;cat;(10,20,30,40.5)",
    ],
)
def test_each_notation_gives_the_same_box(tmp_path, text):
    assert boxes(tmp_path, text) == [(10, 20, 30, 40.5)]
    assert list_images(ImagesOptions(f"{tmp_path}/x.csv"))[0].box == (10, 20, 30, 40.5)
    assert boxes(tmp_path, text, boxes=False) == [()]


@pytest.mark.parametrize(
    "cell", ["1 2 3", "1 2 0 4", "1 2 nan 4", "1 2 3 x", "-9 2 3 4", '"1,010 2 3 4"']
)
def test_a_bad_box_is_named_and_skipped(tmp_path, caplog, cell):
    text = f"path,label,box\na.jpg,cat,1 2 3 4\na.jpg,dog,{cell}"
    assert boxes(tmp_path, text) == [(1, 2, 3, 4)]
    assert "line 3: the box is" in caplog.text


def test_a_storage_box_is_no_box(tmp_path):
    assert boxes(tmp_path, "path,label,box\na.jpg,cat,B 17") == [()]


def test_training_and_answering_see_the_same_part_of_the_upright_picture(tmp_path):
    picture, exif = Image.new("RGB", (4400, 2200), "blue"), Image.Exif()
    picture.paste("red", (4000, 2000, 4400, 2200))
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif)
    rows = [
        "red,4032 2032 999 99",
        "red,0.92 0.92 0.05 0.05",
        "blue,0 0 9 9",
        "blue,",
        "x,5000 0 9 9",
    ]
    text = "path,label,box\n" + "\n".join(f"a.jpg,{row}" for row in rows)
    checked = inspect_pictures(read(put(tmp_path / "x.csv", text)))
    assert {*checked.problems} == {"", "its box lies outside its 4400 × 2200 pixels"}
    dataset = checked.usable()
    assert (len({*dataset.keys}), len({*dataset.digests})) == (4, 1)
    for row, label in enumerate(dataset.labels):
        asked = read_pixels(dataset.record(row), PictureSpec(16))
        np.testing.assert_allclose(
            asked.mean(axis=(0, 1)), [(0, 0, 255), (255, 0, 0)][label], atol=3
        )


def detections(folder, document, **flags):
    """Writes a detector's output, and returns the pictures that it gives as `--images`."""
    write(folder, ["site/a.jpg"], {"md.json": document})
    return list_images(ImagesOptions(f"{folder}/md.json", **flags))


def test_megadetector_gives_every_picture_a_row(tmp_path):
    found = [("1", 0.9, [-0.1, 0, 0.5, 1]), ("1", 0.3, [0, 0, 1, 1]), ("2", 0.8, [0, 0, 1, 1])]
    images = [
        {
            "file": "site\\a.jpg",
            "detections": [{"category": k, "conf": c, "bbox": b} for k, c, b in found],
        },
        {"file": "b.jpg", "detections": []},
        {"file": "c.jpg", "failure": "Failure image access"},
    ]
    document = {
        "info": {"detector_metadata": {"typical_detection_threshold": 0.5}},
        "images": images,
    }
    photo = Record(f"{tmp_path}/site/a.jpg", people=((0, 0, 1, 1),))
    assert detections(tmp_path, document) == [
        photo._replace(box=(0, 0, 0.4, 1)),
        photo._replace(box=(0, 0, 1, 1), problem="a person was detected"),
        Record(f"{tmp_path}/b.jpg", problem="nothing was detected"),
        Record(f"{tmp_path}/c.jpg", problem="the detector failed: Failure image access"),
    ]
    assert len(detections(tmp_path, document, min_confidence=0.1)) == 5


def test_its_other_form_has_corners_and_a_broken_file_is_refused(tmp_path):
    found = {"category": "animal", "confidence": 0.9, "bbox": [10, 20, 40, 60]}
    [row] = detections(tmp_path, [{"file": "a.jpg", "detections": [found]}])
    assert row.box == (10, 20, 30, 40)
    with pytest.raises(UserError, match="MegaDetector's output, but it lacks 'conf'"):
        detections(tmp_path, [{"file": "a.jpg", "detections": [{}]}])
    with pytest.raises(UserError, match="the confidence 90, which is no number from 0 to 1"):
        detections(tmp_path, [{"file": "a.jpg", "detections": [found | {"confidence": 90}]}])


def test_an_unlisted_category_is_no_detection_and_no_images_are_no_pictures(tmp_path):
    found = {"category": "9", "conf": 0.9, "bbox": [0, 0, 1, 1]}
    document = {"detection_categories": {"1": "animal"}}
    [row] = detections(tmp_path, document | {"images": [{"file": "a.jpg", "detections": [found]}]})
    assert row.problem == "nothing was detected"
    with pytest.raises(UserError, match="holds no pictures"):
        detections(tmp_path, document | {"images": []})
