import gzip

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.season.count_divisions import assign_parts
from tests.readers.exports import boxes, cells, labels, listed, records, table
from tests.readers.reading import put, read, write

OBSERVATIONS = (
    "observationID deploymentID mediaID eventID eventStart eventEnd observationLevel "
    "observationType scientificName bboxX bboxY bboxWidth bboxHeight classificationMethod"
)
MORNING = "2024-05-01T07:00:00+02:00,2024-05-01T05:00:02Z"
TAXA = [{"scientificName": "Vulpes vulpes", "taxonRank": "species", "family": "Canidae"}]


@pytest.fixture
def package(tmp_path):
    media = [
        f"m{i},{'d2' if i == 3 else 'd1'},2024-05-01T07:00:0{i % 3 + i // 4 * 5}+02:00,"
        f"media/{i}.jpg,true,image/jpeg"
        for i in range(8)
    ]
    files = {
        "datapackage.json": {"taxonomic": TAXA},
        "deployments.csv": table("deploymentID locationName habitat", "d1,Ford,wood", "d2,,moor"),
        "media.csv": table(
            "mediaID deploymentID timestamp filePath filePublic fileMediatype",
            *media,
            "v,d1,2024-05-01T07:00:01+02:00,media/v.mp4,true,video/mp4",
        ),
        "observations.csv": table(
            OBSERVATIONS,
            f"o0,d1,,e1,{MORNING},event,animal,Vulpes vulpes,,,,,human",
            "o1,d1,m1,e1,,,media,animal,Meles meles,0,0,0.5,0.5,machine",
            "o2,d1,m2,e1,,,media,blank,,NA,NA,NA,NA,human",
            "o3,d1,m4,,,,media,human,Homo sapiens,,,,,",
            "o4,d1,m5,,,,media,animal,Meles meles,0.1,0.2,0.3,0.4,human",
            "o5,d1,m5,,,,media,vehicle,,0.5,0.5,0.2,0.2,human",
            "o6,d1,m6,,,,media,animal,Meles meles,,,,,machine",
            "o7,d1,m7,,,,media,unknown,,,,,,human",
            "o8,d1,lost,,,,media,animal,Meles meles,,,,,human",
        ),
    }
    return write(tmp_path, [f"media/{i}.jpg" for i in range(8)], files)


@pytest.mark.parametrize(
    "part", ["", "datapackage.json", "media.csv", "observations.csv", "deployments.csv"]
)
def test_what_a_person_said_of_a_picture_or_of_its_event_is_its_label(package, part, caplog):
    caplog.set_level("INFO")
    assert [row[:3] for row in boxes(package / part)] == [
        ("0.jpg", "Vulpes vulpes", ()),
        ("1.jpg", "Vulpes vulpes", ()),
        ("2.jpg", "blank", ()),
        ("4.jpg", "human", ()),
        ("5.jpg", "Meles meles", (0.1, 0.2, 0.3, 0.4)),
        ("5.jpg", "vehicle", (0.5, 0.5, 0.2, 0.2)),
    ]
    assert "3 unlabelled" in caplog.text
    assert "line 10: the media have no mediaID lost" in caplog.text


def test_events_are_groups_and_taxa_give_parents(package):
    first, second, third, *_ = records(package)
    assert first.group == second.group == third.group == "e1"
    assert first.lineage == ("Canidae", "Vulpes")


@pytest.mark.parametrize("part", ["", "datapackage.json"])
def test_every_picture_is_counted_by_its_site_and_time(package, part):
    pictures = listed(package / part, boxes=False)
    assert [each.path for each in pictures] == [f"{package}/media/{i}.jpg" for i in range(8)]
    parts = assign_parts(pictures, ["site", "habitat", "month", "hour"], [])
    assert parts[2:4] == [("Ford", "wood", "2024-05", "07"), ("d2", "moor", "2024-05", "07")]
    assert cells(pictures, "event")[:4] == ["e1", "e1", "e1", ""]


def test_observations_without_their_media_are_refused(package):
    put(package / "media.csv", "")
    with pytest.raises(UserError, match=r"Put a sound media\.csv beside it"):
        read(package)


def test_an_event_with_no_times_holds_the_media_that_name_it(package):
    rows = ["o0,d1,,e1,,,event,animal,fox,,,,,", "o1,d1,m4,e1,,,media,unclassified,,,,,,"]
    put(package / "observations.csv", table(OBSERVATIONS, *rows))
    assert labels(package) == {"4.jpg": "fox"}


def test_flags_choose_other_columns(package):
    assert labels(package, label_column="observationType", boxes=False)["0.jpg"] == "animal"
    assert {each.group for each in records(package, group_column="habitat")} == {"wood"}
    with pytest.raises(UserError, match="--label_column=kind is not among observationID"):
        read(package / "media.csv", label_column="kind")


@pytest.mark.parametrize("stored", [("m1.jpg", "m2.jpg"), ("d1/A.JPG", "d2/A.JPG")])
def test_an_older_package_with_sequences_and_downloaded_media(tmp_path, stored):
    media = [f"m{i},d{i},s{i},https://host.test/m{i}/file,A.JPG" for i in (1, 2)]
    seen = ["o1,s1,,animal,fox", "o2,s2,,animal,hare"]
    files = {
        "media.csv": table("mediaID deploymentID sequenceID filePath fileName", *media),
        "observations.csv": table(
            "observationID sequenceID mediaID observationType scientificName", *seen
        ),
    }
    found = [(x.path, x.label) for x in records(write(tmp_path, stored, files))]
    assert found == [(f"{tmp_path}/{stored[0]}", "fox"), (f"{tmp_path}/{stored[1]}", "hare")]


def test_a_package_with_no_persons_label_is_refused_and_can_still_be_predicted(package):
    put(
        package / "observations.csv", table(OBSERVATIONS, "o,d1,m1,,,,media,animal,fox,,,,,machine")
    )
    with pytest.raises(UserError, match="no picture a label that a person has confirmed"):
        read(package)
    (package / "observations.csv").unlink()
    with pytest.raises(UserError, match=r"Put a sound observations\.csv"):
        read(package)
    assert len(listed(package / "media.csv")) == 8


def test_a_point_with_no_size_labels_the_whole_picture(package):
    rows = ["o1,d1,m1,,,,media,animal,Meles meles,0.4,0.5,,,", "o2,d1,m2,,,,media,blank,,,,,,"]
    put(package / "observations.csv", table(OBSERVATIONS, *rows))
    assert boxes(package) == [
        ("1.jpg", "Meles meles", (), "train"),
        ("2.jpg", "blank", (), "train"),
    ]


@pytest.mark.parametrize("given", ["", "datapackage.json"])
def test_the_descriptor_names_tables_that_may_be_packed_and_lie_anywhere(package, given):
    expected = records(package)
    paths = {"media": "a/files.csv.gz", "observations": "b/seen.csv.gz", "deployments": "b/at.csv"}
    for name, path in paths.items():
        contents = (package / f"{name}.csv").read_bytes()
        put(package / path, "").write_bytes(gzip.compress(contents) if ".gz" in path else contents)
        (package / f"{name}.csv").unlink()
    resources = [{"name": name, "path": path} for name, path in paths.items()]
    put(package / "datapackage.json", {"taxonomic": TAXA, "resources": resources})
    assert records(package / given) == expected


def test_a_packed_table_that_is_damaged_or_too_large_is_refused(tmp_path, monkeypatch):
    packed = gzip.compress(b"path,label\n" + b"a.jpg,fox\n" * 1000)
    (file := tmp_path / "labels.csv.gz").write_bytes(packed[:-9])
    with pytest.raises(UserError, match="cannot be unpacked"):
        read(file)
    file.write_bytes(packed)
    monkeypatch.setattr("bcn_keras.readers.lists.text.MAX_BYTES", 1000)
    with pytest.raises(UserError, match="over the limit"):
        read(file)
