import pytest

from tests.readers.exports import cells, labels, listed, records, table
from tests.readers.reading import write

TAXON = "is_blank identified_by class order family genus species common_name"
FOX = "Mammalia,Carnivora,Canidae,Vulpes,vulpes,Red Fox"
SAID = [f"0,Ada,{FOX}", "1,Ada,,,,,,", f"0,Computer vision,{FOX}", "0,Ada,,,,,,No CV Result"]
DEPLOYMENTS = table("deployment_id placename", "A,Ford", "B,Ridge")


def image(i):
    return f"{'AB'[i % 2]},id{i},IMG_{i // 2}.JPG,gs://moor/deployment/7{i % 2}/u{i}.JPG"


@pytest.mark.parametrize(
    "stored",
    [
        lambda i: f"moor/deployment/7{i % 2}/u{i}.JPG",
        lambda i: f"all/u{i}.JPG",
        lambda i: f"id{i}.jpg",
        lambda i: f"{'AB'[i % 2]}/DCIM/IMG_{i // 2}.JPG",
    ],
)
def test_a_download_however_its_pictures_are_stored(tmp_path, stored):
    rows = [f"{image(i)},2024-05-0{i + 1} 10:00:00,{said}" for i, said in enumerate(SAID)]
    images = table(f"deployment_id image_id filename location timestamp {TAXON}", *rows)
    files = {"images_2004.csv": images, "deployments.csv": DEPLOYMENTS}
    fox, blank = records(write(tmp_path, list(map(stored, range(4))), files))
    assert (fox.path, fox.label) == (f"{tmp_path}/{stored(0)}", "Red Fox")
    assert (blank.path, blank.label) == (f"{tmp_path}/{stored(1)}", "Blank")
    assert fox.lineage == ("Mammalia", "Carnivora", "Canidae", "Vulpes")
    pictures = listed(tmp_path / "images_2004.csv")
    assert cells(pictures, "site") == ["Ford", "Ridge"] * 2
    assert cells(pictures, "time")[3] == "2024-05-04 10:00:00"


def test_a_name_that_two_cameras_use_finds_no_file(tmp_path):
    rows = [f"{image(i)},{SAID[i % 2]}" for i in range(3)]
    files = {"images.csv": table(f"deployment_id image_id filename location {TAXON}", *rows)}
    assert labels(write(tmp_path, ["IMG_0.JPG", "IMG_1.JPG"], files)) == {"IMG_1.JPG": "Red Fox"}


@pytest.mark.parametrize("part", ["", "images.csv", "sequences.csv"])
def test_a_sequences_label_holds_for_its_pictures(tmp_path, part):
    rows = [f"{image(i)},s{i // 2},Tapir" for i in range(6)]
    files = {
        "images.csv": table(
            "deployment_id image_id filename location sequence_id common_name", *rows
        ),
        "sequences.csv": table(f"sequence_id {TAXON}", *(f"s{i},{SAID[i]}" for i in range(3))),
    }
    found = records(write(tmp_path, [f"u{i}.JPG" for i in range(6)], files) / part)
    assert [(x.label, x.group) for x in found] == [("Red Fox", "s0")] * 2 + [("Blank", "s1")] * 2


def test_a_wider_identification_is_no_class_beside_a_closer_one(tmp_path):
    taxa = [
        FOX,
        "Mammalia,,,,,Mammal",
        "Mammalia,Carnivora,Canidae,,,Canine Family",
        "Aves,,,,,Bird",
    ]
    rows = [f"{image(i)},0,Ada,{taxon}" for i, taxon in enumerate(taxa)]
    files = {"images.csv": table(f"deployment_id image_id filename location {TAXON}", *rows)}
    found = labels(write(tmp_path, [f"u{i}.JPG" for i in range(4)], files))
    assert found == {"u0.JPG": "Red Fox", "u3.JPG": "Bird"}
