"""Groups from a plain table's columns and from the folders above tagged photos."""

import pytest

from tests.readers.albums import KINDS, album
from tests.readers.reading import read, write


def grouped(folder, columns, **flags):
    """Gives the groups of 12 pictures of two classes. `columns` give each one's cells."""
    rows = [
        [f"{i:02d}.jpg", "ab"[i % 2], *(str(x(i)) for x in columns.values())] for i in range(12)
    ]
    lines = [["path", "label", *columns], *rows]
    write(folder, [row[0] for row in rows], {"list.csv": "\n".join(map(",".join, lines))})
    return read(folder / "list.csv", **flags).groups.tolist()


@pytest.mark.parametrize(
    "heading", ["site", "Location", "camera_id", "PatientID", "individual", "seq_id", "Subject No"]
)
def test_a_column_that_names_a_site_or_a_subject_gives_groups(tmp_path, heading):
    columns = {heading: lambda i: i // 4}
    assert grouped(tmp_path, columns) == [str(i // 4) for i in range(12)]
    assert not any(grouped(tmp_path, columns, find_groups=False))


def test_sites_go_before_sequences_and_a_group_before_both(tmp_path):
    columns = {"seq_id": lambda i: f"s{i // 2}", "location": lambda i: i // 4}
    assert len({*grouped(tmp_path, columns)}) == 3
    assert len({*grouped(tmp_path, columns | {"location": lambda i: "here"})}) == 6
    assert len({*grouped(tmp_path, columns | {"group": lambda i: i // 3})}) == 4


def test_other_columns_give_none(tmp_path):
    columns = {
        "subject": lambda i: "xy"[i % 2],
        "website": lambda i: i // 4,
        "colour": lambda i: i // 4,
    }
    assert not any(grouped(tmp_path, columns))


@pytest.mark.parametrize("name", ["Station {}", "cam_0{}", "patient{}"])
def test_the_folders_above_tagged_photos_give_groups(tmp_path, name):
    album(tmp_path, KINDS * 2, place=lambda i: f"Specimen camera/{name.format(i // 3)}/100MEDIA")
    assert {*read(tmp_path).groups} == {name.format(i) for i in range(4)}
