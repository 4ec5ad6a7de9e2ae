"""`--detections`: labels for whole photos, and a detector's boxes in another file."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

import bcn_keras
from bcn_keras import UserError
from tests.helpers import COLOURS, read_csv
from tests.readers.exports import listed
from tests.readers.reading import put, read, write

LEFT, RIGHT = (0, 0, 0.5, 1), (0.5, 0, 0.5, 1)
ANIMAL, PERSON = "1", "2"
FOUND = {
    "fox/1.jpg": [(ANIMAL, 0.9, LEFT), (ANIMAL, 0.8, RIGHT)],
    "fox/2.jpg": [(ANIMAL, 0.9, LEFT), (PERSON, 0.15, RIGHT)],
    "fox/3.jpg": [(ANIMAL, 0.1, LEFT)],
    "owl/1.jpg": [(ANIMAL, 0.9, RIGHT), (PERSON, 0.9, LEFT)],
    "human/1.jpg": [(ANIMAL, 0.9, RIGHT), (PERSON, 0.9, LEFT)],
}


def megadetector(found, start=""):
    images = [
        {
            "file": start + name,
            "detections": [{"category": k, "conf": c, "bbox": b} for k, c, b in boxes],
        }
        for name, boxes in found.items()
    ]
    return {"detection_categories": {"1": "animal", "2": "person"}, "images": images}


@pytest.mark.parametrize("start", ["", "card/", "D:\\Field work\\card\\"])
def test_a_photos_animals_take_its_label_and_are_one_group(tmp_path, caplog, start):
    card = write(tmp_path / "card", [*FOUND, "owl/unseen.jpg"])
    unlabelled = {f"rest/{number}.jpg": [] for number in range(50)}
    file = put(tmp_path / "elsewhere/md.json", megadetector(FOUND | unlabelled, start))
    records = read(card, detections=str(file)).records()
    assert [(x.path.removeprefix(f"{card}/"), x.label, x.box, x.people) for x in records] == [
        ("fox/1.jpg", "fox", LEFT, ()),
        ("fox/1.jpg", "fox", RIGHT, ()),
        ("fox/2.jpg", "fox", LEFT, (RIGHT,)),
        ("owl/1.jpg", "owl", RIGHT, (LEFT,)),
    ]
    assert records[0].group == records[1].group != records[2].group
    assert "Left out 3 labelled photos with no animal's box" in caplog.text
    assert "does not list 1 of the pictures" in caplog.text
    assert len(read(card, detections=str(file), min_confidence=0.05)) == 5


def test_new_photos_keep_their_columns_and_each_gets_a_row(tmp_path):
    table = "file,site\nfox/2.jpg,north\nfox/3.jpg,south\nowl/1.jpg,east\nnew.jpg,west\n"
    write(tmp_path, [*FOUND, "new.jpg"], {"list.csv": table, "md.json": megadetector(FOUND)})
    pictures = listed(tmp_path / "list.csv", detections=f"{tmp_path}/md.json")
    assert [(dict(x.columns)["site"], x.box, x.problem) for x in pictures] == [
        ("north", LEFT, ""),
        ("south", (), "nothing was detected"),
        ("east", RIGHT, ""),
        ("east", LEFT, "a person was detected"),
        ("west", (), "--detections does not list it"),
    ]


def test_each_card_may_have_its_own_file_and_a_reused_name_is_never_guessed(tmp_path):
    write(tmp_path, ["cards/a/1.jpg", "cards/b/1.jpg"])
    files = [
        put(tmp_path / f"cards/{card}/md.json", megadetector({"1.jpg": [(ANIMAL, 1, box)]}))
        for card, box in (("a", LEFT), ("b", RIGHT))
    ]
    pictures = listed(tmp_path / "cards", detections=",".join(map(str, files)))
    assert [picture.box for picture in pictures] == [LEFT, RIGHT]
    with pytest.raises(UserError, match=r"lists 1\.jpg, which could be"):
        listed(tmp_path / "cards", detections=str(files[0].rename(tmp_path / "md.json")))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (megadetector({"other/9.jpg": []}), "lists none of these pictures"),
        (megadetector({}), "lists none of these pictures"),
        (megadetector({"fox/1.jpg": [("7", 1, LEFT)]}), "has no animal in any labelled photo"),
        ({"notes": []}, "is not the JSON of MegaDetector"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, contents, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / "card", FOUND), detections=str(put(tmp_path / "md.json", contents)))


def draw_card(folder, seed):
    """Each photo has an animal on the left, with a person in fine stripes across its edge."""
    rng, found = np.random.default_rng(seed), {}
    for number in range(24):
        name = list(COLOURS)[number % 3]
        colour = COLOURS["red" if number == 0 else name]  # One mistake, for the report to show.
        pixels = (colour + rng.normal(0, 9, 3) + np.zeros((64, 128, 3))).clip(0, 255)
        pixels[:, 48:] = 255 * (np.arange(64) // 2 % 2)[:, None, None]
        (file := folder / f"{name}/{number}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(file)
        found[f"{name}/{number}.png"] = [(ANIMAL, 0.9, LEFT), (PERSON, 0.9, (0.375, 0, 0.625, 1))]
    return put(folder.with_suffix(".json"), megadetector(found))


def sharpest_stripes(page):
    """The largest mean step between two rows, in the right edge of any photo on a page."""
    steps = []
    for encoded in re.findall(r"data:image/jpeg;base64,([\w+/=]+)", page.read_text()):
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("L"), float)
        steps.append(np.abs(np.diff(pixels[:, -3:], axis=0)).mean())
    assert len(steps) > 3
    return max(steps)


def test_from_a_card_to_counts_with_the_people_blurred(train, tmp_path, caplog):
    card, season = tmp_path / "card", tmp_path / "season"
    boxes, new_boxes = draw_card(card, 0), draw_card(season, 1)
    flags = {"data": str(card), "detections": boxes, "framing": "stretch"}
    run = bcn_keras.open_run(train(tmp_path / "run", report=True, **flags))
    assert set(run.dataset().boxes) == {LEFT}
    assert sharpest_stripes(run.folder / "report.html") < 5
    assert sharpest_stripes(run.review(season, tmp_path / "a.html", detections=new_boxes)) < 5
    audit = run.review(season, tmp_path / "b.html", detections=new_boxes, audit=6)
    assert sharpest_stripes(audit) < 5
    assert (
        f"--detections={new_boxes}"
        in json.loads(re.search('json">(.*)</', audit.read_text())[1])["command"]
    )
    assert "file://" not in audit.read_text() + (run.folder / "report.html").read_text()

    counts = run.count(season, tmp_path / "counts.csv", detections=new_boxes)
    assert [row["count"] for row in counts] == [7, 8, 9]
    run.write_predictions(season, tmp_path / "labels.csv", detections=new_boxes)
    assert len(read_csv(tmp_path / "labels.csv")) == 48
    assert not bcn_keras.check(card, detections=boxes, compare_pictures=False)

    assert "trained on boxes" not in caplog.text
    assert sharpest_stripes(run.review(season, tmp_path / "whole.html")) > 50
    assert "trained on boxes" in caplog.text
