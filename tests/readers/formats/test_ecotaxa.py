import pytest

from bcn_keras.dataset.splits import Splits
from tests.readers.exports import cells, labels, listed, records, table
from tests.readers.reading import read, write

HEADER = (
    "img_file_name object_id object_date object_time object_annotation_status "
    "object_annotation_category object_annotation_hierarchy sample_id"
)
OBJECTS = [
    "validated,Calanoida,living>Copepoda>Calanoida",
    "validated,detritus,not-living>detritus",
    "predicted,Calanoida,living>Copepoda>Calanoida",
    "dubious,detritus,not-living>detritus",
    ",,",
]
RIGHT = {"a0.jpg": "Calanoida", "a1.jpg": "detritus"}


def haul(name, objects=OBJECTS, **how):
    rows = [f"{name}{i}.jpg,{name}{i},20240501,91500,{x},{name}" for i, x in enumerate(objects)]
    return table(HEADER, ",".join(["[t]"] * 8), *rows, **{"separator": "\t", **how})


@pytest.fixture
def hauls(tmp_path):
    files = {f"{name}/ecotaxa_{name}.tsv": haul(name) for name in "ab"}
    files["c/ecotaxa_c.tsv"] = haul("c", OBJECTS[2:])
    pictures = [f"{name}/{name}{i}.jpg" for name in "abc" for i in range(3 if name == "c" else 5)]
    return write(tmp_path, pictures, files)


@pytest.mark.parametrize("flags", [{}, {"label_column": "object_annotation_category"}])
def test_only_what_is_validated_is_a_label(hauls, flags, caplog):
    caplog.set_level("INFO")
    assert labels(hauls, **flags) == RIGHT | {"b0.jpg": "Calanoida", "b1.jpg": "detritus"}
    assert "9 unlabelled" in caplog.text
    assert records(hauls, **flags)[0].lineage == ("living", "Copepoda")


def test_hauls_are_held_out_whole_unless_there_is_only_one(hauls):
    assert Splits.of(read(hauls)).units.tolist() == [0, 0, 1, 1]
    assert Splits.of(read(hauls / "a/ecotaxa_a.tsv")).units.tolist() == [0, 1]


def test_guesses_are_listed_to_be_predicted(hauls):
    pictures = listed(hauls / "c/ecotaxa_c.tsv")
    assert [each.path for each in pictures] == [f"{hauls}/c/c{i}.jpg" for i in range(3)]
    assert cells(pictures, "time") == ["2024-05-01 09:15:00"] * 3


@pytest.mark.parametrize(("separator", "encoding"), [(";", "utf-8-sig"), ("\t", "utf-16")])
def test_as_a_spreadsheet_saves_it(hauls, separator, encoding):
    text = "Cruise 7\n\n" + haul("a", separator=separator).replace("img_file", "IMG_File")
    (hauls / "a/again.csv").write_text(text, encoding, newline="\r\n")
    assert labels(hauls / "a/again.csv") == RIGHT


def test_only_an_objects_picture_of_the_lowest_rank_is_read(tmp_path):
    rows = ["a_mask.jpg,a,1,diatom", "a.jpg,a,0,diatom", "b.jpg,b,1,larva", "b_mask.jpg,b,2,larva"]
    text = table("img_file_name object_id img_rank object_annotation_category", *rows)
    write(tmp_path, [row.split(",")[0] for row in rows], {"ecotaxa.tsv": text})
    assert labels(tmp_path) == {"a.jpg": "diatom", "b.jpg": "larva"}
