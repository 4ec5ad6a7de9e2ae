import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from bcn_keras.common.errors import UserError
from bcn_keras.readers.reading import with_unpacked_paths
from bcn_keras.season.count_divisions import assign_parts
from tests.readers.exports import listed, records
from tests.readers.reading import put, read


def shard(path, contents, **classes):
    """Each keyword is a ClassLabel column: its names, and each row's number."""
    columns = {"image": [{"bytes": each.encode(), "path": "../x.jpg"} for each in contents]}
    columns |= {name: numbers for name, (_, numbers) in classes.items()}
    features = {
        name: {"names": names, "_type": "ClassLabel"} for name, (names, _) in classes.items()
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path)
    return path


def contents(found):
    return sorted((Path(each.path).read_text(), each.label, each.split) for each in found)


@pytest.mark.parametrize("name", ["data/{}-00000-of-00001.parquet", "default/{}/0000.parquet"])
def test_shards_hold_the_pictures_the_names_and_the_splits(tmp_path, name):
    for split, rows, numbers in [
        ("train", "ab", [1, 0]),
        ("validation", "c", [0]),
        ("test", "d", [-1]),
    ]:
        shard(tmp_path / name.format(split), rows, label=(["hare", "fox"], numbers))
    expected = [("a", "fox", "train"), ("b", "hare", "train"), ("c", "hare", "val")]
    assert contents(records(tmp_path)) == expected
    assert [text for text, *_ in contents(listed(tmp_path))] == [*"abcd"]


def test_a_runs_pictures_come_back_once_the_cache_is_cleared(tmp_path):
    found = records(shard(tmp_path / "set.parquet", "ab", label=(["hare", "fox"], [0, 1])))
    shutil.rmtree(Path(found[0].path).parent)
    assert contents(with_unpacked_paths(found)) == [("a", "hare", "train"), ("b", "fox", "train")]


def test_two_columns_of_classes_are_a_question(tmp_path):
    file = shard(
        tmp_path / "x.parquet", "ab", fine=(["p", "q"], [0, 1]), coarse=(["r", "s"], [1, 0])
    )
    with pytest.raises(UserError, match=r"fine +gives p, q\n.*=coarse +gives r, s"):
        read(file)
    assert [each.label for each in records(file, label_column="coarse")] == ["s", "r"]


def test_a_pointer_of_git_lfs_is_named(tmp_path):
    with pytest.raises(UserError, match="cannot be read as parquet"):
        read(put(tmp_path / "train.parquet", "version https://git-lfs"))


def test_a_shard_of_an_unknown_split_is_not_trained_on(tmp_path, caplog):
    for split in ("train", "test", "ood"):
        shard(tmp_path / f"{split}-00000-of-00001.parquet", [split], label=(["fox"], [0]))
    assert contents(records(tmp_path)) == [("test", "fox", "test"), ("train", "fox", "train")]
    assert "in none of the splits train, val and test: ood-0" in caplog.text


def test_its_pictures_lie_in_no_folders_to_count_by(tmp_path):
    shard(tmp_path / "all.parquet", ["a"], label=(["fox"], [0]))
    with pytest.raises(UserError, match="--by=folder needs pictures in folders"):
        assign_parts(listed(tmp_path), ["folder"], [str(tmp_path)])


def test_an_epithet_gets_its_genus_and_the_other_ranks_are_its_parents(tmp_path):
    columns = {
        "photo": [{"bytes": name.encode(), "path": "x.jpg"} for name in "ab"],
        "class": ["Aves", "Mammalia"],
        "genus": ["Parus", "Lepus"],
        "species": ["major", "major"],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "train.parquet")
    dataset = read(tmp_path)
    assert dataset.class_names == ("Lepus major", "Parus major")
    assert dataset.lineages == (("Mammalia", "Lepus"), ("Aves", "Parus"))
