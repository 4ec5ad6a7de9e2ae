import pytest

from bcn_keras.common.errors import UserError
from tests.readers.exports import cells, labels, listed, records, table
from tests.readers.reading import read, write

PICTURES = [f"2024/{site}/Card1/{i}.JPG" for site in ("Ford", "Ridge") for i in (1, 2, 3)]


def export(folder, fields, *tags):
    places = [each.replace("/", "\\").rsplit("\\", 1)[::-1] for each in PICTURES]
    rows = [
        f"Survey,{','.join(place)}, 2024-05-01 05:30:00,{own}"
        for place, own in zip(places, tags, strict=True)
    ]
    header = f"RootFolder File RelativePath DateTime {fields}"
    return write(folder, PICTURES, {"TimelapseData.csv": table(header, *rows)})


def test_a_field_of_species_among_flags_counters_and_notes(tmp_path):
    tags = ["false,fox,1,Adult,1:1|2", "false,fox,2,Young,1:2|2", "false,,0,,2:1|1"]
    tags += ["true,hare,1,Adult,1:1|1", "false,hare,1,Adult,2:1|1", "false,fox,1,Adult,3:1|1"]
    found = records(export(tmp_path, "DeleteFlag Species Count Age Episode", *tags))
    assert [(x.path.removeprefix(f"{tmp_path}/2024/"), x.label) for x in found] == [
        ("Ford/Card1/1.JPG", "fox"),
        ("Ford/Card1/2.JPG", "fox"),
        ("Ridge/Card1/2.JPG", "hare"),
        ("Ridge/Card1/3.JPG", "fox"),
    ]
    assert found[0].group == found[1].group != found[2].group
    pictures = listed(tmp_path)
    assert cells(pictures, "site") == ["Ford"] * 3 + ["Ridge"] * 3
    assert {*cells(pictures, "time")} == {"2024-05-01 05:30:00"}


def test_several_fields_of_names_are_a_question(tmp_path):
    export(tmp_path, "Tier Wetter", *["Fuchs,Regen", "Hase,Sonne"] * 3)
    with pytest.raises(UserError, match=r"Tier +gives Fuchs, Hase\n.*=Wetter +gives"):
        read(tmp_path)
    assert {*labels(tmp_path, label_column="tier").values()} == {"Fuchs", "Hase"}
    assert len(listed(tmp_path / "TimelapseData.csv")) == 6


def test_untagged_species_never_make_classes_of_another_field(tmp_path):
    with pytest.raises(UserError, match="gives no picture a label"):
        read(export(tmp_path, "Species Weather", *[",rain", ",sun"] * 3))


def test_a_file_for_each_site(tmp_path):
    tags = table(
        "File RelativePath Species Episode", "1.JPG,Card,fox,1:1|1", "2.JPG,Card,hare,2:1|1"
    )
    for site in ("Ford", "Ridge"):
        write(tmp_path / site, ["Card/1.JPG", "Card/2.JPG"], {"TimelapseData.csv": tags})
    assert [each.group for each in records(tmp_path)] == ["Ford", "Ford", "Ridge", "Ridge"]
    assert len({each.group for each in listed(tmp_path)}) == 4


def test_two_exports_of_the_same_pictures_are_a_question(tmp_path):
    file = export(tmp_path, "Species", *["fox", "hare"] * 3) / "TimelapseData.csv"
    (tmp_path / "older.csv").write_text(file.read_text())
    with pytest.raises(UserError, match=r"older\.csv both list"):
        read(tmp_path)


@pytest.mark.parametrize("flags", [{}, {"label_column": "species"}])
def test_several_choices_are_several_labels_and_no_class(tmp_path, flags, caplog):
    export(tmp_path, "Species", "deer", "elk", '"deer,elk"', '"Deer, mule"', "deer", "elk")
    assert read(tmp_path, **flags).class_names == ("Deer, mule", "deer", "elk")
    assert "(deer and elk)" in caplog.text
