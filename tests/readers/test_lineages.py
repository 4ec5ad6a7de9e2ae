"""Lineages from columns, categories and nested folders."""

import json

import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.lineages import grafted
from bcn_keras.readers.layouts import ranks
from tests.readers.reading import put, read, write

TREE = {"cat": ("Felidae", "Felis"), "dog": ("Canidae", "Canis"), "fox": ("Canidae", "Vulpes")}


def lineages(data, **flags):
    """Reads `data`, and returns each class's lineage."""
    dataset = read(data, **flags)
    return dict(zip(dataset.class_names, dataset.lineages, strict=True))


def table(folder, header, row):
    """Writes a table with three rows for each class of `TREE`, from the template `row`."""
    rows = [row.format(*TREE[name], name=name, n=n) for name in TREE for n in range(3)]
    return put(folder / "x.csv", "\n".join([header, *rows]))


def test_nested_folders_with_or_without_a_table(tmp_path):
    files = {
        f"{split}/{'/'.join(TREE[name])}/{name}/1.jpg": name
        for name in TREE
        for split in ("train", "test")
    }
    files["test/Felidae/cat/2.jpg"] = "cat"  # As in the Grocery Store Dataset, a level is missing.
    del files["test/Felidae/Felis/cat/1.jpg"]
    assert lineages(write(tmp_path, files)) == TREE
    rows = "\n".join(f"{file},{name}" for file, name in files.items())
    assert lineages(put(tmp_path / "x.csv", f"path,label\n{rows}")) == TREE


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        ("path,species,Genus,Family", {}),
        ("path,label,taxon_genus_name,taxon_family_name", {}),
        ("path,label,shelf,aisle", {"parent_columns": "shelf, Aisle"}),
    ],
)
def test_columns_in_any_order(tmp_path, header, flags):
    assert lineages(table(tmp_path, header, "{name}{n}.jpg,{name},{1},{0}"), **flags) == TREE


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("path,label,order", "{name}{n}.jpg,{name},{0}"),
        ("path,label,family", "{name}{n}.jpg,{name},{n}"),
        ("path,label", "north{n}/{name}/1.jpg,{name}"),
    ],
)
def test_what_only_looks_like_a_hierarchy_is_none(tmp_path, header, row):
    assert {*lineages(table(tmp_path, header, row)).values()} == {()}


def test_gaps_are_filled_and_a_contradiction_is_named(tmp_path, caplog):
    rows = ["cat,F,", "cat,F,Felis", "cat,NA,NA", "dog,C,Canis", "dog,C,Canis", "dog,C,Cannis"]
    text = "path,label,family,genus\n" + "\n".join(f"{i}.jpg,{row}" for i, row in enumerate(rows))
    assert lineages(put(tmp_path / "x.csv", text)) == {"cat": ("F", "Felis"), "dog": ("C", "Canis")}
    assert "commonest: dog (C/Canis or C/Cannis)" in caplog.text
    with pytest.raises(UserError, match="--parent_columns=tribe is not among"):
        read(tmp_path / "x.csv", parent_columns="tribe")


def test_inaturalists_categories_and_folders(real_data):
    [file] = real_data.glob("annotations/**/categories.json")
    worm = ("Animalia", "Annelida", "Polychaeta", "Phyllodocida", "Amphinomidae", "Hermodice")
    assert ranks.lineage_of_category(json.loads(file.read_text())[0]) == worm
    assert ranks.lineage_of_folders([f"00000_{'_'.join(worm)}_carunculata"]) == worm


def test_a_new_class_joins_the_parent_of_its_name():
    assert grafted(("download", "Canis"), TREE.values()) == ("Canidae", "Canis")
    assert grafted(("Canidae", "Lycaon"), TREE.values()) == ("Canidae", "Lycaon")


def test_rows_without_a_label_are_no_class_folder(tmp_path):
    rows = "path,label\n7.jpg,dog\n1.jpg,unsure\n8.jpg,cat\n"
    data = write(tmp_path, ["dog/1.jpg", "dog/7.jpg", "cat/8.jpg"], {"labels.csv": rows})
    assert read(data / "labels.csv").class_names == ("cat", "dog")
